"""The limits, and how their defaults follow from the memory that the server may use."""

from pydantic import BaseModel, ByteSize, Field

from .. import resources
from .flags import Size, flag

_MIB = 1 << 20
# The interpreter, its libraries and its threads.
_BASE_MEMORY = 256 * _MIB
_OR_LESS = "The default is lower if memory is short."


class Limits(BaseModel):
    """`Settings` lowers the sizes that are not given, to fit the memory that the server may use."""

    max_memory: Size = Field(
        default_factory=lambda: ByteSize(resources.usable_memory()),
        description="For the tables; else what fits, up to 80% of this server's share of memory.",
    )
    held_reserve: Size = Field(
        default_factory=lambda: ByteSize(64 * _MIB),
        description="How far held sync pushes may go past --max-memory; else about an eighth.",
    )
    max_body_size: Size = flag("256MiB", f"The largest request. {_OR_LESS}")
    max_json_size: Size = flag("16MiB", f"The largest JSON request. {_OR_LESS}")
    max_reply_size: Size = flag("256MiB", f"The most that one request may read. {_OR_LESS}")
    max_header_size: Size = flag("64KiB", "The most HTTP headers, with the URL.")
    max_nesting: int = flag(32, "How deeply JSON may nest.", ge=8, le=128)
    max_batch_ops: int = flag(1024, "The most operations in a batch.", ge=1)
    max_tables: int = flag(10_000, "The most tables.", ge=1)
    max_dim: int = flag(65_536, "The widest row.", ge=1, le=1 << 20)
    max_requests: int = flag(20_000, "The most requests under way or waiting.", ge=1)
    max_in_flight: Size = flag("1GiB", f"The most for their bodies and replies. {_OR_LESS}")
    max_clients: int = flag(100_000, "The most clients whose retry keys are remembered.", ge=1)
    max_stall: float = flag(20, "Seconds that an upload may stand still.", gt=0, le=86_400)

    def _fit_sizes(self, usable: int) -> None:
        """Lower the sizes that were not given, so that all fit in `usable` bytes."""
        given = set(self.model_fields_set)

        def default(name: str, size: int) -> None:
            if name not in given:
                setattr(self, name, ByteSize(size))

        spare = max(usable - _BASE_MEMORY, 64 * _MIB)
        # A request that is alone always gets in, so each one must fit too. JSON grows tenfold.
        for name in ("max_in_flight", "max_body_size", "max_reply_size"):
            default(name, min(getattr(self, name), spare // 8))
        default("max_json_size", min(self.max_json_size, spare // 80))

        # Twice, for the copy that is made to merge or divide a request.
        room = spare - 2 * max(self.max_in_flight, min(spare // 8, self.max_body_size))
        reserve = self.held_reserve if "held_reserve" in given else _reserve_within(room)
        default("max_memory", max(min(usable * 4 // 5, room - reserve), spare // 8))
        default("held_reserve", _reserve_beside(self.max_memory))


def _reserve_beside(max_memory: int) -> int:
    """An eighth, within bounds: a round's pushes do not grow or shrink with the tables."""
    return min(max(max_memory // 8, 64 * _MIB), max_memory, 4096 * _MIB)


def _reserve_within(room: int) -> int:
    """The same, given the room for both."""
    return min(max(-(-room // 9), 64 * _MIB), -(-room // 2), 4096 * _MIB)
