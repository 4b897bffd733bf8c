"""What dense and sparse tables share: an initializer, an optimizer, and `clear`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, SerializeAsAny

from .base import Operation, Plan, Result, Table, TableConfig, public, refuse_changes
from .initializers import INITIALIZERS, Initializer
from .optimizers import OPTIMIZERS, Optimizer
from .refusals import invalid

AnyInitializer = Annotated[SerializeAsAny[Initializer], INITIALIZERS.validator()]
AnyOptimizer = Annotated[SerializeAsAny[Optimizer], OPTIMIZERS.validator()]

# Updates go through memory in blocks of this many values, whose temporaries stay in cache.
BLOCK_VALUES = 65_536


class TrainableConfig(TableConfig):
    optimizer: AnyOptimizer
    mode: Literal["async"] = "async"
    shards: int = Field(2, ge=1, le=256, description="Parts that can be worked on at once.")


ConfigT = TypeVar("ConfigT", bound=TrainableConfig)


class Trainable(Table[ConfigT]):
    def __init__(self, config: ConfigT, epoch: str, tables: Mapping[str, Table[Any]]) -> None:
        super().__init__(config, epoch, tables)
        # How much of an `if_unset` offer has been taken, or None after any other write.
        self.offered: int | None = 0

    def takes(self, if_unset: bool, start: int, count: int) -> bool:
        """Whether to apply a set. An offer sent in parts is taken a part at a time, in order."""
        if if_unset and self.offered != start:
            return False
        self.offered = start + count if if_unset else None
        return True

    def check_patch(self, config: ConfigT) -> None:
        refuse_changes(self.config, config, allowed=["optimizer"])
        old, new = self.config.optimizer, config.optimizer
        if old.type != new.type or old.slots() != new.slots():
            raise invalid(
                "optimizer: this changes the optimizer's type or the state it keeps; "
                "create a new table instead"
            )


def applied(flag: bool) -> Result:
    return {"applied": flag}


@public
class Clear(Operation[Trainable[Any]]):
    """Return the table to its state at creation, and start a new epoch."""

    op = "clear"
    target = Trainable
    writes = True

    def plan(self, table: Trainable[Any]) -> Plan:
        table.next_epoch()
        table.offered = 0
        return table.reset()
