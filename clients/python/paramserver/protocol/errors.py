"""What a call can raise. Everything is an `Error`."""

from collections.abc import Callable, Mapping
from typing import Any


class Error(Exception):
    """A failed call. Every other error of this package is a subclass.

    Attributes:
        detail: What went wrong, in words.
        problem: The server's problem document. It is empty if the server sent none.
    """

    def __init__(self, detail: str, problem: Mapping[str, Any] | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.problem = dict(problem or {})

    @property
    def code(self) -> str | None:
        """The server's stable name for the error, such as `table_not_found`."""
        return self.problem.get("code")

    @property
    def status(self) -> int | None:
        """The HTTP status, or None if the server did not answer."""
        return self.problem.get("status")


class InvalidInput(Error, ValueError):
    """The arguments are wrong. Nothing changed."""


class Unauthorized(Error):
    """The token is missing or wrong."""


class NotFound(Error):
    """There is no such table, variable or checkpoint."""


class Conflict(Error):
    """The call does not fit the server's state. Nothing changed."""


class BarrierTimeout(Conflict):
    """Some workers did not arrive in time. The round is still open."""

    @property
    def missing(self) -> list[int]:
        """The workers that did not arrive."""
        return list(self.problem["missing"])


class TooLarge(Error):
    """The request or its reply is past one of the server's limits. Nothing changed."""


class OutOfSpace(Error):
    """The server has no room for the write.

    Nothing changed, unless the message says that an `assign` was sent in parts.
    """


class Unavailable(Error):
    """No answer came before the deadline, or only some servers of a cluster took a write.

    A write may have been applied, in whole or in part. Call `finish`; do not repeat the call.
    """

    _finish: Callable[[], Any] | None = None

    def finish(self) -> Any:
        """Send the failed write again, so that it has been applied once on every server.

        Await it if the call was awaited.

        Raises:
            Unavailable: It still cannot be done. Call `finish` again later.
            InvalidInput: The failed call was not a write. Repeat that call instead.
        """
        if self._finish is None:
            raise InvalidInput("there is no write to finish here; repeat the call")
        return self._finish()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.detail, self.problem)  # The write stays in its own process.


class CertificateError(Unavailable):
    """The server's TLS certificate was refused. Waiting would not help, so it is not retried."""


class EpochWarning(UserWarning):
    """A table in use was cleared, loaded or created anew by someone else."""


_BY_STATUS: dict[int, type[Error]] = {
    400: InvalidInput,
    401: Unauthorized,
    403: Unauthorized,
    404: NotFound,
    409: Conflict,
    413: TooLarge,
    415: InvalidInput,
    422: InvalidInput,
    503: Unavailable,
    507: OutOfSpace,
}


def from_problem(problem: Mapping[str, Any]) -> Error:
    if problem.get("code") == "barrier_timeout":
        return BarrierTimeout(problem["detail"], problem)
    if problem.get("code") == "partly_applied":  # A `Conflict` has changed nothing.
        return Error(problem["detail"], problem)
    return _BY_STATUS.get(problem["status"], Error)(problem["detail"], problem)
