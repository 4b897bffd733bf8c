"""What a caller is told on passing one of the server's limits."""

from ..settings import Limits
from ..tables.refusals import Refusal

# The code, what is too much, and what to do besides raising the limit.
_LIMITS = {
    "max_memory": (
        "out_of_memory",
        "new rows would take the tables' bytes",
        "evict or delete some",
    ),
    "held_reserve": (
        "out_of_memory",
        "the bytes of held pushes, past --max-memory, would be",
        "close the round, push less in each",
    ),
    "max_body_size": ("body_too_large", "the body's bytes are", "send less at a time"),
    "max_json_size": ("body_too_large", "the JSON's bytes are", "use application/x-safetensors"),
    "max_reply_size": ("reply_too_large", "the reply's bytes would be", "ask for less at a time"),
    "max_header_size": ("headers_too_large", "the headers' bytes are", "send fewer"),
    "max_nesting": ("limit_exceeded", "the JSON's nesting is", "flatten it"),
    "max_batch_ops": ("limit_exceeded", "the batch's operations are", "split it"),
    "max_tables": ("limit_exceeded", "the tables would be", "drop some"),
    "max_dim": ("limit_exceeded", "dim is", "use narrower rows"),
    "max_requests": ("overloaded", "the requests under way are", "try again shortly"),
    "max_in_flight": ("overloaded", "the bytes in flight would be", "try again shortly"),
    "max_clients": ("overloaded", "the recent clients are", "reuse a name in Idempotency-Key"),
    "max_stall": ("upload_stalled", "the seconds without progress are", "send it again"),
}


def over_limit(limits: Limits, name: str) -> Refusal:
    code, what, remedy = _LIMITS[name]
    limit, flag = getattr(limits, name), f"--{name.replace('_', '-')}"
    detail = f"{what} over the limit of {limit:,}; {remedy}, or raise the server's {flag}"
    return Refusal(code, detail, limit=limit, flag=flag)
