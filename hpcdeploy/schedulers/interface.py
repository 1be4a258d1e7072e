"""What the rest of hpcdeploy has to know of a scheduler's configuration."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.agent.schedulers.interface import Job
from hpcdeploy.agent.schedulers.slurm_runs import JobRun
from hpcdeploy.agent.schedulers.slurm_usage import Usage
from hpcdeploy.base.problems import Problem
from hpcdeploy.schedulers.releases import Releases
from hpcdeploy.spec.cluster import Cluster, Group, Host

if TYPE_CHECKING:
    from hpcdeploy.components.component import Component
    from hpcdeploy.remote.ask import Answers
    from hpcdeploy.state.parts import Part

# Ends the line of a partition that the cluster file lacks.
KEPT_FOR_JOBS = " # closed, and kept for its jobs"


@dataclass(frozen=True)
class Impact:
    """What a change does to jobs."""

    # The nodes that must be empty first.
    drains: frozenset[str] = frozenset()
    jobs: frozenset[str] = frozenset()
    # Why the change cannot be made safe, and the remedy.
    held: tuple[str, str] | None = None
    # The partitions that would lift the hold if they stayed, closed. Each has its definition.
    closing: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Edit:
    """A file on the controller that is about to change."""

    path: str
    old: str
    new: str


@dataclass(frozen=True)
class Saved:
    """What a backup holds of the scheduler."""

    folder: str
    # Prints its database, if it has one of ours.
    dump: str
    # Stops the daemons that would write there.
    stop: str


class Setup:
    """As it is, it suits a scheduler that keeps its configuration in a database of its own."""

    # The files on the controller that `impact` and `takes_reload` judge.
    files: ClassVar[Collection[str]] = ()
    # The units of the controller's daemon and of a node's, if a change of `files` concerns them.
    server_unit = ""
    node_unit = ""

    def cpus_for_jobs(self, group: Group) -> int | None:
        return group.spec.cpu_count

    def shared_folder(self, cluster: Cluster) -> str | None:
        """Where its controllers keep their state, if that may be on shared storage."""
        return None

    def has_pmix(self, cluster: Cluster) -> bool:
        """Whether it can start the ranks of Open MPI, as far as the file tells."""
        return True

    def unfit(self, cluster: Cluster, host: Host, machine: Machine) -> Problem | None:
        """Why the host cannot run it. The message goes on from the host's name."""
        return None

    def unsupported(self, cluster: Cluster) -> Iterable[Problem]:
        """What makes `apply` refuse a valid file, before it reads any host."""
        return ()

    def questions(self, cluster: Cluster) -> Sequence[Run]:
        """What `refusals` and `has_no_state` need to know of the controller."""
        return ()

    def refusals(self, cluster: Cluster, controller: "Answers | None") -> Iterable[Problem]:
        return ()

    def release_questions(self, cluster: Cluster, host: Host) -> Iterable[Question[Any]]:
        return ()

    def releases(
        self,
        cluster: Cluster,
        parts: "Sequence[Part]",
        answers: "Mapping[str, Answers]",
        selected: Collection[str],
        installing: Mapping[str, Collection[str]],
    ) -> Releases:
        """`installing` has the packages that the same plan gives each host."""
        return Releases()

    def has_no_state(self, cluster: Cluster, controller: "Answers | None") -> bool:
        """Whether it would start with an empty queue."""
        return False

    def impact(self, edit: Edit, jobs: Sequence[Job], nodes: Collection[str]) -> Impact:
        return Impact()

    def takes_reload(self, cluster: Cluster, host: Host, edit: Edit) -> bool:
        """Whether the running daemon can take the edit without a restart."""
        return False

    def usage(self, since: float, by: str, until: float | None) -> Question[list[Usage]] | None:
        return None

    def runs(self, since: float, until: float) -> Question[list[JobRun]] | None:
        return None

    def saved(self, cluster: Cluster) -> Saved | None:
        return None

    def shared_key(self, cluster: Cluster) -> "tuple[Component, Run] | None":
        """If its hosts share a key: what installs it, and what makes a new one."""
        return None
