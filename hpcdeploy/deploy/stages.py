"""Runs the parts of a plan stage by stage. A host that fails holds back only what depends on it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from hpcdeploy.base.hostlist import brief, fold
from hpcdeploy.base.log import LOG
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy import runner
from hpcdeploy.deploy.changes import Pending, Plan, ResourceChange, Status, once
from hpcdeploy.deploy.failures import Failed, explain
from hpcdeploy.playbooks.tree import tree
from hpcdeploy.remote import sharing
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import words
from hpcdeploy.state.parts import NEEDS, STAGES, Stage
from hpcdeploy.state.progress import Progress
from hpcdeploy.state.resources import Command, Resource


class Stages:
    def __init__(
        self, cluster: Cluster, plan: Plan, progress: Progress, before_each: Callable[[], None]
    ) -> None:
        self._cluster, self._plan, self._before_each, self._started = (
            cluster,
            plan,
            before_each,
            time.monotonic(),
        )
        self._runs = {stage: _StageRun(cluster, stage, progress) for stage in STAGES}
        self._held = {(item.part.stage, item.part.host) for item in plan.pending if item.held}
        self._pending: dict[Stage, list[Pending]] = {}
        self._servers: dict[str, list[str]] = defaultdict(list)
        for part in (item.part for item in plan.pending if item.part.stage == "mounts"):
            stores = (
                cluster.spec.storage.get(r.mounts or "")
                for r in part.resources
                if isinstance(r, Command)
            )
            self._servers[part.host] += [store.server for store in stores if store and store.server]

    def run(self, wanted: Callable[[Pending], bool]) -> None:
        runner.run(self._jobs(wanted))

    def _jobs(self, wanted: Callable[[Pending], bool]) -> Iterator[runner.Job]:
        for stage, run in self._runs.items():
            self._before_each()
            due = [item for item in self._of(stage) if wanted(item) and not self.blocks(item)]
            yield from run.jobs(due)

    def _of(self, stage: Stage) -> list[Pending]:
        if stage not in self._pending:
            own = [item for item in self._plan.pending if item.part.stage == stage]
            # Hosts that can work come first, so that one of them writes what is shared.
            self._pending[stage] = once(sorted(own, key=self.blocks))
        return self._pending[stage]

    def _stopped(self, host: str, stage: Stage, failures: bool = True) -> bool:
        needed = {stage, *NEEDS[stage]}
        failed = failures and any(host in self._runs[name].failures for name in needed)
        return (
            failed
            or (host in self._plan.excluded and stage != "access")
            or any((name, host) in self._held for name in needed)
        )

    def _lacks_controller(self, item: Pending) -> bool:
        controller = self._cluster.controller
        return item.needs_controller and bool(
            controller and self._stopped(controller.name, "controller")
        )

    def _lacking_server(self, item: Pending) -> str | None:
        """The stopped server of a file system that the item's host has yet to mount, and that the
        item needs.
        """
        if "mounts" not in (item.part.stage, *NEEDS[item.part.stage]):
            return None
        return next(
            (
                name
                for name in self._servers.get(item.part.host, ())
                if self._stopped(name, "servers")
            ),
            None,
        )

    def _waits_for_others(self, item: Pending) -> bool:
        return self._lacks_controller(item) or bool(self._lacking_server(item))

    def blocks(self, item: Pending) -> bool:
        return self._stopped(item.part.host, item.part.stage) or self._waits_for_others(item)

    def holds(self, item: Pending) -> bool:
        """Whether it is blocked by something else than a failure on its own host."""
        return self._stopped(
            item.part.host, item.part.stage, failures=False
        ) or self._waits_for_others(item)

    def failed(self, hosts: Collection[str]) -> set[str]:
        return {host for run in self._runs.values() for host in run.failures if host in hosts}

    def forgive(self, hosts: Collection[str]) -> None:
        for run in self._runs.values():
            run.failures = {
                host: failed for host, failed in run.failures.items() if host not in hosts
            }

    def unfinished(self, hosts: Collection[str]) -> set[str]:
        """Those that lack a change. What is left to clean up does not count."""
        changes = self.changes(stage for stage in STAGES if stage != "cleanup")
        aside = {key for run in self._runs.values() for key in run.isolated}
        return {
            host
            for host, change in changes
            if host in hosts and change.status != "done" and (host, change.resource) not in aside
        }

    def changes(self, stages: Iterable[Stage] = STAGES) -> list[tuple[str, ResourceChange]]:
        return [
            (item.part.host, replace(change, status=self._runs[stage].status(item.part.host, key)))
            for stage in stages
            for item in self._of(stage)
            for key, change in item.changes.items()
        ]

    def _failures(self) -> list[Failed]:
        return [
            failed
            for run in self._runs.values()
            for failed in (*run.failures.values(), *run.isolated.values())
        ]

    def lost(self) -> list[str]:
        return [failed.host for failed in self._failures() if failed.unreachable]

    def problems(self) -> list[Problem]:
        problems = explain(self._cluster, self._failures(), time.monotonic() - self._started)
        waiting = [item.part for item in self._plan.pending if self._lacks_controller(item)]
        if waiting and (controller := self._cluster.controller):
            nodes = [part for part in waiting if part.stage == "nodes"]
            what, hosts = (
                "scheduler" if nodes else "site file",
                {part.host for part in nodes or waiting},
            )
            message = f"The {what} on {fold(hosts)} waits for the controller, {controller.name}."
            remedy = (
                f"Apply again, with {controller.name} reachable and included, "
                "once nothing is held there."
            )
            problems.append(Problem("blocked", message, remedy))
        clients: dict[str | None, set[str]] = defaultdict(set)
        for item in self._plan.pending:
            clients[self._lacking_server(item)].add(item.part.host)
        for server in sorted(filter(None, clients)):
            message = f"The mounts on {fold(clients[server])} wait for their server, {server}."
            problems.append(Problem("blocked", message, f"Mend {server}, and apply again."))
        return problems


class _StageRun:
    def __init__(self, cluster: Cluster, stage: Stage, progress: Progress) -> None:
        self._cluster, self._stage, self._progress = cluster, stage, progress
        self.failures: dict[str, Failed] = {}
        # Failures that stop nothing else, by host and resource.
        self.isolated: dict[tuple[str, str], Failed] = {}
        self._done: set[tuple[str, str]] = set()
        # The topic of each change that the plan shows, by host and resource.
        self._visible: dict[tuple[str, str], str] = {}
        self._left: Counter[str] = Counter()
        self._working: dict[str, str] = {}
        self._items: Counter[str] = Counter()
        # By topic: the changes that are done, and of which nobody has been told.
        self._finished: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def status(self, host: str, resource_id: str) -> Status:
        if (host, resource_id) in self.isolated:
            return "failed"
        if (host, resource_id) in self._done:
            return "done"
        failed = self.failures.get(host)
        return (
            "failed"
            if failed and resource_id in [resource.id for resource in failed.resources]
            else "blocked"
        )

    def jobs(self, pending: list[Pending]) -> Iterator[runner.Job]:
        """It goes on once the job that it gave has ended."""
        self._visible = {
            (item.part.host, key): words.topic(item.part.component)
            for item in pending
            for key in item.changes
        }
        self._left = Counter(own for key, own in self._visible.items() if key not in self._done)
        pending = [item for item in pending if self._unfinished(item)]
        while pending:
            before = len(self._done), len(self.failures)
            yield runner.Job(tree(self._cluster, [item.part for item in pending]), self._on_event)
            sharing.forget(self._cluster)
            for topic in list(self._finished):
                self._tell(topic)
            # What an Ansible that died has left goes again.
            pending = [
                item
                for item in pending
                if item.part.host not in self.failures and self._unfinished(item)
            ]
            if before == (len(self._done), len(self.failures)):
                for item in pending:
                    self._fail(
                        Failed(
                            item.part.host,
                            "Run Ansible",
                            self._unfinished(item)[:1],
                            "It stopped early.",
                        )
                    )
                return

    def _unfinished(self, item: Pending) -> tuple[Resource, ...]:
        return tuple(
            resource
            for resource in item.part.resources
            if (key := (item.part.host, resource.id)) not in self._done and key not in self.isolated
        )

    def _on_event(self, event: runner.TaskEvent) -> None:
        if event.kind == "started":
            self._working[event.host] = self._step(event)
        elif event.kind == "item":
            self._items[event.host] += 1
        else:
            self._working.pop(event.host, None)
            del self._items[event.host]
            if event.kind != "ok":
                self._fail(
                    Failed(
                        event.host,
                        event.task,
                        event.step.resources,
                        event.said,
                        event.kind != "failed",
                    )
                )
            elif (
                event.step.completes
                and (event.host, event.step.resources[0].id) not in self.isolated
            ):
                self._finish(event.host, event.step.resources)
        if self._working:
            sent = f" ({min(self._items.values())} sent)" if self._items else ""
            oldest = next(iter(self._working.values()))
            hosts = brief(host for host, step in self._working.items() if step == oldest)
            self._progress.doing(f"{oldest} on {hosts}{sent}")

    def _step(self, event: runner.TaskEvent) -> str:
        resources = event.step.resources
        if shown := [r.id for r in resources if (event.host, r.id) in self._visible]:
            return f"{self._visible[event.host, shown[0]]}: {words.things(shown[:3])}"
        return "Working"

    def _finish(self, host: str, resources: Iterable[Resource]) -> None:
        for key in ((host, resource.id) for resource in resources):
            topic = None if key in self._done else self._visible.get(key)
            self._done.add(key)
            if topic:
                LOG.debug("[%s] %s: %s", self._stage, *key)
                self._finished[topic].append(key)
                self._left[topic] -= 1
                if not self._left[topic]:
                    self._tell(topic)

    def _fail(self, failed: Failed) -> None:
        resource = failed.resources[0]
        if isinstance(resource, Command) and resource.isolated and not failed.unreachable:
            self.isolated[failed.host, resource.id] = failed
        else:
            self.failures[failed.host] = failed
        self._progress.say(f"FAILED on {failed.host}: {words.thing(resource.id)}")

    def _tell(self, topic: str) -> None:
        done = self._finished.pop(topic)
        number = len({resource for _, resource in done})
        made = f"{number} change{'s' if number > 1 else ''}"
        self._progress.say(f"{topic}: made {made} on {fold({host for host, _ in done})}")
