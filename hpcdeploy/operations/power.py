"""node power: reads and switches hosts through their BMCs."""

import contextlib
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hpcdeploy.agent.healing import reasons
from hpcdeploy.agent.healing.observations import Named, Switched
from hpcdeploy.agent.healing.questions import Oversee
from hpcdeploy.agent.healing.record import Record
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.power.bmc import Action
from hpcdeploy.agent.power.questions import SwitchPower
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import brief, fold, natural
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.suggest import suggest
from hpcdeploy.base.wrapping import bulleted
from hpcdeploy.maintenance import away, bmcs, node_history, proof, reboots
from hpcdeploy.maintenance.drains import Drains, record_keeper, scheduler_host
from hpcdeploy.operations.audit import Audit
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.remote.ask import Unknown, ask, run_on_each
from hpcdeploy.spec.bmcs import bmcs_of
from hpcdeploy.spec.cluster import Cluster

ACTIONS = ("on", "off", "cycle", "status")
Power = Literal["on", "off", "unknown"]
_CHECK_THE_FILE = "Check `bmc` in the cluster file."


@dataclass(frozen=True)
class PowerRequest:
    source: Source
    hosts: str
    action: str
    yes: bool = False
    # Cut the power through a BMC that is not shown to be the host's own.
    force: bool = False


@dataclass
class PowerResult(Outcome):
    # By host, as the command left it.
    power: dict[str, Power] = field(default_factory=dict)
    switched: list[str] = field(default_factory=list)
    # Those that ran on a node whose power was cut.
    jobs: list[str] = field(default_factory=list)
    resumed: list[str] = field(default_factory=list)
    # Nodes that are on and out of service, each with the reason.
    still_out: dict[str, str] = field(default_factory=dict)
    checks: list[Result] = field(default_factory=list)


def power(request: PowerRequest, listener: Listener) -> PowerResult:
    result = PowerResult()
    with result.catching(), Audit(result) as audit:
        cluster = request.source.load(result, listener)
        names = _selected(cluster, request)
        listener.doing(f"Asking the BMC of {brief(names)}")
        found, failures = bmcs.look(cluster, names)
        result.power = dict.fromkeys(names, "unknown")
        result.add(_grouped("bmc", "Cannot ask the BMC of", failures, _CHECK_THE_FILE))
        result.add(_doubts(found, request))
        for name, one in found.items():
            if one.owner in (None, name):
                result.power[name] = "on" if one.is_on else "off"
        switching = _Switching(cluster, result, listener, audit)
        if request.action == "on":
            switching.turn_on([name for name in names if result.power[name] != "unknown"])
        elif request.action != "status" and result.ok:
            switching.cut(names, request)
    return result


def _selected(cluster: Cluster, request: PowerRequest) -> list[str]:
    if request.action not in ACTIONS:
        message = f"{request.action!r} is not one of {', '.join(ACTIONS)}."
        raise BadInput(Problem("usage", message, suggest(request.action, ACTIONS)))
    hosts = selected_hosts(cluster, request.hosts, "SEL")
    if request.action in ("off", "cycle") and cluster.controller in hosts:
        assert cluster.controller
        message = f"{cluster.controller.name} asks the BMCs, so it could not turn itself on again."
        raise BadInput(Problem("usage", message, "Leave it out, or use `node reboot`.", path="SEL"))
    names = [host.name for host in hosts if host.bmc_address]
    lacking = [host.name for host in hosts if not host.bmc_address]
    if lacking and (request.action != "status" or not names):
        message = f"The file gives {fold(lacking)} no `bmc`."
        raise BadInput(Problem("usage", message, "Add that to the node group.", path="SEL"))
    return names


def _grouped(code: str, doing: str, failures: Mapping[str, str], remedy: str) -> Iterator[Problem]:
    alike: dict[str, list[str]] = {}
    for name, why in failures.items():
        alike.setdefault(why, []).append(name)
    for why, names in alike.items():
        yield Problem(code, f"{doing} {fold(names)}: {why}.", remedy)


