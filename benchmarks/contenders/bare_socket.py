"""The floor: a step's payload over a blocking TCP socket, with no lookup and no arithmetic."""

import mmap
import multiprocessing
import socket
import struct
from typing import Any

from ..workloads import DENSE_SIZE, Contender, Rows, Workload, obey

# Request size and reply size, padded so that the payload stays on a cache line.
_HEADER = struct.Struct("<II56x")
_ACKNOWLEDGEMENT = 64


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.inbox, self.outbox = self._buffer(), self._buffer()

    def receive(self, size: int) -> bool:
        return size == 0 or self.connection.recv_into(self.inbox, size, socket.MSG_WAITALL) == size

    @staticmethod
    def _buffer() -> memoryview:
        memory = mmap.mmap(-1, _HEADER.size + 4 * DENSE_SIZE, access=mmap.ACCESS_COPY)
        memory.write(b"\x01" * len(memory))
        return memoryview(memory)


class BareSocket(_Peer, Contender):
    def prepare(self, workload: Workload, rows: Rows) -> Any:
        if workload.ids == 0:
            return [(4 * DENSE_SIZE, _ACKNOWLEDGEMENT), (0, 4 * DENSE_SIZE)]
        ids, values = (size * len(rows) for size in (8, 4 * workload.dim))
        return [(ids, values)] + ([(ids + values, _ACKNOWLEDGEMENT)] * workload.pushes)

    def step(self, workload: Workload, prepared: Any) -> None:
        for sent, received in prepared:
            _HEADER.pack_into(self.outbox, 0, sent, received)
            self.connection.sendall(self.outbox[: _HEADER.size + sent])
            if not self.receive(received):
                raise ConnectionError("the server closed the connection")

    def verify(self) -> None:
        """Every step has checked the length of its replies."""


def _serve(listener: socket.socket) -> None:
    peer = _Peer(listener.accept()[0])
    while peer.receive(_HEADER.size):
        sent, received = _HEADER.unpack_from(peer.inbox)
        peer.receive(sent)
        peer.connection.sendall(peer.outbox[:received])


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=_serve, args=[listener], daemon=True).start()
        with socket.create_connection(listener.getsockname()) as connection:
            obey(BareSocket(connection))


if __name__ == "__main__":
    main()
