"""When the lead looks at its ranks, and what it tells of a hang or a slow rank."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.agent.watch import asking, hangs
from hpcdeploy.agent.watch.diagnosis import Diagnosis, diagnose
from hpcdeploy.agent.watch.output import say
from hpcdeploy.agent.watch.restarting import ThisRun
from hpcdeploy.base.durations import spoken

# A job that prints is looked at for a slow rank after the first, and then at the second interval.
_FIRST_LOOK_SECONDS = 600
_LOOK_SECONDS = 3600
_ASKED_SECONDS = 3


class Lookout:
    def __init__(
        self,
        program: str,
        this: ThisRun,
        stall: int | None,
        quiet_seconds: int,
        suspect: Callable[[str | None], None],
    ) -> None:
        self._program = program
        self._this = this
        self._stall = stall
        self._limit = stall or quiet_seconds
        self._suspect = suspect
        self._looking: threading.Thread | None = None
        self._diagnosis: Diagnosis | None = None
        self._looked = this.run.began + _FIRST_LOOK_SECONDS - _LOOK_SECONDS
        self._listened = 0.0
        self._slow_ranks: set[int | None] = set()
        # The start of the silence that has been told of.
        self._told: float | None = None

    def _silent_since(self) -> float:
        return self._this.run.last_output or self._this.run.began

    def _silent(self) -> float:
        return time.time() - self._silent_since()

    def _look(self) -> None:
        this = self._this
        found = diagnose(self._program, this.job, this.hosts, self._silent, self._stall)
        self._looked = time.time()
        self._diagnosis = found
        if this.log:
            asking.answer(this.log, found.cause)

    def _is_asked(self) -> bool:
        if not self._this.log or time.monotonic() - self._listened < _ASKED_SECONDS:
            return False
        self._listened = time.monotonic()
        return asking.is_asked(self._this.log)

    def _look_if_due(self, silent: float) -> None:
        # The longer a silence has proved harmless, the less often it is looked at.
        pause = min(silent / 4, _LOOK_SECONDS) if silent >= self._limit else _LOOK_SECONDS
        is_due = time.time() - self._looked >= pause or self._is_asked()
        if is_due and not (self._looking and self._looking.is_alive()):
            self._looking = threading.Thread(target=self._look, daemon=True)
            self._looking.start()

    def hang(self) -> Cause | None:
        """One that is to end the run."""
        silent = self._silent()
        found, self._diagnosis = self._diagnosis, None
        if not found:
            self._look_if_due(silent)
            return None
        cause = found.cause
        if cause.cause == "slow-rank" and cause.rank not in self._slow_ranks:
            self._slow_ranks.add(cause.rank)
            say(f"{cause.because}.")
            self._suspect(cause.host)
        if cause.cause != "hang" or silent < self._limit:
            return None
        if self._told != self._silent_since():
            self._told = self._silent_since()
            say(f"the job has hung for {spoken(silent)}: {cause.because}.")
            self._save_stacks(found)
            self._suspect(cause.host)
        if not self._stall:
            return None
        return replace(cause, because=f"because it hung: {cause.because}", remedy="")

    def _save_stacks(self, found: Diagnosis) -> None:
        if self._this.log:
            path = f"{self._this.log.removesuffix('.log')}.stacks"
            with contextlib.suppress(OSError), open(path, "a", errors="replace") as file:
                file.write(f"{time.strftime('%F %T')}\n{hangs.stacks_text(found.ranks)}\n")
                say(f"the stacks of its ranks are in {path}.")
