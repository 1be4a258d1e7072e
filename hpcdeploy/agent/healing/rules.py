"""What the cluster file allows healing to do, and where the controller keeps its state."""

from __future__ import annotations

from dataclasses import dataclass

RECORDS = "nodes.json"
PATH = "/etc/slurm/healing.json"
BMCS = "/etc/slurm/bmcs.json"
HEALTH_CHECK = "/etc/slurm/health-check"


@dataclass(frozen=True)
class Rules:
    """The controller has them as a file. As they are, healing is off. Sets of hosts are folded."""

    # The nodes that check themselves, and how often.
    nodes: str = ""
    interval: int = 0
    max_out: int = 0
    reboot: bool = False
    # Nodes that others depend on, as a controller or a file server.
    never_rebooted: str = ""
    # The nodes that get load tests, and how often.
    load_tested: str = ""
    load_interval: int = 0
    # The nodes that may get a power cycle, and after how long a silence.
    power_cycled: str = ""
    frozen_after: int = 0


@dataclass(frozen=True)
class Place:
    scheduler: str
    # hpcdeploy's own. Without it the reasons in the scheduler are all that is kept.
    folder: str | None
    # The lock of `apply`.
    run_lock: str

    @property
    def records(self) -> str:
        return f"{self.folder}/{RECORDS}"

    @property
    def own_lock(self) -> str:
        """Beside the other, which is in memory where root keeps it: the disk may be full."""
        return f"{self.run_lock}.nodes"

    @property
    def pulse(self) -> str:
        return f"{self.run_lock}.healer"