def _doubts(found: Mapping[str, bmcs.Found], request: PowerRequest) -> Iterator[Problem]:
    """A wrong address would cut another machine."""
    cuts = request.action in ("off", "cycle")
    if wrong := [name for name, one in found.items() if one.owner not in (None, name)]:
        message = f"The BMC address of {wrong[0]} is that of {found[wrong[0]].owner}."
        if wrong[1:]:
            message += f" It is also wrong for {brief(wrong[1:])}."
        yield Problem("wrong-bmc", message, "Correct `bmc.address`.")
    unowned = {name: one for name, one in found.items() if not one.owner}
    differing = [name for name, one in unowned.items() if one.differs]
    unproven = [name for name, one in unowned.items() if not one.differs and one.is_on]
    for names, doubt in (
        (differing, "gives another UUID and serial number than the host"),
        (unproven, "cannot be compared with the host: one of them gives no UUID or serial number"),
    ):
        if names:
            refuses = cuts and not request.force
            remedy = f"Check `bmc.address`.{' If it is right, pass --force.' if refuses else ''}"
            message = f"The BMC of {fold(names)} {doubt}."
            yield Problem("unproven-bmc", message, remedy, "error" if refuses else "warning")


class _Switching:
    def __init__(
        self, cluster: Cluster, result: PowerResult, listener: Listener, audit: Audit
    ) -> None:
        self._cluster = cluster
        self._result = result
        self._listener = listener
        self._audit = audit
        host = scheduler_host(cluster)
        self._drains = Drains(cluster, host) if host else None

    def _nodes(self, names: Collection[str]) -> list[str]:
        """The scheduler is asked only if it may have one of these, since it may be down."""
        computing = [name for name in names if self._cluster.hosts[name].has("compute")]
        known = self._drains.nodes() if self._drains and computing else {}
        return [name for name in computing if name in known]

    def _jobs(self, nodes: set[str]) -> list[str]:
        jobs = self._drains.jobs() if self._drains and nodes else []
        return sorted((job.id for job in jobs if not job.nodes.isdisjoint(nodes)), key=natural)

    def cut(self, names: list[str], request: PowerRequest) -> None:
        result = self._result
        running = [name for name in names if result.power[name] == "on"]
        off = [name for name in names if result.power[name] == "off"]
        nodes = self._nodes(names)
        busy = set(nodes).intersection(running)
        jobs = self._jobs(busy)
        if not request.yes:
            self._ask(running, busy, jobs)
        detail = f"{request.action}, under {job_list(jobs)}" if jobs else request.action
        self._audit.begin(self._cluster, "node power", names, detail)
        if self._drains and nodes:
            self._drains.tell(Switched(name, on=False) for name in nodes)
        boots: dict[str, str] = {}
        if request.action == "cycle":
            boots, _ = run_on_each(self._cluster, busy, reboots.BOOT_ID)
        action: Action = "off" if request.action == "off" else "cycle"
        # As late as can be: a job may have begun since the question, or a second admin may have
        # ended the hold.
        jobs_cut = self._jobs(busy)
        if not request.yes and (new := set(jobs_cut).difference(jobs)):
            message = f"The power stays on for {job_list(new)}, which began just now."
            remedy = f"Run the command again, or bring {fold(nodes)} back with `node resume`."
            raise Failure(Problem("jobs-running", message, remedy))
        cut = self._switch(dict.fromkeys(running, action))
        result.jobs = jobs_cut if cut else []
        if self._drains and jobs_cut:
            self._give_up_jobs(self._drains, busy.intersection(cut))
        if action == "cycle":
            started = self._switch(dict.fromkeys(off, "on"))
            self._bring_back([*cut, *started], boots)

    def _ask(self, running: list[str], nodes: Collection[str], jobs: list[str]) -> None:
        """One idle node, on which nobody works, needs no question."""
        costs = [f"ends {job_list(jobs)}"] if jobs else []
        hosts = self._cluster.hosts
        servers = {store.server for store in self._cluster.spec.storage.values()}
        others = [
            name
            for name in running
            if name not in nodes or name in servers or hosts[name].has("controller", "login")
        ]
        if others:
            costs.append(f"ends whatever runs on {fold(others)} outside a scheduler")
        if claimed := [name for name, own in self._open_records(nodes).items() if own.claim]:
            costs.append(f"interrupts an apply, update or reboot of {fold(claimed)}")
        if costs or len(running) > 1:
            cutting = f"cuts the power of {fold(running)}, with no shutdown"
            self._listener.confirm(bulleted("This", [cutting, *costs]))

    def _open_records(self, nodes: Collection[str]) -> dict[str, Record]:
        if not nodes:
            return {}
        keeper, place = record_keeper(self._cluster)
        try:
            records = ask(self._cluster, {keeper: [Oversee(place)]}).of(keeper)[Oversee(place)]
        except Unknown as error:
            message = f"Cannot read the nodes' records: {str(error).rstrip('.')}."
            raise Failure(Problem("node-record", message, f"Mend that on {keeper}.")) from None
        return {name: own for name, own in records.records.items() if name in nodes}

    def _switch(self, actions: Mapping[str, Action]) -> list[str]:
        """Gives the hosts that it has switched."""
        if not actions:
            return []
        result = self._result
        declared = bmcs_of(self._cluster)
        self._listener.doing(f"Switching {brief(actions)}")
        effects.changing()
        done, failures = bmcs.ask_each(
            self._cluster, {name: SwitchPower(declared[name], actions[name]) for name in actions}
        )
        remedy = "Look at its BMC and its power supply. A node that was drained stays so."
        result.add(_grouped("bmc", "Cannot switch", failures, remedy))
        result.power |= dict.fromkeys(failures, "unknown")
        events = []
        for name in done:
            result.power[name] = "off" if actions[name] == "off" else "on"
            event = "cycled" if actions[name] == "cycle" else "switched"
            events.append(node_history.by_admin(name, event, f"By `node power {actions[name]}`."))
        result.switched += done
        result.add(node_history.record(self._cluster, events))
        return list(done)

    def _give_up_jobs(self, drains: Drains, nodes: Collection[str]) -> None:
        """Slurm would wait SlurmdTimeout before it puts the jobs back in the queue."""
        if self._cluster.scheduler != "slurm":
            return
        with contextlib.suppress(Failure):
            records = drains.tell(map(Named, nodes)).records
            held = {name: own.hold.reason for name, own in records.items() if own.hold}
            downs = (
                ["scontrol", "update", f"NodeName={name}", "State=DOWN", f"Reason={reason}"]
                for name, reason in held.items()
            )
            drains.change("set nodes down", [Run(shlex.join(words)) for words in downs])

    def turn_on(self, names: list[str]) -> None:
        if not names:
            return
        off = [name for name in names if self._result.power[name] == "off"]
        self._audit.begin(self._cluster, "node power", names, "on")
        self._switch(dict.fromkeys(off, "on"))
        self._bring_back([name for name in names if self._result.power[name] == "on"], {})

    def _bring_back(self, names: list[str], boots: Mapping[str, str]) -> None:
        """It waits for the nodes that `node power` took out, and checks them."""
        from hpcdeploy.operations.catching_up import catch_up
        from hpcdeploy.operations.validate import quick_results

        cluster = self._cluster
        result = self._result
        if not self._drains or not (nodes := self._nodes(names)):
            return
        records = self._drains.tell(map(Named, nodes)).records
        ours = [
            name
            for name, own in records.items()
            if own.hold and own.hold.reason == reasons.SWITCHED_OFF
        ]
        # An admin's hold keeps jobs off a node, but no logins.
        awaited = sorted({*ours, *away.keeping_access(records)}, key=natural)
        if awaited:
            self._listener.say(f"Waiting for {fold(awaited)} to boot")
        late = reboots.await_boots(cluster, {n: boots.get(n) for n in awaited}, self._listener)
        remedy = "Look at its console. Once it is up, `node resume` brings it back."
        result.add(_grouped("failed", "Cannot check", late, remedy))
        if missed := [name for name in awaited if name not in late and records[name].behind]:
            catch_up(result, self._listener, cluster, missed)
            records |= self._drains.tell(map(Named, missed)).records
        if back := [name for name in ours if name not in late]:
            self._drains.wait_until(back, lambda node: node.answers)
            settled = self._drains.tell(map(Named, back))
            self._listener.doing(f"Checking {brief(back)}")
            # With the controller, so that a single host has a peer for the checks of the network.
            assert cluster.controller
            hosts = cluster.select([*back, cluster.controller.name])
            had = proof.had_by(settled.records)
            results = proof.of_the_nodes(quick_results(cluster, hosts, self._listener, had=had))
            failures = proof.first_failures(results, back)
            result.checks = list(dict.fromkeys(failures.values()))
            checked = proof.observed(results, back, settled.now)
            # A failure that no record can keep, as one between two hosts, leaves the hold.
            lifted = [
                Switched(one.host, on=True)
                for one in checked
                if one.whole and (one.failed or one.host not in failures)
            ]
            records |= self._drains.tell([*checked, *lifted]).records
            result.resumed = [name for name in back if not records[name].is_out]
            if failures:
                message = f"{fold(failures)} is on, and fails its checks."
                result.add([Problem("not-resumed", message, "Mend that, and run `node resume`.")])
        result.still_out = {
            name: reasons.of(own) or own.window for name, own in records.items() if own.is_out
        }
        if giving := away.keeping_access(records):
            message = f"{fold(giving)} is on, and still has the access that was taken back."
            remedy = "Run `apply` as soon as it is up: logins work there until then."
            result.warn([Problem("access-stays", message, remedy)])
