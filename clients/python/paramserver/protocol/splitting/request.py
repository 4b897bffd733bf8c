"""A whole request as one message for each server."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from ..errors import CertificateError, Error, Unavailable, from_problem
from ..groups import epochs_of, restricted, with_epochs
from ..layout import Layout
from ..retry_keys import RetryKey
from ..wire import Message
from .base import ByRank, Split

_OUT_OF_ROUND = ("stale_round", "future_round", "not_member", "stale_join", "run_ended")
# In a part's result of a write: the server's own version, for `has_write`. A group has a list.
PART_VERSION = "part_version"

Answers = dict[int, Message | Error]
Resend = Callable[[Mapping[int, Message], RetryKey | None], Awaitable[Sequence[Message | Error]]]


class SplitRequest:
    """Operations as (table, op, whether it writes, its split), to be run in that order."""

    def __init__(self, operations: Sequence[tuple[str, str, bool, Split]]) -> None:
        self._splits = [split for *_, split in operations]
        self._writes = [writes for _, _, writes, _ in operations]
        self._numbers: dict[int, list[int]] = {}
        self.messages: dict[int, Message] = {}
        self.writers: set[int] = set()
        self._all_held = True
        any_writes = any(writes for _, _, writes, _ in operations)
        for number, (table, op, writes, split) in enumerate(operations):
            # Beside a write, even an idle part is sent, so that all servers refuse or none does.
            busy = split.parts.keys() - (() if any_writes else split.idle)
            for rank in busy or [min(split.parts)]:
                part = {"table": table, "op": op, **split.parts[rank]}
                self.messages.setdefault(rank, {"ops": []})["ops"].append(part)
                self._numbers.setdefault(rank, []).append(number)
                if writes:
                    self.writers.add(rank)
                    self._all_held &= "round" in part

    async def repair(
        self,
        answers: Answers,
        key: RetryKey | None,
        epoch_of: Callable[[str], Awaitable[str]],
        resend: Resend,
    ) -> None:
        """Update the answers until no operation has run on both sides of a clear, load or create.

        A part that ran before such a change has read old rows, or written rows that may be gone.
        If so it is run again, which puts the whole operation after the change.
        """
        try:
            await self._repair(answers, key, epoch_of, resend)
        except Error as error:
            if not self.writers or error.code == "resized":
                raise
            facts: Message = {"status": 503, "code": "partial_write"}
            facts |= {} if isinstance(error, Unavailable) else {"cause": error.code}
            detail = f"every server took the write, but it may be lost on some: {error.detail}"
            raise from_problem(facts | {"detail": detail}) from None

    async def _repair(
        self,
        answers: Answers,
        key: RetryKey | None,
        epoch_of: Callable[[str], Awaitable[str]],
        resend: Resend,
    ) -> None:
        while mixed := self._mixed(answers):
            epochs = {table: await epoch_of(table) for table in sorted({name for _, name in mixed})}
            replies = {
                rank: await self._with_surviving_writes(rank, reply, epochs, resend)
                for rank, reply in answers.items()
                if not isinstance(reply, Error)
            }
            answers |= replies
            outdated = {
                rank: ops
                for rank, reply in replies.items()
                if (ops := self._outdated(rank, reply, mixed, epochs))
            }
            messages = {rank: {"ops": list(ops.values())} for rank, ops in outdated.items()}
            if not messages:
                continue
            again = await resend(messages, key and key.derived(" ".join(epochs.values())))
            for (rank, ops), answer in zip(outdated.items(), again, strict=True):
                answers[rank] = (
                    answer
                    if isinstance(answer, Error)
                    else self._updated(rank, replies[rank], ops, answer)
                )

    def _updated(
        self, rank: int, reply: Message, resent: Mapping[int, Message], answer: Message
    ) -> Message:
        results = list(reply["results"])
        for (position, op), new in zip(resent.items(), answer["results"], strict=True):
            if "tables" in op and self._writes[self._numbers[rank][position]]:
                whole, old = self.messages[rank]["ops"][position], results[position]
                versions = _versions(whole, old) | _versions(op, new)
                new = with_epochs(whole, old, epochs_of(op, new))
                new[PART_VERSION] = list(versions.values())
            results[position] = new
        return {"results": results}

    async def _with_surviving_writes(
        self, rank: int, reply: Message, epochs: Mapping[str, str], resend: Resend
    ) -> Message:
        """A load may have kept a write. It then belongs to the new epoch, and is not redone."""
        ops, results = self.messages[rank]["ops"], list(reply["results"])
        asked: list[tuple[int, Message]] = []
        for position, (op, result) in enumerate(zip(ops, results, strict=True)):
            for table, epoch in epochs_of(op, result).items():
                if PART_VERSION in result and epoch != epochs.get(table, epoch):
                    stamp = {"epoch": epoch, "version": _versions(op, result)[table]}
                    asked.append((position, {"table": table, "op": "has_write", **stamp}))
        if asked:
            (answer,) = await resend({rank: {"ops": [question for _, question in asked]}}, None)
            if isinstance(answer, Error):
                raise answer
            for (n, question), found in zip(asked, answer["results"], strict=True):
                if found["kept"]:
                    results[n] = with_epochs(
                        ops[n], results[n], {question["table"]: found["epoch"]}
                    )
        return reply | {"results": results}

    def _mixed(self, answers: Answers) -> set[tuple[int, str]]:
        """The operations whose parts ran in different epochs of a table, with that table."""
        firsts: dict[int, Message] = {}
        mixed: set[tuple[int, str]] = set()
        for rank, answer in answers.items():
            if isinstance(answer, Error):
                return set()
            for position, number in enumerate(self._numbers[rank]):
                result = answer["results"][position]
                first = firsts.setdefault(number, result)
                if first["epoch"] != result["epoch"] or first.get("epochs") != result.get("epochs"):
                    op = self.messages[rank]["ops"][position]
                    differing = epochs_of(op, first).items() ^ epochs_of(op, result).items()
                    mixed |= {(number, table) for table, _ in differing}
        return mixed

    def _outdated(
        self,
        rank: int,
        reply: Message,
        mixed: Collection[tuple[int, str]],
        epochs: Mapping[str, str],
    ) -> dict[int, Message]:
        """What to run again of a server's part, by position, with the reads after such a write."""
        again: dict[int, Message] = {}
        rewritten: set[str] = set()
        for position, number in enumerate(self._numbers[rank]):
            op = self.messages[rank]["ops"][position]
            ran_in = epochs_of(op, reply["results"][position])
            old = {
                name for name in ran_in if (number, name) in mixed and ran_in[name] != epochs[name]
            }
            if self._writes[number] and old:
                again[position] = restricted(op, old)
                rewritten |= old
            elif not self._writes[number] and (old or rewritten & ran_in.keys()):
                again[position] = op
        return again

    def join(self, layout: Layout, answers: Mapping[int, Message | Error]) -> Message:
        """The `results` in order, and `replayed` if no server applied anything anew."""
        for answer in answers.values() if self._all_held else ():
            # No partial write: the others discard held pushes when the round closes.
            if isinstance(answer, Error) and answer.code in _OUT_OF_ROUND:
                raise answer
        replies = accepted(layout, answers, self.writers)
        parts: list[dict[int, Message]] = [{} for _ in self._splits]
        for rank in sorted(replies):
            for number, result in zip(self._numbers[rank], replies[rank]["results"], strict=True):
                parts[number][rank] = result
        results = [split.join(own) for split, own in zip(self._splits, parts, strict=True)]
        for number in (number for number, writes in enumerate(self._writes) if writes):
            results[number] = {k: own for k, own in results[number].items() if k != PART_VERSION}
        replayed = bool(self.writers) and all("replayed" in replies[rank] for rank in self.writers)
        return {"results": results} | ({"replayed": True} if replayed else {})


