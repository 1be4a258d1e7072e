"""What `restore` has to know of a scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hpcdeploy.base.problems import Problem


@dataclass(frozen=True)
class Recovery:
    """What to take of the scheduler from a backup, given what the hosts are doing now."""

    # What the admin has to agree to. Each goes on from "The plan".
    costs: list[str] = field(default_factory=list)
    refusals: list[Problem] = field(default_factory=list)
    # The jobs that run and that the backup does not know, as "job 7 on node1".
    newer_jobs: str = ""
    replaces_state: bool = False
    replaces_database: bool = False
    # The files of its state that stay where the controller has them.
    staying: tuple[str, ...] = ()
    # The name of an empty file to add to its state, and further files by their paths.
    marker: str = ""
    written: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # The scripts to run before its state or database is replaced, and once it runs again.
    stop: str = ""
    tidy: str = ""
    # The partitions that the file lacks and that have jobs in the backup, each with its definition.
    closing: Mapping[str, str] = field(default_factory=dict)
