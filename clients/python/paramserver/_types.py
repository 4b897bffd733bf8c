"""The types of the dicts that the server sends. At run time they are plain dicts."""

from typing import Any, Literal, NotRequired, TypedDict


class Limits(TypedDict):
    """The server's limits. Each is set by the `serve` flag of the same name.

    Sizes are in bytes, and `max_stall` is in seconds.
    """

    max_memory: int
    held_reserve: int
    max_body_size: int
    max_json_size: int
    max_reply_size: int
    max_header_size: int
    max_nesting: int
    max_batch_ops: int
    max_tables: int
    max_dim: int
    max_requests: int
    max_in_flight: int
    max_clients: int
    max_stall: float


class ServerInfo(TypedDict):
    """What `Client.info` returns.

    `peers` has every server's URL, and is empty outside a cluster. `rank` is this server's place in
    it, or None for a spare. `durable` says whether there is a data directory. `kinds`, `optimizers`
    and `features` list what this version can do. `role` is "primary", "standby", "replica" or
    "spare". A replica `follows` a URL, is at most `lag_seconds` behind it, and has a `follow_error`
    while it cannot follow.
    `copies` has each rank's one or two URLs. In a pair, `copy` says which of the two this server
    is, and `pair` has the `term`, which copy is `primary`, and whether the standby is `in_sync`.
    After a resize, `placement` says which slots and dense sections each rank holds.
    """

    version: str
    limits: Limits
    peers: list[str]
    rank: int | None
    layout: str
    durable: bool
    kinds: list[str]
    optimizers: list[str]
    features: NotRequired[list[str]]
    role: NotRequired[str]
    lag_seconds: NotRequired[float | None]
    follows: NotRequired[str | None]
    follow_error: NotRequired[str | None]
    copies: NotRequired[list[list[str]]]
    copy: NotRequired[int | None]
    pair: NotRequired[dict[str, Any] | None]
    placement: NotRequired[dict[str, Any] | None]


class CheckpointInfo(TypedDict):
    """A saved checkpoint.

    `created` is a time in ISO 8601. `base` is the checkpoint that this one adds changes to, if any.
    `servers` is how many servers saved it; any number can load it. `selection` is the `tables` that
    the save was given, if any. Older servers send neither that nor `pinned`.
    """

    name: str
    created: str
    base: str | None
    meta: Any
    tables: list[str]
    bytes: int
    servers: int
    selection: NotRequired[list[str] | None]
    pinned: NotRequired[bool]


class CheckpointProgress(TypedDict):
    """How far the server of this `rank` has got with a save, a load or a verify.

    The bytes are those of the `stage`. `bytes_total` is None if it is unknown. For a save it is the
    tables' memory and their rows on disk, so a save ends before it gets there, and a delta long
    before.
    """

    action: str
    name: str
    rank: int
    stage: str
    bytes_done: int
    bytes_total: int | None
    seconds: float


class CheckpointTimer(TypedDict):
    """How `--checkpoint-every` is doing. `error` says why its latest attempt failed, if it did."""

    every_seconds: float
    failures: int
    error: str | None


class Checkpointing(TypedDict):
    """What `Client.checkpointing` returns."""

    running: list[CheckpointProgress]
    timer: CheckpointTimer | None


class DamagedCheckpoint(TypedDict):
    """An entry of `Client.checkpoints` whose manifest cannot be read."""

    name: str
    error: str


class TableConfig(TypedDict):
    """What the config of every kind of table has."""

    name: str
    kind: str


class TrainableConfig(TableConfig):
    """What the configs of dense and sparse tables share."""

    optimizer: dict[str, Any]
    initializer: dict[str, Any]
    mode: Literal["async", "sync"]
    barrier: str | None
    reduce: Literal["mean", "sum", "mean_per_id"]
    global_step: str | None
    shards: int
    frozen: bool


class Shape(TypedDict):
    """A named entry of a dense table."""

    name: str
    shape: list[int]


class DenseConfig(TrainableConfig):
    """`DenseTable.config`. A table is created with either `size` or `shapes`."""

    size: int | None
    shapes: list[Shape] | None


class Storage(TypedDict):
    """Where a sparse table's rows are. On disk, each server keeps `memory` bytes of them cached."""

    type: Literal["memory", "disk"]
    memory: NotRequired[int]


