"""The handle of a sparse table."""

import math
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import KeysLike, as_floats, as_integers
from .._modes import Mode, call
from .._types import SparseConfig, SparseStats
from ..protocol.arrays import Floats, Ids
from ..protocol.bags import check_bags
from ..protocol.errors import InvalidInput
from ..protocol.splitting.sparse import (
    split_delete,
    split_prefetch,
    split_pull_sparse,
    split_push_sparse,
    split_push_sparse_param,
)
from ..protocol.text_keys import COLUMNS
from ..protocol.wire import Message
from ..transport.sender import CHECKPOINT_SECONDS
from .naming import row_fields
from .operation import Operation, lr_field, no_result, without_none
from .options import Combiner
from .results import Changes as Changes
from .results import Deleted as Deleted
from .results import Page as Page
from .results import read_deleted, read_page
from .trainable import TrainableTable


class SparseTable(TrainableTable[Mode]):
    """An embedding table: rows of `dim` float32 weights, found by 64-bit id or by text key.

    It has no fixed size. The first push of an id creates its row. A negative id means the same bits
    unsigned.

    Example:
        ```python
        items = client.sparse_table("items", dim=2, optimizer={"type": "sgd", "lr": 0.5})
        items.assign([7], [[1, 1]])
        items.push([7], [[1, -1]])
        assert items.pull([7]).tolist() == [[0.5, 1.5]]
        ```
    """

    config: SparseConfig
    copy: "call[..., SparseTable[Mode]]"
    """`copy(name, **changes)` makes a new table with this one's weights and optimizer state."""
    stats: "call[[], SparseStats]"

    @property
    def dim(self) -> int:
        """The number of weights in a row."""
        return self.config["dim"]

    @call
    async def pull(
        self,
        ids: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        training: bool = True,
        offsets: ArrayLike | None = None,
        combiner: Combiner | None = None,
        weights: ArrayLike | None = None,
    ) -> Floats:
        """Read rows, or pool them into bags. A pull creates no row.

        Args:
            ids: Integers, in any shape.
            keys: Strings in any shape, in place of `ids`. Each stands for the id that `hash_ids`
                gives it in the table's `namespace`, and has at most 1,024 bytes of UTF-8.
            training: What an id without a row gives: the value that it will start from if True, and
                zeros if False.
            offsets: For n bags, n + 1 boundaries in the flat `ids`.
            combiner: How a bag's rows are pooled: `"sum"` (the default), `"mean"` or `"sqrtn"`.
            weights: A factor for each id of a bag that is pooled by `"sum"`.

        Returns:
            A float32 array of the shape `ids.shape + (dim,)`, or `(n, dim)` for n bags.

        Raises:
            InvalidInput: An id is not a 64-bit integer, or the offsets do not fit the ids.

        Example:
            ```python
            items = client.sparse_table("items", dim=4, optimizer={"type": "sgd"})
            bags = items.pull([1, 2, 3], offsets=[0, 2, 3], combiner="mean")  # [1, 2] and [3]
            assert bags.shape == (2, 4)
            ```
        """
        op = self._pull(
            ids, keys=keys, training=training, offsets=offsets, combiner=combiner, weights=weights
        )
        return await self._fetch(op)

    @call
    async def prefetch(self, ids: ArrayLike | None = None, *, keys: KeysLike | None = None) -> None:
        """Have the server start to read rows from disk, for a pull or a push to come.

        It does not wait for them, and changes no result. For a table in memory it sends nothing.

        Args:
            ids: Integers, in any shape.
            keys: As for `pull`.
        """
        for op in await self._prefetches(self._named(ids, keys)[0]["ids"]):
            await self._run(op)

    @call
    async def push(
        self,
        ids: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        offsets: ArrayLike | None = None,
        combiner: Combiner | None = None,
        weights: ArrayLike | None = None,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
        counts: ArrayLike | None = None,
        lr: float | None = None,
    ) -> None:
        """Send gradients. The optimizer steps each id once, with the sum of its gradients.

        New ids get a row, if the table's admission rule lets them. A sync table holds the push
        until its round closes.

        Args:
            ids: Integers, in any shape. They may repeat.
            grads: The gradient of what `pull` returned: a row for each id, or for each bag.
            keys: As for `pull`. A table with `keep_keys` stores them with their rows.
            offsets: As for `pull`.
            combiner: As for `pull`.
            weights: As for `pull`.
            shows: For the ctr accessor, the shows of each row of `grads`. The default is 1.
            clicks: For the ctr accessor, the clicks of each row of `grads`. The default is 0.
            counts: If you have summed repeated ids yourself, how many each row is the sum of.
            lr: A learning rate that replaces the optimizer's, for this step only.

        Raises:
            InvalidInput: `grads` has the wrong shape, or a value that is not finite or is beyond
                ±1e15. Nothing changed.
            TooLarge: The push is over the server's limit. It is never split.
            OutOfSpace: The server has no room for it.
        """
        options = without_none(
            offsets=offsets, combiner=combiner, weights=weights, counts=counts, lr=lr
        )
        await self._run(self._push(ids, grads, keys=keys, shows=shows, clicks=clicks, **options))

    @call
    async def assign(
        self,
        ids: ArrayLike | None = None,
        values: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        if_unset: bool = False,
        state: ArrayLike | None = None,
    ) -> bool:
        """Set rows, as when loading pretrained weights. The optimizer's state is kept.

        A call that is too large for one request goes in parts, and is then not atomic.

        Args:
            ids: Integers. If one repeats, its last row wins.
            values: A row for each id.
            keys: As for `push`. Beside `ids`, they are those ids' keys or None, as in a `Page`.
            if_unset: Set nothing if the table has ever been written. Every trainer can then offer
                its initial weights.
            state: The optimizer's state, to set that too: for each id, its arrays side by side.

        Returns:
            Whether the rows were set.
        """
        op = self._assign(ids, values, keys=keys, if_unset=if_unset, state=state)
        floats = {name: op.fields[name] for name in ("values", "state") if name in op.fields}
        sent = 8 + sum(4 * rows.shape[-1] for rows in floats.values())
        step = await self._ids_per_request(op.fields, sent, 0)
        if len(op.fields["ids"]) <= step:
            return await self._run(op)
        for name, rows in floats.items():
            self._check_magnitudes(name, rows)
        parts = (part | {"start": n * step} for n, part in enumerate(_split_ids(op.fields, step)))
        return await self._assign_in_parts(replace(op, fields=part) for part in parts)

    @call
    async def delete(
        self, ids: ArrayLike | None = None, *, keys: KeysLike | None = None, purge: bool = False
    ) -> Deleted:
        """Remove rows with their optimizer state. Ids without a row are ignored.

        Args:
            ids: Whose rows to remove.
            keys: As for `pull`.
            purge: Return only once the rows are in no file of the servers' data directories,
                checkpoints aside. Each server writes a snapshot for that, while training goes on.

        Returns:
            The number of rows that were removed.
        """
        return await self._run(self._delete(ids, purge, keys))

    @call
    async def scan(self, cursor: str | None = None, limit: int | None = None) -> Page:
        """Read the whole table, a page at a time.

        A row that exists throughout the scan appears in exactly one page.

        Args:
            cursor: The previous page's `cursor`, or None to begin. It does not outlast a restart of
                the server.
            limit: The most rows to return.

        Example:
            ```python
            items = client.sparse_table("items", dim=2, optimizer={"type": "sgd"})
            pages = [items.scan()]
            while pages[-1].cursor is not None:
                pages.append(items.scan(pages[-1].cursor))
            ```
        """
        fields = {"cursor": cursor, "limit": limit}
        return await self._run(Operation("scan", fields, partial(read_page, Page)))

    @call
    async def changes(self, cursor: str | None = None, limit: int | None = None) -> Changes:
        """Read what was written or deleted since a cursor, as for a serving copy.

        Reading consumes nothing, and a cursor outlasts restarts.

        Args:
            cursor: The previous result's `cursor`. None lists every row. `"latest"` lists nothing,
                and gives a cursor for what changes from now on.
            limit: The most rows to return.

        Raises:
            Conflict: The cursor is too old, and `code` is `stale_cursor`. Begin again with None.
        """
        return await self._run(self._changes(cursor, limit))

    @call
    async def shrink(self) -> int:
        """Age every row, and drop those that are too old or score too little.

        The table's `eviction.max_unseen` and its ctr accessor set the thresholds.

        Returns:
            The number of rows that were dropped.
        """
        return await self._run(Operation("shrink", {}, itemgetter("deleted"), writes=True))

    @call
    async def inspect(
        self, ids: ArrayLike | None = None, *, keys: KeysLike | None = None
    ) -> dict[str, Any]:
        """Read all that the server keeps for some ids or keys, for debugging.

        Returns:
            Arrays for the ids that have a row: `ids`, `values`, the optimizer's `state_…`, the
                accessor's tallies, and `age`, the table's writes since the row's last. With
                `keep_keys` there is also a list, `keys`.
        """
        reply = await self._run(Operation("inspect", self._named(ids, keys)[0], dict))
        facts = {name: value for name, value in reply.items() if isinstance(value, np.ndarray)}
        return facts | ({"keys": reply["keys"].tolist()} if "keys" in reply else {})

    async def _before_send(self, op: Operation[Any]) -> None:
        if "keys" in op.fields:
            is_kept = any(table.config.get("keep_keys") for table in op.group or (self,))
            if not is_kept and "keys" not in await self._session.features():
                del op.fields["keys"]  # An older server needs only their ids.
        await super()._before_send(op)

    async def _ids_per_request(self, fields: Message, sent: int, received: int) -> int:
        """As `_items_per_request`, with room for the keys too."""
        if not (keys := fields.get("keys")):
            return await self._items_per_request(sent, received)
        count = await self._items_per_request(sent + math.ceil(keys.nbytes / len(keys)), received)
        if max(len(keys), len(fields.get("offsets", ())) - 1) <= count:
            return count
        return await self._items_per_request(sent + 4 + int(keys.sizes.max()), received)

    def _reply_size(self, op: Operation[Any]) -> int:
        rows = max(len(op.fields.get("ids", ())), len(op.fields.get("offsets", ())) - 1)
        return 0 if op.writes or op.name == "prefetch" else 4 * self.dim * rows

    async def _fetch(self, op: Operation[Floats]) -> Floats:
        fields, pooled = op.fields, "offsets" in op.fields
        step = await self._ids_per_request(fields, 20 if pooled else 8, 4 * self.dim)
        if max(len(fields["ids"]), len(fields.get("offsets", ())) - 1) <= step:
            return await self._run(op)
        parts = _split_bags(fields, step) if pooled else _split_ids(fields, step)
        rows = [
            await self._run(replace(op, fields=part, read=itemgetter("values"))) for part in parts
        ]
        return op.read({"values": np.concatenate(rows)})

    def _changes(self, cursor: str | None, limit: int | None = None) -> Operation[Changes]:
        fields = {"cursor": cursor, "limit": limit}
        return Operation("changes", fields, partial(read_page, Changes))

    def _pull(
        self,
        ids: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        training: bool = True,
        offsets: ArrayLike | None = None,
        combiner: Combiner | None = None,
        weights: ArrayLike | None = None,
    ) -> Operation[Floats]:
        fields, shape = self._bags(ids, keys, offsets, combiner, weights)
        if not training:
            fields["training"] = False
        return Operation(
            "pull_sparse",
            fields,
            lambda reply: reply["values"].reshape(shape),
            False,
            split_pull_sparse,
        )

    @property
    def _is_on_disk(self) -> bool:
        return self.config.get("storage", {}).get("type") == "disk"

    def _prefetch(self, ids: Ids) -> Operation[None]:
        return Operation("prefetch", {"ids": ids}, no_result, False, split_prefetch)

    async def _prefetches(self, ids: Ids) -> list[Operation[None]]:
        """Each fits in a request. A table in memory needs none, and an older server takes none."""
        if not self._is_on_disk:
            return []
        step = await self._items_per_request(8, 0)
        return [self._prefetch(ids[start : start + step]) for start in range(0, len(ids), step)]

    def _push(
        self,
        ids: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        offsets: ArrayLike | None = None,
        combiner: Combiner | None = None,
        weights: ArrayLike | None = None,
        shows: ArrayLike | None = None,
        clicks: ArrayLike | None = None,
        counts: ArrayLike | None = None,
        lr: float | None = None,
    ) -> Operation[None]:
        fields, shape = self._bags(ids, keys, offsets, combiner, weights)
        fields["grads"] = self._rows(grads, "grads", shape)
        if shows is not None or clicks is not None or counts is not None:
            for name, values in without_none(shows=shows, clicks=clicks, counts=counts).items():
                fields[name] = as_floats(values, name).reshape(-1)
        if lr is not None:
            fields |= lr_field(lr)
        return Operation("push_sparse", fields, no_result, True, split_push_sparse)

    def _assign(
        self,
        ids: ArrayLike | None = None,
        values: ArrayLike | None = None,
        *,
        keys: KeysLike | None = None,
        if_unset: bool = False,
        state: ArrayLike | None = None,
    ) -> Operation[bool]:
        fields, shape = self._bags(ids, keys, None, None, None)
        fields |= {"values": self._rows(values, "values", shape), "if_unset": if_unset}
        if state is not None:
            fields["state"] = as_floats(state, "state")
            if fields["state"].shape[:-1] != fields["ids"].shape:
                raise InvalidInput(f"table {self.name!r}: state must have one row for each id")
        return Operation(
            "push_sparse_param", fields, itemgetter("applied"), True, split_push_sparse_param
        )

    def _delete(
        self, ids: ArrayLike | None, purge: bool, keys: KeysLike | None = None
    ) -> Operation[Deleted]:
        fields = self._named(ids, keys)[0] | without_none(purge=bool(purge) or None)
        return Operation("delete", fields, read_deleted, True, split_delete)

    def _wait_seconds(self, op: Operation[Any]) -> float:
        return CHECKPOINT_SECONDS if "purge" in op.fields else 0.0

    def _named(
        self, ids: ArrayLike | None, keys: KeysLike | None
    ) -> tuple[Message, tuple[int, ...]]:
        return row_fields(ids, keys, self.config.get("namespace", ""))

    def _bags(
        self,
        ids: ArrayLike | None,
        keys: KeysLike | None,
        offsets: ArrayLike | None,
        combiner: Combiner | None,
        weights: ArrayLike | None,
    ) -> tuple[Message, tuple[int, ...]]:
        """The fields that say which rows are meant, and the shape of those rows."""
        shape: tuple[int, ...]
        fields, shape = self._named(ids, keys)
        if offsets is not None:
            fields["offsets"] = as_integers(offsets, "offsets")
            shape = (max(0, len(fields["offsets"]) - 1),)
        if combiner is not None:
            fields["combiner"] = combiner
        if weights is not None:
            fields["weights"] = as_floats(weights, "weights").reshape(-1)
        return fields, (*shape, self.config["dim"])

    def _rows(self, values: ArrayLike | None, name: str, shape: tuple[int, ...]) -> Floats:
        if values is None:
            raise TypeError(f"`{name}` is missing; after `keys=`, pass it by name too")
        array = as_floats(values, name)
        if array.shape == shape and len(shape) == 2:
            return array
        flat = (math.prod(shape[:-1]), self.dim)
        if array.shape not in (shape, flat) and (array.size or flat[0]):
            raise InvalidInput(
                f"table {self.name!r}: {name} has the shape {array.shape}, but should have "
                f"{shape}: one row of dim {self.dim} for each id or bag"
            )
        return array.reshape(flat)


def _split_ids(fields: Message, step: int) -> list[Message]:
    arrays = [name for name, value in fields.items() if isinstance(value, COLUMNS)]
    return [
        fields | {name: fields[name][start : start + step] for name in arrays}
        for start in range(0, len(fields["ids"]), step)
    ]


def _split_bags(fields: Message, step: int) -> list[Message]:
    """Parts of at most `step` ids and bags, cut between bags. A larger bag goes alone."""
    check_bags(fields)
    offsets = fields["offsets"]
    parts, first = [], 0
    while first < len(offsets) - 1:
        fitting = int(np.searchsorted(offsets, offsets[first] + step, side="right")) - 1
        last = max(first + 1, min(fitting, first + step))
        span = slice(offsets[first], offsets[last])
        part = {name: fields[name][span] for name in ("ids", "keys", "weights") if name in fields}
        parts.append(fields | part | {"offsets": offsets[first : last + 1] - offsets[first]})
        first = last
    return parts
