"""Messages between two processes."""

import pickle
import socket
from collections.abc import Callable
from typing import Any

from rl_train._processes.shared_memory import Shared

_HEADER = 8


class Channel:
    """One end of a socket pair. Whenever the socket's timeout passes, `waiting` is called."""

    def __init__(self, end: socket.socket, waiting: Callable[[], None] = lambda: None) -> None:
        self.end, self.waiting = end, waiting

    def send(self, message: object) -> None:
        self.send_pickled(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        left = memoryview(len(data).to_bytes(_HEADER) + data)
        while left:
            try:
                left = left[self.end.send(left) :]
            except TimeoutError:
                self.waiting()

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER))))

    def send_shared(self, shared: Shared) -> None:
        self.send(shared.layout)
        socket.send_fds(self.end, [b"."], [shared.file.fileno()])

    def receive_shared(self) -> Shared:
        layout = self.receive()
        return Shared(layout, socket.recv_fds(self.end, 1, 1)[1][0])

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        left = memoryview(data)
        while left:
            try:
                count = self.end.recv_into(left)
            except TimeoutError:
                self.waiting()
                continue
            if not count:
                raise EOFError
            left = left[count:]
        return data
