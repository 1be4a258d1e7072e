"""The lead's end of the watchers on the job's hosts."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Sequence

from hpcdeploy.agent.watch import channel, control
from hpcdeploy.agent.watch.channel import Message
from hpcdeploy.agent.watch.node import BEAT_SECONDS, MISSED_SECONDS

_AGAIN_SECONDS = 30
_LAST_SECONDS = 0.5


class Nodes:
    def __init__(self, program: str, job: str, hosts: Sequence[str], beat: Message) -> None:
        self._program = program
        self._job = job
        self._hosts = hosts
        self._starts = 1
        self._beat = {**beat, "do": "beat", "host": channel.this_host()}
        self._begin()

    def _begin(self) -> None:
        self._step = control.step_on_each_host(
            self._job, len(self._hosts), [self._program, "watch-node"]
        )
        assert self._step.stdin and self._step.stdout
        # If srun stops reading, the lead must go on.
        os.set_blocking(self._step.stdin.fileno(), False)
        self._receiver = channel.Receiver(self._step.stdout)
        self._begun = time.monotonic()
        self._beaten = 0.0
        self._heard = dict.fromkeys(self._hosts, self._begun)

    def tell(self, message: Message) -> None:
        assert self._step.stdin
        with contextlib.suppress(OSError):
            os.write(self._step.stdin.fileno(), channel.lines_of("lead", message))

    def receive(self, seconds: float) -> list[tuple[str, Message]]:
        now = time.monotonic()
        # Each start waits longer, since a job may have only so many steps.
        if self._step.poll() is not None and now - self._begun > _AGAIN_SECONDS * self._starts:
            self._starts += 1
            self._begin()
        if now - self._beaten >= BEAT_SECONDS:
            self._beaten = now
            self.tell(self._beat)
        messages = self._receiver.receive(seconds)
        self._heard.update((host, now) for host, _ in messages if host in self._heard)
        return messages

    @property
    def answer(self) -> bool:
        return not self._receiver.closed

    def dead(self) -> list[str]:
        """A host whose watcher is silent may be well, so its slurmd is asked."""
        now = time.monotonic()
        if not (silent := [host for host, at in self._heard.items() if now - at > MISSED_SECONDS]):
            return []
        dead = control.dead_among(silent)
        # Those that answered are left alone for a while.
        self._heard.update(dict.fromkeys(silent, time.monotonic() + MISSED_SECONDS))
        return dead

    def close(self) -> None:
        assert self._step.stdin
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._step.stdin.close()
            self._step.wait(_LAST_SECONDS)
