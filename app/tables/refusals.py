"""Why a request is refused."""

from typing import Any

from paramserver.protocol.layout import Share

# Programs rely on these codes; docs/errors.md explains each.
STATUSES = {
    "malformed_body": 400,
    "malformed_request": 400,
    "invalid_key": 400,
    "unauthorized": 401,
    "foreign_origin": 403,
    "read_only": 403,
    "not_found": 404,
    "table_not_found": 404,
    "variable_not_found": 404,
    "checkpoint_not_found": 404,
    "unknown_operation": 404,
    "method_not_allowed": 405,
    "upload_stalled": 408,
    "config_conflict": 409,
    "table_in_use": 409,
    "frozen": 409,
    "stale_round": 409,
    "future_round": 409,
    "not_member": 409,
    "stale_join": 409,
    "run_conflict": 409,
    "run_ended": 409,
    "mixed_state": 409,
    "barrier_timeout": 409,
    "barrier_dropped": 409,
    "checkpoint_exists": 409,
    "checkpoint_in_use": 409,
    "no_checkpoint_dir": 409,
    "no_standby": 409,
    "no_data_dir": 409,
    "resized": 409,
    "cannot_resize": 409,
    "stale_cursor": 409,
    "stale_layout": 409,
    "partly_applied": 409,
    "wrong_server": 409,
    "stale_key": 409,
    "key_reused": 409,
    "body_too_large": 413,
    "reply_too_large": 413,
    "headers_too_large": 413,
    "unsupported_media_type": 415,
    "invalid_input": 422,
    "limit_exceeded": 422,
    "invalid_reference": 422,
    "unsupported_operation": 422,
    "table_too_large": 422,
    "damaged_checkpoint": 422,
    "overloaded": 429,
    "internal_error": 500,
    "damaged_rows": 500,
    "not_ready": 503,
    "server_unavailable": 503,
    "no_primary": 503,
    "unconfirmed": 503,
    "partial_write": 503,
    "shutting_down": 503,
    "storage_unavailable": 503,
    "out_of_memory": 507,
    "disk_full": 507,
}


class Refusal(Exception):
    """Raised before anything changes. `detail` says what is wrong and what to do about it."""

    def __init__(self, code: str, detail: str, **facts: Any) -> None:
        super().__init__(detail)
        self.code = code
        self.status = STATUSES[code]
        self.detail = detail
        self.facts = facts

    def document(self) -> dict[str, Any]:
        return {"status": self.status, "code": self.code, "detail": self.detail, **self.facts}

    def within(self, context: str, **facts: Any) -> "Refusal":
        return Refusal(self.code, f"{context}: {self.detail}", **self.facts | facts)


def invalid(detail: str) -> Refusal:
    return Refusal("invalid_input", detail)


def at_fault(refusal: Refusal, table: str) -> Refusal:
    """The refusal, naming the table of a group that it is about."""
    return Refusal(refusal.code, refusal.detail, **refusal.facts | {"table": table})


def misplaced(what: str, share: Share) -> Refusal:
    place = f"rank {share.rank} of {share.servers}"
    return Refusal("wrong_server", f"{what} is not on this server, {place}")


def mixed_state(table: str) -> Refusal:
    return Refusal(
        "mixed_state",
        f"the servers hold different states of table {table!r}, since one of them lost writes or "
        "could not finish a change; load a checkpoint, or drop the table",
        table=table,
    )


def quoted(value: object) -> str:
    """Something a caller sent, short and escaped enough to go in a message."""
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."
