"""Carries out a plan, stage by stage. A host that fails holds back only what depends on it."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from hpcdeploy.deploy import runner
from hpcdeploy.deploy.changes import Change, Pending, Plan, Status, once
from hpcdeploy.deploy.failures import Failed, explain
from hpcdeploy.envs import cache
from hpcdeploy.hostlist import fold
from hpcdeploy.images import delivery
from hpcdeploy.problems import Failure, Problem
from hpcdeploy.render.tree import downloads, image_files, tree
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import STAGES, Stage
from hpcdeploy.state.progress import Progress
from hpcdeploy.state.resources import Resource


@dataclass(frozen=True)
class Outcome:
    changes: list[tuple[str, Change]]
    unreachable: list[str]
    problems: list[Problem]
    # What ended the run early. The caller raises it once it has reported what was done.
    cut_short: KeyboardInterrupt | Failure | None


def apply_plan(cluster: Cluster, plan: Plan, progress: Progress) -> Outcome:
    started = time.monotonic()
    if needed := downloads(item.part for item in plan.pending):
        cache.fetch_aloud(needed, progress)
    problems = delivery.prepare(cluster, image_files(item.part for item in plan.pending), progress)

    stopped: dict[Stage, set[str]] = {stage: set(plan.excluded) for stage in STAGES}
    changes: list[tuple[str, Change]] = []
    failures: list[Failed] = []
    cut_short: KeyboardInterrupt | Failure | None = None
    for stage in STAGES:
        pending = [item for item in plan.pending if item.part.stage == stage]
        blocked = stopped["base"] | {item.part.host for item in pending if item.held}
        controller = cluster.controller.name if cluster.controller else ""
        if stage == "nodes" and pending and controller in stopped["controller"]:
            blocked = {item.part.host for item in pending}
            message = f"The scheduler on {fold(blocked)} waits for the controller, {controller}."
            problems.append(Problem("blocked", message, f"Apply again, with {controller} reachable and included."))
        # Hosts that can work come first, so that one of them writes what is shared.
        pending = once(sorted(pending, key=lambda item: item.part.host in blocked))
        run = _StageRun(cluster, stage, progress)
        try:
            run.run([item for item in pending if item.part.host not in blocked and not cut_short])
        except (KeyboardInterrupt, Failure) as error:
            cut_short = error
        stopped[stage] |= blocked | set(run.failures)
        failures += run.failures.values()
        changes += [
            (item.part.host, replace(change, status=run.status(item.part.host, key)))
            for item in pending
            for key, change in item.changes.items()
        ]
    lost = [failed.host for failed in failures if failed.unreachable]
    return Outcome(changes, lost, [*explain(cluster, failures, time.monotonic() - started), *problems], cut_short)


class _StageRun:
    def __init__(self, cluster: Cluster, stage: Stage, progress: Progress) -> None:
        self._cluster, self._stage, self._progress = cluster, stage, progress
        self.failures: dict[str, Failed] = {}
        self._done: set[tuple[str, str]] = set()
        self._visible: set[tuple[str, str]] = set()
        self._task = ""
        self._working: set[str] = set()
        self._items: Counter[str] = Counter()
        self._finished: dict[str, list[str]] = defaultdict(list)

    def status(self, host: str, resource_id: str) -> Status:
        if (host, resource_id) in self._done:
            return "done"
        failed = self.failures.get(host)
        return "failed" if failed and resource_id in (resource.id for resource in failed.resources) else "blocked"

    def run(self, pending: list[Pending]) -> None:
        self._visible = {(item.part.host, key) for item in pending for key in item.changes}
        while pending:
            before = len(self._done), len(self.failures)
            runner.run(tree(self._cluster, [item.part for item in pending]), self._on_event)
            self._flush()
            # Ansible gives up when all hosts of one play fail. The others go again.
            pending = [item for item in pending if item.part.host not in self.failures and self._unfinished(item)]
            if before == (len(self._done), len(self.failures)):
                for item in pending:
                    self._fail(Failed(item.part.host, "Run Ansible", self._unfinished(item)[:1], "It stopped early."))
                return

    def _unfinished(self, item: Pending) -> tuple[Resource, ...]:
        return tuple(r for r in item.part.resources if (item.part.host, r.id) not in self._done)

    def _on_event(self, event: runner.Event) -> None:
        if event.kind == "started":
            self._task = event.task
            self._working.add(event.host)
        elif event.kind == "item":
            self._items[event.host] += 1
        else:
            self._working.discard(event.host)
            del self._items[event.host]
            if event.kind != "ok":
                self._fail(Failed(event.host, event.task, event.step.resources, event.said, event.kind != "failed"))
            elif event.step.completes:
                self._done.update((event.host, resource.id) for resource in event.step.resources)
                if names := [r.id for r in event.step.resources if (event.host, r.id) in self._visible]:
                    self._finished[", ".join(names)].append(event.host)
        if self._working:
            sent = f" ({min(self._items.values())} sent)" if self._items else ""
            self._progress.doing(f"[{self._stage}] {fold(self._working)}: {self._task}{sent}")
        else:
            self._flush()

    def _fail(self, failed: Failed) -> None:
        self.failures[failed.host] = failed
        self._progress.say(f"[{self._stage}] {failed.host}: FAILED {failed.task}")

    def _flush(self) -> None:
        for what, hosts in self._finished.items():
            self._progress.say(f"[{self._stage}] {fold(hosts)}: {what}")
        self._finished.clear()
