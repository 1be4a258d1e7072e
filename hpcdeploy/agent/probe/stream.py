"""Times TCP between two hosts, one way and then the other. Both ends ask it in the same round."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from dataclasses import dataclass

from hpcdeploy.agent.probe.question import Question

_STREAMS = 4
_BLOCK = 2**20
_SLICES, _SLICE_SECONDS = 5, 0.2
# The two ends start at different times, most of all when there are more hosts than are asked at
# once.
_PATIENCE = 20


@dataclass(frozen=True)
class Stream(Question[float]):
    """The bytes a second that this end received, in the best of several slices of time."""

    address: str
    port: int
    # So that the listener talks to no one else.
    token: str
    listens: bool

    def time_limit(self) -> float:
        return 3.0 * _PATIENCE

    def answer(self) -> float:
        with contextlib.ExitStack() as stack:
            links = [
                stack.enter_context(link)
                for link in (self._accept() if self.listens else self._connect())
            ]
            # Each way has its own connections, so that a slow link's backlog does not hold up the
            # other way.
            first, second = links[:_STREAMS], links[_STREAMS:]
            if self.listens:
                rate = _receive(first)
                _send(second)
                return rate
            _send(first)
            return _receive(second)

    def _accept(self) -> list[socket.socket]:
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        links: list[socket.socket] = []
        with socket.create_server((self.address, self.port), family=family) as server:
            server.settimeout(_PATIENCE)
            while len(links) < 2 * _STREAMS:
                link = server.accept()[0]
                link.settimeout(_PATIENCE)
                if link.recv(len(self.token)) == self.token.encode():
                    link.sendall(b"!")
                    links.append(link)
        return links

    def _connect(self) -> list[socket.socket]:
        links: list[socket.socket] = []
        deadline = time.monotonic() + _PATIENCE
        while len(links) < 2 * _STREAMS:
            try:
                link = socket.create_connection((self.address, self.port), _PATIENCE)
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
                continue
            link.sendall(self.token.encode())
            link.recv(1)
            links.append(link)
        return links


def _send(links: list[socket.socket]) -> None:
    """Until the receiver closes."""

    def pour(link: socket.socket) -> None:
        block = bytes(_BLOCK)
        with contextlib.suppress(OSError):
            while True:
                link.sendall(block)

    threads = [threading.Thread(target=pour, args=(link,), daemon=True) for link in links]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _receive(links: list[socket.socket]) -> float:
    counts, enough = [0] * len(links), threading.Event()

    def drink(index: int) -> None:
        block = bytearray(_BLOCK)
        with contextlib.suppress(OSError), links[index] as link:
            while not enough.is_set() and (size := link.recv_into(block)):
                counts[index] += size

    for index in range(len(links)):
        threading.Thread(target=drink, args=(index,), daemon=True).start()
    marks = []
    # The first slice is not counted: TCP is starting, and what waited in buffers comes at once.
    for _ in range(_SLICES + 1):
        time.sleep(_SLICE_SECONDS)
        marks.append((time.monotonic(), sum(counts)))
    enough.set()
    for link in links:
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RD)
    return max((b[1] - a[1]) / (b[0] - a[0]) for a, b in zip(marks, marks[1:]))