class SparseConfig(TrainableConfig):
    """`SparseTable.config`. `padding_id` is in decimal. Only a geo table has `workers`.

    Older servers send no `namespace`, `keep_keys` or `storage`.
    """

    dim: int
    dtype: Literal["float32", "bfloat16", "float16", "int8"]
    padding_id: str | None
    accessor: dict[str, Any]
    admission: dict[str, Any] | None
    eviction: dict[str, Any]
    namespace: NotRequired[str]
    keep_keys: NotRequired[bool]
    storage: NotRequired[Storage]
    workers: NotRequired[int]


class BarrierConfig(TableConfig):
    """`Barrier.config`.

    `timeout` is in seconds, from a round's first arrival. `on_timeout` then fails the waiting
    calls, or continues without the missing workers if `min_workers` remain. `staleness` lets a
    worker run so many rounds ahead of the slowest. Such a barrier only paces the workers; it never
    applies gradients.
    """

    workers: int
    timeout: float
    on_timeout: Literal["error", "continue"]
    min_workers: int
    staleness: int


class GlobalStepConfig(TableConfig):
    """`GlobalStep.config`. With `barrier`, each round of that barrier counts as a step."""

    schedule: dict[str, Any]
    barrier: str | None


class ServerStats(TypedDict):
    """How much of a table one server of a cluster holds."""

    url: str
    rows: int
    bytes: int
    version: NotRequired[int]


class TableStats(TypedDict):
    """What `stats()` returns for every kind of table.

    `epoch` changes when the table is cleared, loaded or created anew. Only a cluster reports
    `servers`.
    """

    rows: int
    bytes: int
    version: int
    epoch: str
    servers: NotRequired[list[ServerStats]]


class DenseStats(TableStats):
    """`DenseTable.stats()`. Only a sync table has `held_pushes`.

    `new_entries` names those that were added to `shapes`, until they are pushed or set outright.
    """

    held_pushes: NotRequired[int]
    new_entries: NotRequired[list[str]]


class SparseStats(TableStats):
    """`SparseTable.stats()`.

    `pending` counts the ids that wait for admission, and `evicted` the rows that eviction dropped.
    Only a sync table has `held_pushes`, which wait for the round to close.

    Only a table on disk has `disk_bytes`, the size of its files, and `hit_rate`. That is the share
    of the ids with a row that were found in memory, and None until there has been one.
    """

    pending: int
    evicted: int
    disk_bytes: NotRequired[int]
    hit_rate: NotRequired[float | None]
    held_pushes: NotRequired[int]


class TensorStats(TableStats):
    """`TensorTable.stats()`. `variables` has the names of what was sent."""

    variables: list[str]


class BarrierStats(TableStats):
    """`Barrier.stats()`. `round` is the open one, and `awaited` lists who has yet to arrive.

    `waited_seconds` runs on through timeouts and retries, and `timeouts` counts those of the open
    round. `dropped` has the `worker`, `round` and `seconds_ago` of each worker that a timeout
    dropped, until it joins again. Those two fields are left out when there is nothing to tell.
    """

    round: int
    members: list[int]
    awaited: list[int]
    run: str | None
    waited_seconds: float
    timeouts: NotRequired[int]
    dropped: NotRequired[list[dict[str, float]]]


class GlobalStepStats(TableStats):
    """`GlobalStep.stats()`. `factor` is what learning rates are now multiplied by."""

    step: int
    factor: float


class TableDescription(TypedDict):
    """An entry of `Client.describe`. In a cluster, `home` is the rank of an undivided table.

    `revision` counts a table's patches, and `layout` stands for where a dense table's entries lie.
    """

    config: TableConfig
    stats: TableStats
    home: NotRequired[int | None]
    revision: NotRequired[int]
    layout: NotRequired[str]


class HotId(TypedDict):
    """An id, in decimal, and its share of the recent traffic."""

    id: str
    share: float


class Activity(TypedDict):
    """What `activity()` returns. A norm is None until there is something to sample."""

    pulls: int
    pushes: int
    ids_pulled: int
    ids_pushed: int
    refused: int
    gradient_norm: float | None
    weight_norm: float | None
    hot_ids: list[HotId]
    epoch: str
