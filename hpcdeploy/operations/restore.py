"""restore: says what a backup would cost, puts it on the controller, and applies the file."""

import base64
import contextlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.agent import archive
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.system import ReadFile, ReadFiles
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.base.wrapping import bulleted
from hpcdeploy.deploy import history, identity, witnesses
from hpcdeploy.deploy.changes import to_confirm
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.deploy.summary import differences
from hpcdeploy.maintenance.waiting import wait_for
from hpcdeploy.operations.audit import Audit
from hpcdeploy.operations.backup import keeper
from hpcdeploy.operations.changing import ApplyResult, ChangeOptions, ChangeRun
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.plan import PlanResult, look, wanted
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.remote import transport
from hpcdeploy.remote.ask import Unknown, ask, run_on_each
from hpcdeploy.schedulers.recovery import Recovery
from hpcdeploy.spec import secrets
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import Document
from hpcdeploy.spec.scheduler_folders import scheduler_module
from hpcdeploy.state import backup_file
from hpcdeploy.state.parts import state_folder

# A reinstalled controller has a key and files of its packages' making.
_ADOPT = ["scheduler"]


@dataclass(frozen=True)
class RestoreRequest:
    source: Source
    archive: Path
    options: ChangeOptions = field(default_factory=ChangeOptions)
    end_jobs: bool = False


@dataclass
class RestoreResult(ApplyResult):
    # When the backup was made.
    restored: str | None = None


def restore(request: RestoreRequest, listener: Listener) -> RestoreResult:
    result = RestoreResult()
    with result.catching(), Audit(result) as audit:
        cluster = request.source.load(result, listener)
        hosts = selected_hosts(cluster, None)
        restoring = _Restoring(request, cluster, listener)
        state = wanted(cluster, listener, write_locks=True)
        with ChangeRun(result, listener, cluster, "restore", request.options) as run:
            if not run.lock:
                return result
            recovery = restoring.compare()
            costs = result.consequences = restoring.costs(recovery, state)
            if costs and not request.options.yes:
                listener.confirm(bulleted("This plan", costs))
            if recovery.newer_jobs and not request.end_jobs:
                restoring.await_newer_jobs(run)
            # Time has passed since the question.
            recovery = restoring.compare()
            run.lock.require()
            detail = f"the backup of {restoring.backup.time}"
            audit.begin(cluster, "restore", [run.lock.host], detail)
            restoring.put_back(recovery)
            result.restored = restoring.backup.time
        parts = state.keeping(recovery.closing) if state.keeping else state.parts
        # The lock is taken anew, so that the entry follows those that have just come back.
        with ChangeRun(result, listener, cluster, "restore", request.options) as run:
            run.agreed = costs
            run.make(cluster, parts, hosts, state, _ADOPT)
        result.consequences = list(dict.fromkeys([*costs, *result.consequences]))
        restoring.tidy(recovery, result)
        run.validate(cluster, hosts)
    return result


