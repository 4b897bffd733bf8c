"""PaddlePaddle 2.6.2's C++ server, in Fleet's mode with one trainer, and with merging turned off.

Its push only joins a queue in the trainer. To confirm one, we wait until the server's own count of
calls has it, which includes the queue's timer of 1 ms. With --pipelined, we do not wait.
"""

import ctypes
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from ..workloads import DENSE_SIZE, DIM, ROWS, Contender, Rows, Workload, obey, spread_ids

_DENSE_RATE = 0.5


def _declare_tables() -> None:
    paddle.enable_static()
    fleet.init()
    ids = paddle.static.data("ids", [-1, 1], "int64")
    rows = paddle.static.nn.sparse_embedding(ids, [ROWS, DIM], param_attr="table")
    zeros = paddle.nn.initializer.Constant(0.0)
    dense = paddle.static.create_parameter(
        [DENSE_SIZE], "float32", "dense", default_initializer=zeros
    )
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    table = strategy.strategy.downpour_table_param.add()
    table.table_name, table.shard_num = "table", 2
    table.accessor.embed_sgd_param.name = table.accessor.embedx_sgd_param.name = "StdAdaGradSGDRule"
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(_DENSE_RATE), strategy)
    optimizer.minimize(paddle.sum(rows) + paddle.sum(dense))


def _send_pushes_at_once() -> None:
    """These flags can be reached only by their symbols."""
    library = ctypes.CDLL(paddle.base.libpaddle.__file__)
    for kind in ("sparse", "dense"):
        for flag, value in {
            f"push_{kind}_merge_limit": 0,
            f"async_push_{kind}_interval_ms": 1,
        }.items():
            name = f"FLAGS_pserver_{flag}"
            symbol = f"_ZN6paddle11distributed12paddle_flags{len(name)}{name}E"
            ctypes.c_int32.in_dll(library, symbol).value = value


def _program_of(op_type: str) -> tuple[Any, Any]:
    """The trainer's program, cut down to this one operator."""
    program = paddle.static.default_main_program().clone()
    block = program.global_block()
    for index in reversed([n for n, op in enumerate(block.ops) if op.type != op_type]):
        block._remove_op(index)
    return program, block.ops[0]


class Paddle(Contender):
    def __init__(self, port: int) -> None:
        self._worker = fleet.fleet._runtime_handle._worker
        self._executor = paddle.static.Executor(paddle.CPUPlace())
        self._executor.run(paddle.static.default_startup_program())
        fleet.init_worker()
        kinds = ["distributed_lookup_table", "distributed_push_sparse", "send"]
        self._pulling, self._pushing, self._sending = map(_program_of, kinds)
        self._status = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        self._counter = (
            f"/vars/rpc_server_{port}_paddle_distributed_ps_service_service_count?console=1"
        )
        self._calls, self._dense_pushes = self._served(), 0
        self._ones, self._small = (
            np.ones(DENSE_SIZE, np.float32),
            np.full((ROWS, DIM), 1e-4, np.float32),
        )
        self._filling = Workload(4096, 1)
        for rows in np.array_split(np.arange(ROWS), ROWS // 4096):
            self.step(self._filling, self.prepare(self._filling, rows))

    def prepare(self, workload: Workload, rows: Rows) -> Any:
        return (spread_ids(rows) >> np.uint64(1)).view(np.int64)[:, None] | 1

    def step(self, workload: Workload, prepared: Any) -> None:
        if workload.ids == 0:
            self._run(self._sending[0], {self._sending[1].input("X")[0]: self._ones})
            self._dense_pushes += 1
            self._confirm()
            self._pull_dense()
            return
        self._pull(prepared)
        if workload.pushes:
            feed = {"ids": prepared, "show": self._ones[:1], "clk": np.zeros(1, np.float32)}
            feed[self._pushing[1].output("Outputs")[0]] = self._small[: len(prepared)]
            self._run(self._pushing[0], feed)
            self._confirm()

    def drain(self) -> None:
        if self.is_pipelined:
            self._worker.client_flush()

    def verify(self) -> None:
        ids = self.prepare(self._filling, np.arange(4096))
        before = self._pull(ids)
        self.step(self._filling, ids)
        self.drain()
        self._pull_dense()
        dense = np.array(paddle.static.global_scope().find_var("dense").get_tensor())
        if (dense != -_DENSE_RATE * self._dense_pushes).any() or (self._pull(ids) == before).all(
            1
        ).any():
            raise AssertionError("Paddle lost a push")

    def _run(self, program: Any, feed: dict[str, Any], fetch: Any = ()) -> Any:
        self._calls += 1
        return self._executor.run(program, feed, list(fetch), use_program_cache=True)

    def _pull(self, ids: Any) -> Any:
        return self._run(self._pulling[0], {"ids": ids}, self._pulling[1].output("Outputs"))[0]

    def _pull_dense(self) -> None:
        self._calls += 1
        self._worker.pull_dense_params(paddle.static.global_scope(), 1, ["dense"])

    def _served(self) -> int:
        self._status.request("GET", self._counter)
        return int(self._status.getresponse().read().split()[-1])

    def _confirm(self) -> None:
        deadline = time.monotonic() + 20
        while not self.is_pipelined:
            time.sleep(0.0002)
            if self._served() == self._calls:
                return
            if time.monotonic() > deadline:
                raise TimeoutError("Paddle's server did not count one call for each push and pull")


def _serve() -> None:
    _declare_tables()
    fleet.init_server()
    fleet.run_server()


def _train(folder: str) -> None:
    # Paddle prints to stdout, and writes files where it runs.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.chdir(folder)
    port = socket.create_server(("127.0.0.1", 0)).getsockname()[1]
    os.environ.update(
        PADDLE_PSERVERS_IP_PORT_LIST=f"127.0.0.1:{port}",
        PADDLE_PORT=str(port),
        POD_IP="127.0.0.1",
        PADDLE_TRAINERS_NUM="1",
        PADDLE_TRAINER_ID="0",
        PADDLE_TRAINER_ENDPOINTS="127.0.0.1:0",
        TRAINING_ROLE="TRAINER",
    )
    command, env = [sys.executable, "-m", __spec__.name], os.environ | {"TRAINING_ROLE": "PSERVER"}
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL) as server:
        try:
            _declare_tables()
            _send_pushes_at_once()
            contender = Paddle(port)
            contender.is_pipelined = "--pipelined" in sys.argv
            obey(contender, replies)
            fleet.stop_worker()
        finally:
            server.kill()


if __name__ == "__main__":
    if os.environ.get("TRAINING_ROLE") == "PSERVER":
        _serve()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            _train(scratch)
