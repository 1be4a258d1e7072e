"""The host's time."""

import time
from dataclasses import dataclass

from hpcdeploy.agent.probe.question import Question


@dataclass(frozen=True)
class Clock(Question[float]):
    def answer(self) -> float:
        return time.time()
