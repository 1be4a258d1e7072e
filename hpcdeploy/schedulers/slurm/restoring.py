"""Compares the queue in a backup with what the nodes are running.

A daemon that still runs has newer data than any backup, and keeps it.
"""

import base64
import contextlib
import hashlib
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hpcdeploy.agent import archive
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.slurm_steps import ReadSteps
from hpcdeploy.agent.probe.system import ReadBytes, ReadFile, ReadFiles, Running
from hpcdeploy.agent.schedulers import slurm_settling
from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.catalog import slurm as facts
from hpcdeploy.remote.ask import Round, Unknown, ask
from hpcdeploy.remote.packer import pack
from hpcdeploy.schedulers.recovery import Recovery
from hpcdeploy.schedulers.slurm import accounts, changes, conf
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.backup_file import Backup
from hpcdeploy.state.parts import state_folder

_DAEMONS = Running(("slurmctld", "slurmdbd"))
_KEY = "/etc/munge/munge.key"
_DROP_IN = "/etc/systemd/system/slurmctld.service.d/hpcdeploy-restore.conf"
_STOP = "! systemctl cat {0} >/dev/null 2>&1 || systemctl stop {0}\n"
# Slurm's defaults for MaxJobCount and MaxJobId.
_MOST_JOBS = 10_000
_HIGHEST_ID = 67_043_328


@dataclass
class JobOnNodes:
    # By this machine's clock.
    began: float
    # Where it still has tasks.
    busy: set[str] = field(default_factory=set)


def next_id(saved: int, seen: int, seconds_since: float, settings: Mapping[str, str]) -> int:
    """An id beyond any that the lost controller can have given out.

    No node knows the ids of jobs that were waiting, or that have ended. So it leaves room for one
    job a second since the backup, and for a full queue.
    """

    def number(key: str, default: int) -> int:
        return int(settings[key]) if settings.get(key, "").isdecimal() else default

    beyond = max(saved + max(int(seconds_since), 0), seen + 1) + number("maxjobcount", _MOST_JOBS)
    return beyond % number("maxjobid", _HIGHEST_ID)


def jobs_on_nodes(asked: Round, nodes: Sequence[str]) -> tuple[dict[int, JobOnNodes], list[str]]:
    """By their ids, and the nodes that cannot be looked at."""
    jobs: dict[int, JobOnNodes] = {}
    unseen = []
    for node in nodes:
        try:
            steps = asked.of(node)[ReadSteps()]
        except Unknown:
            unseen.append(node)
            continue
        for step in steps:
            # A late answer makes a job seem younger, so that it is waited for.
            began = asked.of(node).received - step.age_seconds
            job = jobs.setdefault(step.job, JobOnNodes(began))
            job.began = min(job.began, began)
            if step.has_tasks:
                job.busy.add(node)
    return jobs, unseen


