"""How an operation names its rows: by ids, by text keys, or by both."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from paramserver.protocol.text_keys import MAX_KEY_BYTES, Keys

from ..arrays import I64, Ids, TextKeys
from ..model import Model
from ..refusals import at_fault, invalid
from ..rows.xxh64 import hash_into
from .table import SparseTable


class NamedRows(Model):
    """`ids` is None until an operation that gives only keys has been `resolved`."""

    stores_keys: ClassVar[bool] = False

    ids: Ids = Field(None, description="Give these, or `keys`.")  # type: ignore[arg-type]
    keys: TextKeys | None = Field(
        None,
        description=f"Text in place of `ids`, each of at most {MAX_KEY_BYTES} bytes of UTF-8. "
        "Beside `ids`, each is its id's key, or null.",
    )

    @model_validator(mode="after")
    def _keys_fit_ids(self) -> Self:
        keys, has_ids = self.keys, self.ids is not None
        if keys is None:
            if not has_ids:
                raise ValueError("ids: this field is required, unless text is sent as `keys`")
        elif has_ids and len(keys) != len(self.ids):
            raise ValueError(f"{len(keys)} keys for {len(self.ids)} ids; send one each, or no ids")
        elif not has_ids and not keys.present.all():
            raise ValueError(f"keys: key {keys.present.argmin()} is null; send `ids` too")
        return self

    @property
    def id_count(self) -> int:
        return len(self.ids if self.keys is None else self.keys)

    def spans(self, first: SparseTable) -> Sequence[tuple[SparseTable, slice]]:
        """Each table, and where its ids are."""
        return [(first, slice(None))]

    def keys_for(self, table: SparseTable, which: slice | I64) -> Keys | None:
        """These of the keys, if there are any and the table keeps them."""
        return self.keys[which] if self.keys is not None and table.config.keep_keys else None

    def resolved(self, table: SparseTable) -> Self:
        """Only the keys that a table will keep go on, so no other reaches the log."""
        if (keys := self.keys) is None:
            return self
        ids, kept = np.empty(len(keys), np.uint64), np.zeros(len(keys), bool)
        for each, span in (spans := self.spans(table)):
            hash_into(ids, keys, span, each.config.namespace)
            kept[span] = self.stores_keys and each.config.keep_keys
        if self.ids is not None:
            if (wrong := (ids != self.ids) & keys.present).any():
                each, n = next(own for own, span in spans if wrong[span].any()), wrong.argmax()
                detail = (
                    f"key {n} does not hash to id {self.ids[n]} in the table's namespace, "
                    f"{each.config.namespace!r}; send only `keys`, or open the table again"
                )
                raise at_fault(invalid(detail), each.name)
            ids = self.ids
        own = None if not kept.any() else keys if kept.all() else keys.only(kept)
        return self.model_copy(update={"ids": ids, "keys": own})