class _Restoring:
    def __init__(self, request: RestoreRequest, cluster: Cluster, listener: Listener) -> None:
        self._request = request
        self._cluster = cluster
        self._listener = listener
        self._host, self._saved = keeper(cluster)
        self.backup = backup_file.read(request.archive, cluster)

    def compare(self) -> Recovery:
        if not self._saved:
            return Recovery()
        restoring = scheduler_module(self._cluster.scheduler, "restoring")
        made: Recovery = restoring.Comparison(self._cluster, self.backup).recovery()
        return made

    def costs(self, recovery: Recovery, state: Snapshot) -> list[str]:
        """All that the admin has to agree to. Raises BadInput for all that would be refused."""
        cluster = self._cluster
        if refusals := [*recovery.refusals, *self._strangers(), *self._lost_secrets()]:
            raise BadInput(*refusals)
        parts = state.keeping(recovery.closing) if state.keeping else state.parts
        hosts = selected_hosts(cluster, None)
        plan = look(PlanResult(), self._listener, cluster, parts, hosts, _ADOPT, state)
        if plan.refusals:
            raise BadInput(*plan.refusals)
        deeds = to_confirm(plan)
        if plan.new_cluster_id or plan.scheduler_state_is_missing:
            # They speak of starting afresh, which the backup prevents.
            deeds = [deed for deed in deeds if deed not in plan.consequences]
        if recovery.costs and plan.new_cluster_id:
            deeds.insert(0, "loses the drains that were made since the backup")
        if recovery.newer_jobs:
            verb = "ends" if self._request.end_jobs else "first waits for"
            deeds.insert(0, f"{verb} {recovery.newer_jobs}, which the backup does not know")
        return [*recovery.costs, *deeds, *self._edits()]

    def _strangers(self) -> list[Problem]:
        cluster, own = self._cluster, self.backup.cluster_id
        question = ReadFiles(identity.id_file(cluster))
        managed = [name for name, host in cluster.hosts.items() if host.group.manage]
        strangers = []
        for host, answers in ask(cluster, {host: [question] for host in managed}).answers.items():
            with contextlib.suppress(Unknown):
                if own and "".join(answers[question].values()).strip() not in ("", own):
                    strangers.append(host)
        message = f"{fold(strangers)}: these belong to another cluster named {cluster.name}."
        problem = Problem("other-cluster", message, "Give that cluster's backup.")
        return [problem] if strangers else []

    def _lost_secrets(self) -> list[Problem]:
        named = secrets.files(self._cluster)
        asked = ask(self._cluster, {self._host: map(ReadFile, named.values())})
        try:
            answers = asked.of(self._host)
            there = {path for path in named.values() if answers[ReadFile(path)].exists}
        except Unknown as error:
            message = f"Cannot read {self._host}: {error}."
            raise Failure(Problem("restore", message, "Mend that, and try again.")) from None
        return [
            self._cluster.document.problem(
                key,
                "no-secret",
                f"Neither the backup nor {self._host} has {path}.",
                f"Put it on {self._host} first.",
            )
            for key, path in named.items()
            if path not in there and not self.backup.has_file(path)
        ]

    def _edits(self) -> list[str]:
        """The file may be an old copy, and a reinstalled controller has no history to tell."""
        document = self._cluster.document
        then = Document(document.path, self.backup.last_file or document.text)
        if edits := differences(then.data, document.data):
            return [f"applies a file that differs from the backup's ({', '.join(edits)})"]
        return []

    def await_newer_jobs(self, run: ChangeRun) -> None:
        """A scheduler ends each job that it does not know."""
        assert run.lock
        try:
            wait_for(lambda: self.compare().newer_jobs, run.wait, self._listener, run.lock.require)
        except Failure as failure:
            if (problem := failure.problems[0]).code != "jobs-running":
                raise
            remedy = "Nothing was changed. Run it again later, or pass --end-jobs."
            raise Failure(problem._replace(remedy=remedy)) from None

    def put_back(self, recovery: Recovery) -> None:
        cluster, own = self._cluster, state_folder(self._cluster)
        written = {**recovery.written, **self._lost_entries()}
        orders = archive.Orders(
            own=own,
            aside=f"{own}/before-restore-{time.strftime('%FT%H%M%SZ', time.gmtime())}",
            files=list(secrets.files(cluster).values()),
            written={path: base64.b64encode(text).decode() for path, text in written.items()},
            scheduler=self._saved.folder if self._saved and recovery.replaces_state else "",
            staying=list(recovery.staying),
            database=recovery.replaces_database,
            stop=recovery.stop,
            marker=recovery.marker,
        )
        effects.changing()
        others = [host.name for host in cluster.with_role("controller")[1:] if orders.scheduler]
        if failed := run_on_each(cluster, others, Run(recovery.stop, 120))[1]:
            message = f"The scheduler cannot be stopped on {fold(failed)}."
            raise Failure(Problem("restore", message, "Stop it there, and try again."))
        self._listener.say(f"Restoring {self._host} from the backup of {self.backup.time}")
        try:
            with self._request.archive.open("rb") as file:
                given = json.dumps(orders._asdict())
                transport.current.stream(cluster, self._host, archive.receive, given, source=file)
        except transport.Unreachable as error:
            message = f"{self._host} was not restored: {str(error).rstrip('.')}."
            raise Failure(Problem("restore", message, "Mend that, and try again.")) from None

    def _lost_entries(self) -> dict[str, bytes]:
        """An entry in the place of the last one that was lost, so that no id is used again."""
        last = witnesses.last_entry(self._cluster)
        path = history.pattern(self._cluster).replace("*", f"{last:06}")
        there = ask(self._cluster, {self._host: [ReadFile(path)]}).answers.get(self._host)
        if last <= self.backup.last_entry or not there or there[ReadFile(path)].exists:
            return {}
        entry = history.Entry(
            format=history.FORMAT,
            id=last,
            time=self.backup.time,
            by="unknown",
            command="unknown",
            status="lost",
            summary=[f"the entries after {self.backup.last_entry} were lost with the controller"],
        )
        return {path: entry.model_dump_json(indent=1).encode()}

    def tidy(self, recovery: Recovery, result: RestoreResult) -> None:
        if recovery.replaces_state:
            run_on_each(self._cluster, [self._host], Run(recovery.tidy, 60))
            message = "The backup's jobs that may have run since are held."
            remedy = "Their owners can use `scontrol release` or `scancel`."
            result.warn([Problem("jobs-held", message, remedy)])
