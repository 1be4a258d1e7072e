"""Carries out a plan around the jobs: first what harms none, then the rest a few hosts at a time."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from hpcdeploy.agent.healing.healer import UNIT
from hpcdeploy.agent.healing.record import Work
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.deploy.changes import RESUME, Pending, Plan, ResourceChange
from hpcdeploy.deploy.lock import ClusterLock
from hpcdeploy.deploy.stages import Stages
from hpcdeploy.maintenance.proof import Check, own_check
from hpcdeploy.maintenance.rolling import Pace, Rolling
from hpcdeploy.remote.ask import run_on_each
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state.parts import NEEDS
from hpcdeploy.state.progress import Progress


@dataclass(frozen=True)
class RolloutResult:
    changes: list[tuple[str, ResourceChange]]
    unreachable: list[str]
    problems: list[Problem]
    # What ended the run early. The caller raises it once it has reported what was done.
    cut_short: KeyboardInterrupt | Failure | None


def roll_out(
    cluster: Cluster,
    plan: Plan,
    lock: ClusterLock,
    pace: Pace,
    check: Check | None,
    progress: Progress,
    fetch: Callable[[], None] | None = None,
) -> RolloutResult:
    """`fetch` gets what the hosts are sent. It runs once access has been taken back."""
    lock.outlasts_reboot = any(
        change.cost == "reboot"
        for item in plan.pending
        if item.part.host == lock.host
        for change in item.changes.values()
    )
    stages = Stages(cluster, plan, progress, lock.require)
    rollout = _Rollout(cluster, plan, stages)
    rolling = Rolling(cluster, rollout, pace, check, progress, lock.require)
    rolling.drained.update(plan.to_resume)
    cut_short = None
    try:
        rollout.take_access_back()
        if fetch:
            fetch()
        rollout.run(rolling)
    except (KeyboardInterrupt, Failure) as error:
        cut_short = error
    resumes = [
        (host, replace(RESUME, status="blocked" if host in rolling.drained else "done"))
        for host in plan.to_resume
    ]
    problems = [*stages.problems(), *rolling.warnings()]
    return RolloutResult([*stages.changes(), *resumes], stages.lost(), problems, cut_short)


class _Rollout:
    """The order of a plan's parts, and its action in the rolling loop."""

    work: Work = "apply"
    remedy = "Mend the cause and apply again, or run `hpcdeploy rollback`."

    def __init__(self, cluster: Cluster, plan: Plan, stages: Stages) -> None:
        self._cluster = cluster
        self._plan = plan
        self._stages = stages
        self._rolled_stages = {(i.part.host, i.part.stage) for i in plan.pending if i.rolls}
        # Nodes that lose their daemons. Their jobs still need all that they have.
        self._retired = {
            item.part.host
            for item in plan.pending
            if not cluster.hosts[item.part.host].has("compute")
            and any(item.part.host in change.drains for change in item.changes.values())
            and any(change.action == "remove" for change in item.changes.values())
        }
        # The controller defines all nodes in one place, so these are emptied together.
        self._redefined = self._retired.union(*(item.redefines for item in plan.pending))

    def _waits(self, item: Pending) -> bool:
        """Whether it is left until its host is empty."""
        host = item.part.host
        stage = item.part.stage
        # What comes after a mount or a driver cannot go before it. Only the controller serves all
        # nodes, and so goes on.
        earlier = [needed for needed in NEEDS[stage] if needed != "base" and stage != "controller"]
        follows = any((host, needed) in self._rolled_stages for needed in earlier)
        retired = host in self._retired and not self._cluster.hosts[host].has("controller")
        return item.rolls or follows or retired or stage == "cleanup"

    def _follows_redefinition(self, item: Pending) -> bool:
        return bool(self._redefined) and (item.part.stage == "controller" or item.needs_controller)

    def take_access_back(self) -> None:
        self._stages.run(lambda item: item.part.stage == "access" and not self._waits(item))

    def run(self, rolling: Rolling) -> None:
        plan = self._plan
        stages = self._stages
        rolling.await_healing(plan.out_of_service, {item.part.host for item in plan.pending})
        stages.run(lambda item: not self._waits(item) and not self._follows_redefinition(item))
        central = [
            i
            for i in plan.pending
            if i.part.host == self._controller and i.part.stage == "controller"
        ]
        if self._redefined and not any(map(stages.blocks, central)):
            rolling.drained |= self._retired
            rolling.empty(self._redefined)
            self._redefine()
            # Those that were deleted from the file have left the scheduler.
            rolling.drained &= set(self._cluster.hosts)
        hosts = {item.part.host for item in plan.pending if item.rolls and not stages.holds(item)}
        if rolling.drained or self._may_have_drained(rolling):
            rolling.return_to_service(plan.read - hosts)
        nodes = {host for host in hosts if self._cluster.hosts[host].has("compute")}
        rolling.roll(hosts - nodes)
        rolling.roll(nodes)
        # Not while a change that was held, or a mount that is left, may still need what goes.
        unmounted = all(
            c.status == "done" for _, c in stages.changes(["mounts"]) if c.action == "remove"
        )
        if unmounted and not any(item.held for item in plan.pending):
            stages.run(lambda item: item.part.stage == "cleanup")
        self._heal_now()

    def _heal_now(self) -> None:
        """A new check runs at once, and a node that was mended need not wait for the interval."""
        cluster = self._cluster
        changed = {
            item.part.host
            for item in self._plan.pending
            if item.part.section == "scheduler" or item.part.host in self._plan.out_of_service
        }
        changed -= self._stages.unfinished(changed)
        if changed and self._controller and (healed := cluster.healed_nodes):
            run_on_each(cluster, changed.intersection(healed), own_check("now"))
            run_on_each(cluster, [self._controller], Run(f"systemctl start {UNIT}.service", 60))

    @property
    def _controller(self) -> str | None:
        return self._cluster.controller.name if self._cluster.controller else None

    def _may_have_drained(self, rolling: Rolling) -> bool:
        """Whether a scheduler that was silent for the plan answers now."""
        with contextlib.suppress(Failure):
            return bool(
                self._plan.scheduler_was_silent and rolling.drains and rolling.drains.nodes()
            )
        return False

    def _redefine(self) -> None:
        stages = self._stages
        nodes = self._redefined
        # An old slurmd would report its old hardware to the new controller, which then marks the
        # node invalid.
        unit = setup_of(self._cluster).node_unit
        restarting = {item.part.host for item in self._plan.pending if item.starts(unit)}
        self._stop(unit, (nodes & restarting) - stages.failed(nodes))
        # A node's MIG instances change with its definition.
        stages.run(lambda item: item.part.host in nodes and item.part.stage == "drivers")
        stages.run(lambda item: not item.rolls and item.part.stage in ("controller", "nodes"))
        stages.run(lambda item: item.follows_scheduler and not self._waits(item))

    def _stop(self, unit: str, hosts: Collection[str]) -> None:
        _, failed = run_on_each(self._cluster, hosts, Run(f"systemctl stop {unit}", 60))
        if failed:
            message = f"{unit} cannot be stopped on {fold(failed)}: {failed[min(failed)]}."
            raise Failure(Problem("rollout", message, self.remedy))

    def act(self, hosts: frozenset[str]) -> None:
        # What failed there may have lacked the change that comes now.
        self._stages.forgive(hosts)
        self._stages.run(lambda item: item.part.host in hosts and item.part.stage != "cleanup")

    def failed(self, hosts: Collection[str]) -> set[str]:
        return self._stages.failed(hosts)

    def unfinished(self, hosts: Collection[str]) -> set[str]:
        unread = set(hosts) - self._plan.read
        return self._stages.unfinished(hosts) | unread | self._retired.intersection(hosts)
