"""Adds up the hosts' readings, and notices GPUs that stand idle."""

from __future__ import annotations

from hpcdeploy.agent.watch.channel import Message
from hpcdeploy.agent.watch.record import Run

IDLE_SECONDS = 3600


class Totals:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._latest: dict[str, Message] = {}
        self._written_at_start: dict[str, int] = {}
        # By host and place.
        self._idle_since: dict[tuple[str, int], float] = {}
        self._idle_for: dict[tuple[str, int], float] = {}

    def add(self, host: str, reading: Message, now: float) -> None:
        run = self._run
        usage = run.usage
        before = self._latest.get(host, {})
        self._latest[host] = reading
        usage.cpu_seconds += reading["cpu_seconds"] - before.get("cpu_seconds", 0)
        usage.cpu_capacity += max(reading["cpu_capacity"] - before.get("cpu_capacity", 0), 0)
        usage.memory = max(usage.memory, reading["memory"])
        # A program also writes caches as it starts.
        if run.last_output:
            run.wrote |= reading["written"] > self._written_at_start.setdefault(
                host, reading["written"]
            )
        elif now - run.began > 60:
            run.wrote |= reading["written"] > before.get("written", 0)
        for place, (use, memory) in enumerate(reading.get("gpus", ())):
            usage.gpu_use += use
            usage.gpu_readings += 1
            usage.gpu_memory = max(usage.gpu_memory, memory)
            gpu = (host, place)
            if use:
                self._idle_since.pop(gpu, None)
            self._idle_for[gpu] = 0 if use else now - self._idle_since.setdefault(gpu, now)

    def idle_gpus(self, seconds: int) -> list[str]:
        """The host of each GPU that every reading has found unused for that long."""
        return [host for (host, _), idle in self._idle_for.items() if idle >= seconds]