def _versions(op: Message, result: Message) -> dict[str, int]:
    if "tables" in op:
        return dict(zip(op["tables"], result[PART_VERSION], strict=True))
    return {op["table"]: result[PART_VERSION]}


def is_outdated(code: str | None, facts: Mapping[str, object]) -> bool:
    """Whether a refusal says that the request was made for another layout of a dense table."""
    return code == "stale_layout" or (code == "wrong_server" and "peers" not in facts)


def cut_short(took: Collection[int], missing: Collection[int]) -> Error:
    """For a write whose parts arrived on both sides of a move of a dense table's elements."""
    detail = (
        f"servers {sorted(took)} took their parts of the write, and then a dense table's elements "
        f"moved, so servers {sorted(missing)} cannot take theirs. It stays applied in part, and "
        "sending it again cannot complete it"
    )
    facts = {"status": 409, "code": "partly_applied"}  # Callers retry a 503 until it succeeds.
    return from_problem(facts | {"servers": sorted(missing), "detail": detail})


def accepted(
    layout: Layout, answers: Mapping[int, Message | Error], writers: Collection[int] = ()
) -> ByRank:
    """The replies if every server gave one. Otherwise raises the most informative error."""
    replies = {rank: answer for rank, answer in answers.items() if not isinstance(answer, Error)}
    errors = {rank: answer for rank, answer in answers.items() if isinstance(answer, Error)}
    if not errors:
        return replies
    for error in errors.values():
        if error.code == "resized":  # The whole request, with the same key, completes it.
            raise error
    if outdated := {n for n, error in errors.items() if is_outdated(error.code, error.problem)}:
        applied = {rank for rank in outdated if "applied" in errors[rank].problem}
        have = (replies.keys() | applied) & set(writers)
        if have and (lacking := (outdated - applied) & set(writers)):
            raise cut_short(have, lacking | (set(writers) - have))
        if have and have == set(writers):  # Only reads were refused.
            error = errors[min(outdated)]
            raise from_problem(error.problem | {"applied": True})
    facts: Message
    silent = [rank for rank, error in errors.items() if isinstance(error, Unavailable)]
    # Prefer a permanent refusal to a full disk, since waiting would not help.
    lasting = [rank for rank in errors if rank not in silent and errors[rank].code != "disk_full"]
    rank = min(silent or lasting or errors)
    error, detail = errors[rank], errors[rank].detail
    if error.code == "partial_write" and not replies:  # It names another server as missing.
        raise error
    if error.code == "wrong_server" and "peers" in error.problem:
        detail += f"; the sender took it for rank {rank} of {', '.join(layout.peers)}"
    if took := sorted(replies.keys() & writers):
        facts = {"status": 503, "code": "partial_write", "servers": sorted(errors)}
        if not silent:
            facts["cause"] = error.code
        detail = (
            f"servers {took} took the write, but not {layout.name(rank)}: {detail.rstrip('.')}. "
            "Sending it again with the same key completes it"
        )
    elif silent:
        facts = {"status": 503, "code": "server_unavailable", "servers": sorted(silent)}
        detail = f"{layout.name(rank)} is unavailable: {detail}"
        if isinstance(error, CertificateError):
            raise CertificateError(detail, facts | {"detail": detail})
    elif error.status is None:
        raise error
    else:
        facts = error.problem
        detail = f"{layout.name(rank)}: {detail}" if replies else detail
    raise from_problem(facts | {"detail": detail})
