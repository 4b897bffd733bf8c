"""One server's side of a step of a resize: giving data away, and fetching what it is to hold.

Once all tables are locked everywhere, each server logs what it will gain and lose. So its commit,
and any replay of that, needs no other server. `resizing.py` has the lead's side.
"""

import asyncio
from collections.abc import Iterable

from paramserver.protocol.layout import LEAD, SLOTS, SPARE, Share
from paramserver.protocol.wire import Message

from ..engine import Call, Engine, placing
from ..engine.catalog import RecordTransaction, parse_config
from ..engine.changes import Receive
from ..engine.transactions import Transaction
from ..tables.plan import THREAD_COST, Result
from ..tables.refusals import Refusal
from ..tables.sparse import SparseConfig, SparseTable
from ..tables.sparse.moving import Survey
from ..tables.sparse.shard import SparseShard
from .peers import Peers

# Training stands still while a step's rows move, so it takes about so many, and no more.
_BYTES_A_STEP, _ROWS_A_STEP = 12 << 20, 60_000

Parts = list[tuple[str, Result]]  # with their tables' names


class Mover:
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine, self._peers = engine, peers
        self._departures: dict[tuple[str, int], asyncio.Future[Parts]] = {}  # by step and taker

    def check_room(self, tables: Iterable[Message], share: Share) -> None:
        """Refuse unless this share of such tables fits. Each has its `config` and `stats`."""
        engine, needed, on_disk = self._engine, 0, 0
        for table in tables:
            config, stats = parse_config(table["config"]), table["stats"]
            needed += config.overhead() + config.bytes_needed(share)
            if isinstance(config, SparseConfig):
                rows, count = stats["rows"] * share.slot_count() // SLOTS, config.shard_count()
                needed += count * SparseShard(config, 0, 1, count).nbytes(config, rows // count)
                here = engine.catalog.tables.get(config.name)
                more = max(0, rows - (here.stats()["rows"] if here else 0))
                on_disk += config.is_on_disk * more * SparseShard(config, 0, 1).rows.row_size
            config.check_storage(engine.catalog.context.disk, on_disk)
        if needed > max(engine.settings.max_memory, engine.memory.used()):
            raise Refusal(
                "out_of_memory",
                f"its share needs about {needed:,} bytes of memory, and its --max-memory is "
                f"{engine.settings.max_memory:,}",
            )

    async def offer(self, most: int) -> Message:
        """Choose up to so many of its last slots for the next step, and find their rows."""
        engine, share = self._engine, self._engine.share
        tables = [
            table for table in engine.catalog.tables.values() if isinstance(table, SparseTable)
        ]
        rows = sum(table.row_count() for table in tables)
        size = sum(t.row_count() * t.shards[0].rows.row_size + t.key_bytes() for t in tables)
        steps = max(1, size / _BYTES_A_STEP, rows / _ROWS_A_STEP)
        slots = share.slots()[-1][-max(1, min(most, int(share.slot_count() / steps))) :]
        for table in tables:
            is_live = engine.catalog.tables.get(table.name) is table
            if is_live and not engine.rewrites.holding_up([table.name], writes=False):
                survey = Survey(table.shards, slots, table.version)
                for plan in survey.plans():
                    await (await engine.scheduler.submit([plan], lambda _: None))
                    await asyncio.sleep(0)
                table.survey = survey
        memory = sum(table.nbytes() for table in tables if not table.config.is_on_disk)
        arriving = min(size, memory) * len(slots) // share.slot_count()
        return {"start": slots.start, "stop": slots.stop, "arriving": arriving}

    async def give(self, step: Transaction, rank: int) -> Message:
        assert step.placement is not None
        catalog = self._engine.catalog
        if rank >= catalog.share.servers:
            return {"ops": [], "given": placing.for_newcomer(catalog)}
        parts = await self._departure(step.id, step.placement.share.of(rank))
        ops = await self._engine.scheduler.compute(lambda: _encoded(parts), THREAD_COST)
        return {"ops": ops, "given": catalog.idempotency.coverage()}

    async def stage(self, step: Transaction) -> None:
        """It is one record, so that after a restart nothing is received twice."""
        assert step.placement is not None
        engine, old, new = self._engine, self._engine.share, step.placement.share
        if engine.catalog.transactions.given is not None:
            return
        # A step that adds servers or takes them away moves no data, and may change the ranks.
        others = self._peers.others if old.servers == new.servers and step.placement.target else []
        givers = [n for n in others if any(placing.moved(engine.catalog, old.of(n), new))]
        takers = [n for n in others if any(placing.moved(engine.catalog, old, new.of(n)))]
        givers = [LEAD] if old.rank == SPARE else givers
        asked = {rank: {"id": step.id, "rank": new.rank} for rank in givers}
        replies = self._peers.accepted(await self._peers.send("give", asked))
        self._check_has_its_data(step, replies)
        ops = [op for reply in replies.values() for op in reply["ops"]]
        for rank in takers:
            parts = await self._departure(step.id, new.of(rank))
            rows = [(name, part) for name, part in parts if part.get("part") == "rows"]
            ops += _encoded([(name, {"part": "left", "ids": part["ids"]}) for name, part in rows])
        if replies or ops:
            given = {"given": {str(rank): reply["given"] for rank, reply in replies.items()}}
            writes = [*map(Receive.parse, ops), RecordTransaction(changes=given)]
            await engine.commit_directly([Call("", write) for write in writes])
            await engine.log_writer.sync()

    def _check_has_its_data(self, step: Transaction, replies: dict[int, Message]) -> None:
        """Otherwise it could take no rows, and would leave without anyone missing its own."""
        assert step.placement is not None
        if step.placement.rank == SPARE:  # It has given everything away.
            return
        if self._engine.share.rank == SPARE:
            is_lost = "tables" not in replies[LEAD]["given"]  # The lead takes it for a member.
            remedy = "start it with --peers and --rank in place of --spare, load a checkpoint"
        else:
            is_lost = not self._engine.catalog.tables.keys() >= set(step.locks)
            remedy = "load a checkpoint"
        if is_lost:
            raise Refusal("table_not_found", f"it has lost its data; {remedy}, and resize again")

    async def _departure(self, id: str, taker: Share) -> Parts:
        catalog = self._engine.catalog

        def gather() -> Parts:
            tables = [table for table, _ in placing.moved(catalog, catalog.share, taker)]
            return [(table.name, part) for table in tables for part in table.departure(taker)]

        if (key := (id, taker.rank)) not in self._departures:
            work = self._engine.scheduler.compute(gather, THREAD_COST)
            self._departures[key] = asyncio.ensure_future(work)
        return await asyncio.shield(self._departures[key])

    async def settled(self) -> None:
        """Return once no thread reads the tables, so that they can be unlocked."""
        departures, self._departures = self._departures, {}
        if departures:
            await asyncio.gather(*departures.values(), return_exceptions=True)


def _encoded(parts: Parts) -> list[Message]:
    return [{"source": name, "part": Receive.packed(part)} for name, part in parts]
