"""A whole request as one message for each server."""

from collections.abc import Collection, Mapping, Sequence

from .._errors import Error, Unavailable, from_problem
from .._layout import Layout
from .._wire import Message
from .splits import ByRank, Split

_OUT_OF_ROUND = ("stale_round", "not_member")


class Divided:
    """Operations as (table, op, whether it writes, its split), to be run in that order."""

    def __init__(self, operations: Sequence[tuple[str, str, bool, Split]]) -> None:
        self._splits = [split for *_, split in operations]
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

    def join(self, layout: Layout, answers: Mapping[int, Message | Error]) -> Message:
        """The `results` in order, and `replayed` if no server applied anything anew."""
        for answer in answers.values() if self._all_held else ():
            # What the others are holding goes when they hear that the round is over.
            if isinstance(answer, Error) and answer.code in _OUT_OF_ROUND:
                raise answer
        replies = accepted(layout, answers, self.writers)
        parts: list[dict[int, Message]] = [{} for _ in self._splits]
        for rank in sorted(replies):
            for number, result in zip(self._numbers[rank], replies[rank]["results"], strict=True):
                parts[number][rank] = result
        results = [split.join(own) for split, own in zip(self._splits, parts, strict=True)]
        replayed = bool(self.writers) and all("replayed" in replies[rank] for rank in self.writers)
        return {"results": results} | ({"replayed": True} if replayed else {})


def accepted(
    layout: Layout, answers: Mapping[int, Message | Error], writers: Collection[int] = ()
) -> ByRank:
    """The replies if every server gave one. Otherwise raises the one error that says it all."""
    replies = {rank: answer for rank, answer in answers.items() if not isinstance(answer, Error)}
    errors = {rank: answer for rank, answer in answers.items() if isinstance(answer, Error)}
    if not errors:
        return replies
    silent = [rank for rank, error in errors.items() if isinstance(error, Unavailable)]
    rank = min(silent or errors)
    error, detail = errors[rank], errors[rank].detail
    if error.code == "wrong_server":
        detail += f"; the sender took it for rank {rank} of {', '.join(layout.peers)}"
    if took := sorted(replies.keys() & writers):
        facts = {"status": 503, "code": "partial_write", "servers": sorted(errors)}
        detail = (
            f"servers {took} took the write, but not {layout.name(rank)}: {detail.rstrip('.')}. "
            "Sending it again with the same key completes it"
        )
    elif silent:
        facts = {"status": 503, "code": "server_unavailable", "servers": sorted(silent)}
        detail = f"{layout.name(rank)} is unavailable: {detail}"
    elif error.status is None:
        raise error
    else:
        facts = error.problem
        detail = f"{layout.name(rank)}: {detail}" if replies else detail
    raise from_problem(facts | {"detail": detail})
