"""Takes nodes out of service and puts them back.

A node's reason in the scheduler says whether that was done here.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from hpcdeploy.agent.hostlist import fold
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.problems import Failure, Problem
from hpcdeploy.agent.schedulers.interface import Node, Refused, Scheduler, job_list
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.remote.ask import Unknown, run_on
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress

T = TypeVar("T")
REASON = "hpcdeploy apply is changing it"
_LONGEST_PAUSE = 30
# How long a controller may be silent while jobs are waited for, and a resumed node before it
# answers.
_SILENCE_SECONDS = 300
_RETURN_SECONDS = 30


def ours(nodes: Mapping[str, Node] | None) -> set[str]:
    return {name for name, node in (nodes or {}).items() if node.reason == REASON}


class Drains:
    def __init__(self, cluster: Cluster, progress: Progress) -> None:
        self._cluster, self._progress = cluster, progress

    @property
    def _scheduler(self) -> Scheduler:
        return SCHEDULERS[self._cluster.scheduler]

    def _run(self, doing: str, commands: Iterable[Run], read: Callable[[str], T]) -> T:
        assert self._cluster.controller
        controller = self._cluster.controller.name
        try:
            return read("".join(run_on(self._cluster, controller, *commands)))
        except (Unknown, Refused) as error:
            message = f"Cannot {doing}: {str(error).rstrip('.')}."
            remedy = f"Mend {self._scheduler.title} on {controller}, and apply again."
            raise Failure(Problem("drain", message, remedy)) from None

    def nodes(self) -> dict[str, Node]:
        scheduler = self._scheduler
        return self._run(f"list {scheduler.title}'s nodes", [scheduler.nodes], scheduler.read_nodes)

    def drain(self, names: Collection[str]) -> set[str]:
        """Gives those that are now drained from here.

        One that is out of service already keeps its reason.
        """
        nodes = {name: node for name, node in self.nodes().items() if name in names}
        if fresh := [name for name, node in nodes.items() if not node.reason]:
            self._progress.say(f"Draining {fold(fresh)}")
            self._run(f"drain {fold(fresh)}", self._scheduler.drain(fresh, REASON), str)
        return {*fresh, *ours(nodes)}

    def wait(self, names: Collection[str], seconds: float, meanwhile: Callable[[], Any]) -> None:
        """Until no job is left on them."""
        started = heard = time.monotonic()
        pause, told, scheduler = 0.5, None, self._scheduler
        while True:
            try:
                found = self._run(
                    f"list {scheduler.title}'s jobs", [scheduler.jobs], scheduler.read_jobs
                )
                jobs, heard = (
                    [job for job in found if not job.nodes.isdisjoint(names)],
                    time.monotonic(),
                )
                if not jobs:
                    return
                busy = fold({name for job in jobs for name in job.nodes if name in names})
                if (waiting := f"{job_list([job.id for job in jobs])} on {busy}") != told:
                    self._progress.say(f"Waiting for {(told := waiting)}")
                self._progress.doing(f"Waiting for {told}")
            except Failure:
                if not told or time.monotonic() - heard > _SILENCE_SECONDS:
                    raise
            if (left := started + seconds - time.monotonic()) <= 0:
                remedy = (
                    "Apply again later, or with a longer --wait. "
                    "The nodes stay drained, so that they run empty."
                )
                raise Failure(Problem("jobs-running", f"The wait for {told} is over.", remedy))
            time.sleep(min(pause, left))
            pause = min(pause * 1.3, _LONGEST_PAUSE)
            meanwhile()

    def resume(self, names: Collection[str]) -> set[str]:
        """Gives those that were resumed.

        An admin may have drained one for a reason of their own meanwhile.
        """
        if not (mine := ours(self.nodes()).intersection(names)):
            return mine
        self._run(f"resume {fold(mine)}", self._scheduler.resume(sorted(mine)), str)
        self._progress.say(f"Resumed {fold(mine)}")
        deadline = time.monotonic() + _RETURN_SECONDS
        while time.monotonic() < deadline and any(
            not n.healthy for name, n in self.nodes().items() if name in mine
        ):
            time.sleep(0.5)
        return mine
