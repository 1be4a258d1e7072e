"""Slurm's answers to `schedulers.interface`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.agent.schedulers.interface import Job, job_list
from hpcdeploy.agent.schedulers.slurm_runs import ReadRuns
from hpcdeploy.agent.schedulers.slurm_usage import ReadUsage
from hpcdeploy.base.problems import Problem
from hpcdeploy.schedulers.interface import Edit, Impact, Saved, Setup
from hpcdeploy.schedulers.releases import Releases
from hpcdeploy.schedulers.slurm import accounts, changes, conf, confinement, upgrades
from hpcdeploy.spec.cluster import Cluster, Group, Host

if TYPE_CHECKING:
    from hpcdeploy.components.component import Component
    from hpcdeploy.remote.ask import Answers
    from hpcdeploy.state.parts import Part

_CONF = f"{conf.FOLDER}/slurm.conf"
_GRES = f"{conf.FOLDER}/gres.conf"


class SlurmSetup(Setup):
    files = (_CONF, _GRES)
    server_unit = "slurmctld"
    node_unit = "slurmd"

    def cpus_for_jobs(self, group: Group) -> int | None:
        return conf.cpus_for_jobs(group)

    def shared_folder(self, cluster: Cluster) -> str | None:
        return conf.state_folder(cluster)

    def has_pmix(self, cluster: Cluster) -> bool:
        return conf.has_pmix(cluster)

    def unfit(self, cluster: Cluster, host: Host, machine: Machine) -> Problem | None:
        runs_slurmd = host.has("compute") and host.manages("scheduler")
        if runs_slurmd and conf.uses_cgroups(cluster) and not machine.cgroups_writable:
            remedy = "Set `scheduler.cgroups: false`."
            return Problem("no-cgroups", "has no cgroups that Slurm could use", remedy)
        return None

    def unsupported(self, cluster: Cluster) -> Iterable[Problem]:
        return confinement.unsaid_losses(cluster)

    def questions(self, cluster: Cluster) -> Sequence[Run]:
        return upgrades.questions(cluster)

    def refusals(self, cluster: Cluster, controller: "Answers | None") -> Iterable[Problem]:
        return upgrades.refusals(cluster, controller)

    def release_questions(self, cluster: Cluster, host: Host) -> Iterable[Question[Any]]:
        from hpcdeploy.schedulers.slurm import releases

        return releases.questions(cluster, host)

    def releases(
        self,
        cluster: Cluster,
        parts: "Sequence[Part]",
        answers: "Mapping[str, Answers]",
        selected: Collection[str],
        installing: Mapping[str, Collection[str]],
    ) -> Releases:
        from hpcdeploy.schedulers.slurm import releases

        return releases.review(cluster, parts, answers, selected, installing)

    def has_no_state(self, cluster: Cluster, controller: "Answers | None") -> bool:
        return upgrades.saved_name(cluster, controller) == ""

    def impact(self, edit: Edit, jobs: Sequence[Job], nodes: Collection[str]) -> Impact:
        if edit.path == _GRES:
            return Impact(changes.other_devices(edit.old, edit.new, nodes))
        old = changes.read(edit.old)
        new = changes.read(edit.new)
        drains = changes.redefined(old, new, nodes)
        closing = {}
        if keys := changes.changed(old, new, "empty_queue"):
            lost = list(jobs)
            what = f"another {keys[0]} makes Slurm forget"
            remedy = "Let the queue run empty, and apply again."
        else:
            lost = [job for job in jobs if not set(job.partitions) <= new.partitions]
            gone = sorted({name for job in lost for name in job.partitions} - new.partitions)
            what = f"without the partition {', '.join(gone)} Slurm cancels"
            closing = changes.closing_lines(edit.old, gone, new.nodes)
            by_hand = "; ".join(f"scontrol update PartitionName={n} State=DRAIN" for n in gone)
            remedy = f"Close it with `{by_hand}`, wait for them, and apply again."
        ids = [job.id for job in lost]
        held = (f"must wait: {what} {job_list(ids)}", remedy) if lost else None
        return Impact(drains, frozenset(ids), held, closing)

    def takes_reload(self, cluster: Cluster, host: Host, edit: Edit) -> bool:
        return edit.path == _CONF and changes.takes_reconfigure(
            changes.read(edit.old), changes.read(edit.new), conf.version(cluster, host.group)
        )

    def usage(self, since: float, by: str, until: float | None) -> ReadUsage:
        return ReadUsage(since, by, until)

    def runs(self, since: float, until: float) -> ReadRuns:
        return ReadRuns(since, until)

    def saved(self, cluster: Cluster) -> Saved:
        dump = accounts.DUMP if accounts.own_database(cluster) else ""
        stop = "! systemctl is-active -q {0} || systemctl stop {0}\n"
        units = "".join(map(stop.format, ("slurmctld", "slurmdbd")))
        return Saved(conf.state_folder(cluster), dump, units)

    def shared_key(self, cluster: Cluster) -> "tuple[Component, Run] | None":
        from hpcdeploy.schedulers.slurm import munge

        return munge.munge, munge.new_key(cluster)


SETUP = SlurmSetup()
