"""All that healing touches on a host. The simulation puts its own in this one's place."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import syslog
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpcdeploy.agent.health import events
from hpcdeploy.agent.power import identity
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import SchedulerError


class ThisHost:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def run(self, command: Run) -> str:
        """Raises SchedulerError unless it succeeds."""
        try:
            output = command.answer()
        except TimeoutError as error:
            raise SchedulerError(str(error)) from None
        if output.code:
            raise SchedulerError(output.gist())
        return output.out

    def read(self, path: str) -> str | None:
        try:
            return Path(path).read_text("utf-8")
        except FileNotFoundError:
            return None

    def write(self, path: str, text: str, durable: bool = True) -> None:
        """All of it or nothing. Only the owner can read it."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        partial = Path(f"{path}.{os.getpid()}")
        try:
            with open(partial, "w", encoding="utf-8", opener=events.private) as file:
                file.write(text)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def publish(self, path: str, text: str) -> None:
        """For all to read."""
        self.write(f"{path}.new", text, durable=False)
        os.chmod(f"{path}.new", 0o644)
        os.replace(f"{path}.new", path)

    def job_request(self) -> bytes:
        """The one byte that a job sends. Empty if it does not at once."""
        return os.read(0, 1) if select.select([0], [], [], 1)[0] else b""

    @contextlib.contextmanager
    def locked(self, path: str) -> Iterator[None]:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", opener=events.private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def is_locked(self, path: str) -> bool:
        try:
            with open(path) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def read_events(self, folder: str) -> list[events.Event]:
        return events.read(folder)

    def append_events(self, folder: str, new: Sequence[events.Event]) -> None:
        events.append(folder, new)

    def boot(self) -> str:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]

    def identity(self) -> identity.Identity:
        return identity.own()

    def uptime(self) -> float:
        """By the start of process 1, which also holds in a container."""
        ticks = int(Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")

    def is_active(self, unit: str) -> bool:
        return not Run(f"systemctl is-active --quiet {unit}").answer().code

    def log(self, text: str) -> None:
        """Slurm drops what its hooks print."""
        syslog.openlog("hpcdeploy")
        for line in text.splitlines():
            syslog.syslog(syslog.LOG_ERR, line)
