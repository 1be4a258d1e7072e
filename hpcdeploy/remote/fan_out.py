"""Talks to many processes at once, in one thread."""

import contextlib
import os
import selectors
import subprocess
import time
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, NamedTuple

from hpcdeploy.base.problems import BadInput, Problem

VARIABLE = "HPCDEPLOY_FAN_OUT"
_DEFAULT = 64
_MOST = 10_000


def width() -> int:
    """How many hosts are asked at once."""
    text = os.environ.get(VARIABLE, str(_DEFAULT))
    if not text.isdecimal() or not 1 <= int(text) <= _MOST:
        message = f"{text!r} is no number of hosts from 1 to {_MOST:,}."
        raise BadInput(Problem("usage", message, "Correct it, or unset it.", path=VARIABLE))
    return int(text)


@dataclass(frozen=True)
class Exchange:
    """A command that gets `first`, and gets `then` once it has printed `cue`."""

    command: list[str]
    first: bytes
    cue: bytes
    then: bytes
    seconds_to_cue: float
    seconds: float
    # Whether what it leaves running is out of the reach of a later Ctrl-C.
    in_own_session: bool = False


class Ended(NamedTuple):
    # None if it ran out of time.
    code: int | None
    out: bytes
    err: bytes
    # Whether `then` was sent.
    was_cued: bool


# It yields each exchange that it wants, and is sent how that ended.
Talk = Generator[Exchange, Ended, None]


class _Running:
    def __init__(self, talk: Talk, exchange: Exchange, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.talk = talk
        self.process = process
        self.stdin = process.stdin
        self.printed = {process.stdout: bytearray(), process.stderr: bytearray()}
        self.unsent = memoryview(exchange.first)
        self.was_cued = False
        self._exchange = exchange
        self._started = time.monotonic()

    @property
    def deadline(self) -> float:
        exchange = self._exchange
        return self._started + (exchange.seconds if self.was_cued else exchange.seconds_to_cue)

    def takes_cue(self) -> bool:
        """Whether there is more to send now."""
        out, _ = self.printed.values()
        if self.was_cued or self._exchange.cue not in out:
            return False
        self.was_cued = True
        self.unsent = memoryview(bytes(self.unsent) + self._exchange.then)
        return True


class _Loop:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._selector = selectors.DefaultSelector()
        self.running: set[_Running] = set()

    def go_on(self, talk: Talk, ended: Ended | None = None) -> None:
        with contextlib.suppress(StopIteration):
            self._start(talk, talk.send(ended) if ended else next(talk))

    def _start(self, talk: Talk, exchange: Exchange) -> None:
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                exchange.command,
                0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=self._environment,
                start_new_session=exchange.in_own_session,
            )
        except FileNotFoundError as error:
            said = f"this machine has no {error.filename}"
            return self.go_on(talk, Ended(127, b"", said.encode(), was_cued=False))
        one = _Running(talk, exchange, process)
        self.running.add(one)
        os.set_blocking(one.stdin.fileno(), False)
        self._selector.register(one.stdin, selectors.EVENT_WRITE, (one, one.stdin))
        for stream in one.printed:
            self._selector.register(stream, selectors.EVENT_READ, (one, stream))

    def turn(self) -> None:
        soonest = min(one.deadline for one in self.running)
        events = self._selector.select(max(soonest - time.monotonic(), 0))
        for key, _ in events:
            one, stream = key.data
            if stream is one.stdin:
                self._write(one)
            else:
                self._read(one, stream)
        now = time.monotonic()
        for one in list(self.running):
            if all(stream.closed for stream in one.printed):
                self._finish(one, one.process.wait())
            elif now >= one.deadline:
                self._finish(one, None)

    def _write(self, one: _Running) -> None:
        try:
            one.unsent = one.unsent[os.write(one.stdin.fileno(), one.unsent) :]
        except BrokenPipeError:
            one.unsent = memoryview(b"")
        if not one.unsent:
            self._forget(one.stdin, close=one.was_cued)

    def _read(self, one: _Running, stream: IO[bytes]) -> None:
        if not (data := os.read(stream.fileno(), 2**16)):
            return self._forget(stream, close=True)
        one.printed[stream] += data
        was_writing = bool(one.unsent)
        if one.takes_cue() and not was_writing:
            self._selector.register(one.stdin, selectors.EVENT_WRITE, (one, one.stdin))

    def _forget(self, stream: IO[bytes], close: bool) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(stream)
        if close:
            stream.close()

    def _stop(self, one: _Running) -> None:
        self.running.remove(one)
        one.process.kill()
        one.process.wait()
        for stream in (one.stdin, *one.printed):
            self._forget(stream, close=True)

    def _finish(self, one: _Running, code: int | None) -> None:
        self._stop(one)
        out, err = map(bytes, one.printed.values())
        self.go_on(one.talk, Ended(code, out, err, one.was_cued))

    def close(self) -> None:
        for one in list(self.running):
            self._stop(one)
        self._selector.close()


def run(talks: Iterable[Talk], at_once: int, environment: Mapping[str, str]) -> None:
    """They start in the order given."""
    with contextlib.closing(_Loop(environment)) as loop:
        for talk in talks:
            while len(loop.running) >= at_once:
                loop.turn()
            loop.go_on(talk)
        while loop.running:
            loop.turn()