class Comparison:
    def __init__(self, cluster: Cluster, backup: Backup) -> None:
        assert cluster.controller
        self._cluster = cluster
        self._backup = backup
        self._controller = cluster.controller
        self._nodes = [host.name for host in cluster.with_role("compute")]
        self._own = state_folder(cluster)
        self._queue = backup.members.get("scheduler/job_state") or b""
        self._kept_key = ReadFile(f"{self._own}/secrets/munge.key")
        # A node that hpcdeploy has not reached yet has the key that its package made up.
        self._has_our_key = ReadFiles(f"{self._own}/owned/munge-*")
        state = f"{conf.state_folder(cluster)}/job_state"
        offset = slurm_settling.HEADER.size - 4
        self._live_id = Run(
            shlex.join(["od", "-An", "-tu4", "--endian=big", f"-j{offset}", "-N4", state])
        )
        questions: dict[str, list[Question[Any]]] = {
            node: [ReadSteps(), ReadFile(_KEY), self._has_our_key] for node in self._nodes
        }
        for host in cluster.with_role("controller"):
            questions.setdefault(host.name, []).extend([_DAEMONS, self._kept_key, self._live_id])
        self._asked = ask(cluster, questions)

    def recovery(self) -> Recovery:
        try:
            running = {
                daemon
                for host in self._cluster.with_role("controller")
                if host is self._controller or host.name in self._asked.answers
                for daemon in self._asked.of(host.name)[_DAEMONS]
            }
            key = self._newer_key()
        except Unknown as error:
            message = f"Cannot tell what Slurm has now: {error}."
            raise Failure(Problem("restore", message, "Mend that, and try again.")) from None
        made = Recovery()
        if "slurmctld" in running:
            made.costs.append("keeps the queue of the running slurmctld, which is the newer")
        elif self._queue:
            made = self._of_queue()
        if archive.DUMP in self._backup.members and accounts.own_database(self._cluster):
            if "slurmdbd" in running:
                made.costs.append("keeps the accounting of the running slurmdbd")
            else:
                made.costs.append(f"loses the accounting since {self._backup.time}")
                stop = made.stop + _STOP.format("slurmdbd")
                made = replace(made, replaces_database=True, stop=stop)
        return replace(made, written={**made.written, **key})

    def _newer_key(self) -> dict[str, bytes]:
        """That of most nodes, if the key was rotated since and the controller has lost it."""
        if self._asked.of(self._controller.name)[self._kept_key].exists:
            return {}
        keys = {}
        for node in self._nodes:
            with contextlib.suppress(Unknown):
                own = self._asked.of(node)
                if own[self._has_our_key] and own[ReadFile(_KEY)].exists:
                    keys[node] = own[ReadFile(_KEY)].sha256
        holders = Counter(keys.values())
        saved = self._backup.members.get("own/secrets/munge.key") or b""
        in_use = max(holders, key=holders.__getitem__, default="")
        if holders[in_use] <= holders[hashlib.sha256(saved).hexdigest()]:
            return {}
        node = next(node for node, digest in keys.items() if digest == in_use)
        content = ask(self._cluster, {node: [ReadBytes(_KEY)]}).of(node)[ReadBytes(_KEY)]
        return {self._kept_key.path: base64.b64decode(content)}

    def _of_queue(self) -> Recovery:
        cluster, backup = self._cluster, self._backup
        if len(self._queue) < slurm_settling.HEADER.size:
            problem = Problem("bad-backup", "Its queue is cut short.", "Give another backup.")
            return Recovery(refusals=[problem])
        _, protocol, _, saved_id = slurm_settling.HEADER.unpack_from(self._queue)
        jobs, unseen = jobs_on_nodes(self._asked, self._nodes)
        known = [number for number, job in jobs.items() if job.began <= backup.covers]
        newer = {
            str(number): job.busy
            for number, job in jobs.items()
            if job.began > backup.covers and job.busy
        }
        live = self._asked.of(self._controller.name)[self._live_id].out.strip()
        seen = max([*jobs, int(live) if live.isdecimal() else 0])
        first = next_id(saved_id, seen, time.time() - backup.covers, conf.site_settings(cluster))
        costs = [
            f"goes back to the queue of {backup.time}, which loses the jobs submitted since",
            "holds that queue's jobs that are not running now, since they may have run",
        ]
        if unseen:
            costs.append(f"may end jobs on {fold(unseen)}, which cannot be looked at")
        program = f"{self._own}/settle-queue"
        arguments = (conf.state_folder(cluster), conf.FOLDER, first, sorted(known), unseen)
        # As a part of the unit, so that not even a reboot starts slurmctld on the queue as it is.
        drop_in = f"[Service]\nExecStartPre=+/usr/bin/python3 -IS {program}\nTimeoutStartSec=1h\n"
        marker = shlex.quote(f"{conf.state_folder(cluster)}/{slurm_settling.UNSETTLED}")
        reload = "systemctl daemon-reload\n"
        return Recovery(
            costs=costs,
            refusals=self._unreadable(protocol),
            newer_jobs=f"{job_list(newer)} on {fold(set().union(*newer.values()))}"
            if newer
            else "",
            replaces_state=True,
            # With the drains and reservations that were made since.
            staying=("node_state", "resv_state"),
            marker=slurm_settling.UNSETTLED,
            written={
                program: f"{pack(slurm_settling.__name__)}sys.exit(main{arguments!a})\n".encode(),
                _DROP_IN: drop_in.encode(),
            },
            stop=reload + _STOP.format("slurmctld"),
            tidy=f"[ ! -e {marker} ] || exit 0\nrm -f {_DROP_IN} {program}\n{reload}",
            closing=self._closing(),
        )

    def _unreadable(self, protocol: int) -> list[Problem]:
        wanted = facts.release(conf.version(self._cluster, self._controller.group))
        saved = next((known for known in facts.releases() if known.protocol == protocol), None)
        if not wanted or not saved or wanted.accepts(saved):
            return []
        message = f"The backup's queue is of Slurm {saved.name}, which {wanted.name} cannot read."
        return [Problem("slurm-upgrade", message, "Restore with that release, then upgrade.")]

    def _closing(self) -> dict[str, str]:
        """Slurm cancels the jobs of a partition that it does not find."""
        old = self._backup.text(f"{archive.FILES}{conf.FOLDER}/slurm.conf") or self._nodes_conf()
        gone = changes.read(old).partitions - self._cluster.partitions.keys()
        # A job's record has its partitions as plain text.
        with_jobs = [name for name in gone if name.encode() in self._queue]
        return changes.closing_lines(old, with_jobs, set(self._nodes))

    def _nodes_conf(self) -> str:
        """For a backup without slurm.conf. Each node has the last one that it was sent."""
        spool = conf.setting(self._cluster, "SlurmdSpoolDir")
        cached = ReadFile(f"{spool}/conf-cache/slurm.conf", with_text=True)
        some = [node for node in self._nodes if node in self._asked.answers][:3]
        for answers in ask(self._cluster, {node: [cached] for node in some}).answers.values():
            with contextlib.suppress(Unknown):
                if text := answers[cached].text:
                    return text
        return ""
