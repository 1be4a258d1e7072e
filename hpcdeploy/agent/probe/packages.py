"""Which of Debian's packages a host has. dpkg reads its whole database at each call, so it is
called once.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import cache

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question

_LISTING = Run("dpkg-query -Wf '${db:Status-Status} ${Package}\\n'", 60)
_LISTING_TURN = threading.Lock()


@cache
def _installed_packages() -> frozenset[str]:
    listed = _LISTING.answer()
    if listed.code:
        raise OSError(listed.gist())
    return frozenset(
        line.split()[1] for line in listed.out.splitlines() if line.startswith("installed ")
    )


@dataclass(frozen=True)
class HasDeb(Question[bool]):
    name: str
    # A condition that counts as having it.
    unless: str = ""

    def time_limit(self) -> float:
        return _LISTING.time_limit()

    def answer(self) -> bool:
        with _LISTING_TURN:
            installed = self.name in _installed_packages()
        return installed or bool(self.unless and not Run(self.unless).answer().code)
