"""What a part's changes would do to the jobs."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcdeploy.deploy import compare
from hpcdeploy.deploy.changes import Pending, ResourceChange
from hpcdeploy.deploy.compare import Difference
from hpcdeploy.deploy.findings import Findings
from hpcdeploy.deploy.workload import Workload
from hpcdeploy.remote.ask import Answers
from hpcdeploy.schedulers.interface import Edit, Impact
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.scheduler_folders import setup_of
from hpcdeploy.state import words
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import File, Resource, ResourceId, Service


class Due(NamedTuple):
    # What makes the change.
    resource: Resource
    # What is changed. For a removal, that is not the resource.
    subject: ResourceId
    difference: Difference


class Costs:
    def __init__(self, cluster: Cluster, running: Workload, findings: Findings) -> None:
        self._cluster = cluster
        self._running = running
        self._findings = findings
        self._setup = setup_of(cluster)

    def pending(self, part: Part, due: Sequence[Due], answers: Answers) -> Pending:
        """`part` is whole, and so is that of the result."""
        differs_in_files = any(one.resource.name in self._setup.files for one in due)
        changes = {}
        held = False
        rolls = False
        redefines = frozenset[str]()
        closing: dict[str, str] = {}
        for resource, subject, difference in due:
            is_server = isinstance(resource, Service) and resource.name == self._setup.server_unit
            if resource.disturbs_jobs and not difference.harmless:
                impact = self._running.of_stopping([part.host])
                # A host that no scheduler has cannot be drained, but still takes its turn.
                rolls |= bool(impact.drains) or (resource.uses_gpus and not impact.held)
            elif is_server and not differs_in_files:
                # It drops what was made by hand, such as a partition with its jobs.
                impact = self._of_rereading(part)
            else:
                impact = self._of_file(part.host, resource, answers)
                redefines |= impact.drains
            closing |= impact.closing
            if impact.held:
                held = True
                why, remedy = impact.held
                what = f"changing {words.thing(subject)} {why}"
                self._findings.error(part.host, "jobs-running", what, remedy)
            changes[resource.id] = _change(part, Due(resource, subject, difference), impact)
        return Pending(part, changes, held=held, rolls=rolls, redefines=redefines, closing=closing)

    def takes_reload(self, part: Part, inputs: set[str], answers: Answers) -> bool:
        """Whether the scheduler's daemon can take these changed files without a restart."""
        files = [r for r in part.resources if isinstance(r, File) and r.name in inputs]
        host = self._cluster.hosts[part.host]
        return inputs <= set(self._setup.files) and all(
            self._setup.takes_reload(self._cluster, host, _edit(file, answers)) for file in files
        )

    def _of_rereading(self, part: Part) -> Impact:
        main, *_ = (
            r for r in part.resources if isinstance(r, File) and r.name in self._setup.files
        )
        text = (main.content or b"").decode(errors="replace")
        impact = self._running.of_edit(Edit(main.name, text, text))
        if impact.held and impact.jobs:
            return Impact(jobs=impact.jobs, held=impact.held)
        return Impact()

    def _of_file(self, host: str, resource: Resource, answers: Answers) -> Impact:
        is_judged = resource.name in self._setup.files and self._cluster.hosts[host].has(
            "controller"
        )
        if not is_judged or not isinstance(resource, File):
            return Impact()
        edit = _edit(resource, answers)
        if edit.old == edit.new or not answers[compare.question(resource)].exists:
            return Impact()
        return self._running.of_edit(edit)


def _change(part: Part, due: Due, impact: Impact) -> ResourceChange:
    cost = due.resource.cost
    return ResourceChange(
        part.component,
        due.subject,
        due.difference.action,
        "drain" if impact != Impact() and cost != "reboot" else cost,
        due.difference.diff,
        consequence=due.difference.consequence,
        overwrites=due.difference.action == "update"
        and (due.difference.replaces or due.subject.kind == "block"),
        drains=impact.drains,
        jobs=impact.jobs,
    )


def _edit(file: File, answers: Answers) -> Edit:
    found = answers[compare.question(file)]
    new = (file.content or b"").decode(errors="replace")
    return Edit(file.name, new if found.sha256 == file.sha256 else found.text or "", new)
