"""Grid Engine's commands, and the readers of its answers.

A job takes one slot on each of its hosts, and its CPUs and GPUs as consumables. One parallel
environment then serves every shape: Grid Engine would need one for each number of slots on a host.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from urllib.parse import quote, unquote
from xml.etree import ElementTree

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import (
    Job,
    Node,
    Scheduler,
    SchedulerError,
    Shape,
    Status,
    call,
    environment,
    shell_functions,
    summary,
)
from hpcdeploy.agent.schedulers.long_values import SAFE_BYTES, packed
from hpcdeploy.base.durations import hours

ENVIRONMENT = "hpcdeploy"
# A string resource of each host. A disabled queue has no reason of its own.
REASON = "drain_reason"
_LISTING = "qstat -f -u '*' -xml"
_BYTES = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# A compute host cannot read the accounting file, unless the site shares it. So each task of a job
# that ends well adds a line with the number of the job's tasks, or `undefined`, to a file.
_ENDED_WELL = "ended=${{XDG_STATE_HOME:-$HOME/.local/state}}/hpcdeploy/{cluster}/ended-well"
_ONLY_AFTER = """\
# Grid Engine releases a job when the one before it has ended, even if that failed.
awk 'END {{exit !(NR && NR >= $1 + 0)}}' "$ended/{job}" 2>/dev/null ||
  qacct -j {job} 2>/dev/null | awk '/^(failed|exit_status) / {{n++; bad += $2}} END {{exit !n || bad}}' || {{
  echo 'hpcdeploy: job {job} is not known to have ended well, so this job does not run.' >&2
  exit 1
}}"""


def _tree(output: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(output.strip() or "<job_info/>")
    except ElementTree.ParseError as error:
        raise SchedulerError(f"qstat's answer cannot be read: {error}") from None


def _short(name: str) -> str:
    return name.partition(".")[0]


def _instances(tree: ElementTree.Element) -> Iterator[tuple[str, str, ElementTree.Element]]:
    """Each queue on each of its hosts."""
    for instance in tree.iter("Queue-List"):
        queue, _, host = instance.findtext("name", "").partition("@")
        yield queue, _short(host), instance


def _node(instances: dict[str, ElementTree.Element]) -> Node:
    marks = [instance.findtext("state", "") for instance in instances.values()]
    busy = any(instance.findtext("slots_used", "0") != "0" for instance in instances.values())
    has = {
        r.get("name"): r.text or ""
        for instance in instances.values()
        for r in instance.iter("resource")
    }
    disabled = all(set(mark) & set("dD") for mark in marks)
    reason = (
        (unquote(has.get(REASON, "")).removeprefix("NONE") or "disabled with qmod")
        if disabled
        else ""
    )
    if any("u" in mark for mark in marks):
        state = "down*"
    elif disabled:
        state = "draining" if busy else "drained"
    elif any(set(mark) & set("Ec") for mark in marks):
        state, reason = "fail", "a queue is in error; `qstat -f -explain E` says why"
    else:
        state = "mixed" if busy else "idle"
    memory = re.fullmatch(r"([0-9.]+)([KMGT])", has.get("mem_total", ""))
    mib = int(float(memory[1]) * _BYTES[memory[2]]) >> 20 if memory else 0
    cpus = max(int(instance.findtext("slots_total", "0")) for instance in instances.values())
    # It lists the GPUs that are free, which are all only on an idle host.
    return Node(
        frozenset(instances), state, reason, mib, cpus, int(float(has.get("gpu", 0))), disabled
    )


def _variables() -> dict[str, str]:
    """Only those that Grid Engine would cut are packed, so that none replaces one that it sets for
    the job.
    """
    own = environment(shell_functions())
    return own | packed(
        {name: value for name, value in own.items() if len(os.fsencode(name + value)) > SAFE_BYTES}
    )


class GridEngine(Scheduler):
    title, server_daemon, node_daemon, job_daemon = (
        "Grid Engine",
        "sge_qmaster",
        "sge_execd",
        "sge_shepherd",
    )
    server_log, node_log = (
        "/var/spool/gridengine/qmaster/messages",
        "/var/spool/gridengine/execd/*/messages",
    )
    open_by_hand = "qmod -e {}"
    # A queue has no state but that of its instances, which the nodes' states show.
    closed_partitions = Run("true")
    remote_shell = "qrsh"
    nodes, jobs = Run(f"{_LISTING} -F", seconds=30), Run(f"{_LISTING} -r", seconds=30)
    # A job that is no array has SGE_TASK_ID=undefined, which counts as 0.
    submitter, number, task = "qsub", "(JOB_ID * 31 + SGE_TASK_ID)", "SGE_TASK_ID"

    def __init__(self) -> None:
        self._waiting: dict[str, subprocess.Popen[bytes]] = {}

    def read_nodes(self, output: str) -> dict[str, Node]:
        hosts: dict[str, dict[str, ElementTree.Element]] = {}
        for queue, host, instance in _instances(_tree(output)):
            hosts.setdefault(host, {})[queue] = instance
        return {host: _node(instances) for host, instances in hosts.items()}

    def read_jobs(self, output: str) -> list[Job]:
        tree = _tree(output)
        queues: dict[str, set[str]] = {}
        hosts: dict[str, set[str]] = {}
        for queue, host, instance in _instances(tree):
            for job in instance.iter("JB_job_number"):
                queues.setdefault(job.text or "", set()).add(queue)
                hosts.setdefault(job.text or "", set()).add(host)
        for job in tree.iterfind("job_info/job_list"):
            asked = ((queue.text or "").partition("@")[0] for queue in job.iter("hard_req_queue"))
            queues.setdefault(job.findtext("JB_job_number", ""), set()).update(asked)
        owners = {
            job.findtext("JB_job_number", ""): job.findtext("JB_owner", "")
            for job in tree.iter("job_list")
        }
        return [
            Job(job, tuple(sorted(names)), frozenset(hosts.get(job, ())), owners[job])
            for job, names in queues.items()
        ]

    def drain(self, hosts: Sequence[str], reason: str) -> Iterator[Run]:
        return self._switch(hosts, "-d", quote(reason, safe=""))

    def hold(self, user: str) -> str:
        return f"qhold -h o -u {user}"

    def resume(self, hosts: Sequence[str]) -> Iterator[Run]:
        return self._switch(hosts, "-e", "NONE")

    def test_job(self, partition: str, host: str) -> str:
        return f"qsub -terse -q {partition}@{host} -l h_rt=60 -wd /tmp -j y"

    def _switch(self, hosts: Sequence[str], option: str, reason: str) -> Iterator[Run]:
        for start in range(0, len(hosts), 500):
            some = hosts[start : start + 500]
            # The reason is there for as long as the host is disabled. A site's own cluster may not
            # have the resource.
            note = shlex.join(
                ["qconf", "-mattr", "exechost", "complex_values", f"{REASON}={reason}", *some]
            )
            steps = [
                f"{note} || true",
                shlex.join(["qmod", option, *(f"*@{host}" for host in some)]),
            ]
            yield Run("\n".join(steps if option == "-d" else steps[::-1]), seconds=60)

    def directives(self, shape: Shape) -> list[str]:
        queues = (
            [f"{shape.partition}@{host}" for host in shape.hosts]
            if shape.excluded
            else [shape.partition]
        )
        resources = [f"ncpus={shape.host_cpus}", *([f"gpu={shape.gpus}"] if shape.gpus else [])]
        resources += [f"h_rt={hours(shape.seconds)}"] if shape.seconds else []
        log = (
            f"{shape.array.folder}/job-$JOB_ID.$TASK_ID.log"
            if shape.array
            else f"{shape.name}-$JOB_ID.log"
        )
        options = [f"-N {shape.name}", f"-q {','.join(queues)}", f"-pe {ENVIRONMENT} {shape.nodes}"]
        options += [
            f"-l {','.join(resources)}",
            *([f"-A {shape.account}"] if shape.account else []),
        ]
        options += [f"-t 1-{shape.array.tasks} -tc {shape.array.at_once}"] if shape.array else []
        options += [f"-hold_jid {shape.after}"] if shape.after else []
        # The reservation keeps small jobs from starving a wide one.
        options += [f"-j y -o {log}", f"-S /bin/bash -cwd -V{' -R y' if shape.nodes > 1 else ''}"]
        return [f"#$ {option}" for option in (*options, *shape.extra)]

    def find_hosts(self, shape: Shape) -> list[str]:
        return ["""hosts=($(cut -d ' ' -f 1 "$PE_HOSTFILE"))"""]

    def before_and_after(self, shape: Shape, cluster: str) -> tuple[list[str], list[str]]:
        before = [_ENDED_WELL.format(cluster=cluster)]
        if not shape.array:
            # Ids start again at a new installation.
            before.append('rm -f "$ended/$JOB_ID" || true')
        if shape.after:
            before += _ONLY_AFTER.format(job=shlex.quote(shape.after)).splitlines()
        after = [
            "# For jobs that start --after this one.",
            'mkdir -p "$ended" && echo "$SGE_TASK_LAST" >> "$ended/$JOB_ID" || true',
            'find "$ended" -type f -mtime +365 -delete || true',
        ]
        return before, after

    def submit(self, script: str, shape: Shape, waited_for: bool) -> tuple[str, str]:
        said = self._sync(script) if waited_for else call(["qsub", "-terse"], script, _variables())
        job = said.strip().partition(".")[0]
        return job, f"{shape.name}-{job}.log"

    def _sync(self, script: str) -> str:
        """Only qsub is told how a job ends: the accounting file is the master's, and is written
        late.
        """
        # It is killed with this process, and is spared Ctrl-C, at which it would delete the job.
        words = ["setpriv", "--pdeathsig=KILL", "qsub", "-terse", "-sync", "y"]
        pipe, variables = subprocess.PIPE, _variables()
        qsub = subprocess.Popen(
            words, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, start_new_session=True
        )
        assert qsub.stdin and qsub.stdout and qsub.stderr
        with qsub.stdin:
            qsub.stdin.write(os.fsencode(script))
        if not (job := qsub.stdout.readline().decode().strip()).isdigit():
            qsub.kill()
            raise SchedulerError(
                " ".join(f"{job} {qsub.stderr.read().decode(errors='replace')}".split()).rstrip(".")
            )
        self._waiting[job] = qsub
        return job

    def poll(self, job: str) -> Status:
        qsub = self._waiting.get(job)
        if qsub and qsub.poll() is not None:
            return _ended(qsub)
        listed = _tree(call(["qstat", "-u", "*", "-xml"])).iter("job_list")
        states = [
            entry.findtext("state", "")
            for entry in listed
            if entry.findtext("JB_job_number") == job
        ]
        if states and all("E" in state for state in states):
            why = re.search(r"(?m)^error reason.*?: +(.*)", call(["qstat", "-j", job]))
            return Status(
                "ended",
                1,
                f"in the error state until `qdel`: {why[1] if why else 'see `qstat -j`'}",
            )
        if states:
            return summary([Status("queued" if "q" in state else "running") for state in states])
        if qsub:
            return _ended(qsub)
        try:
            codes = re.findall(r"(?m)^exit_status +(\d+)", call(["qacct", "-j", job]))
        except SchedulerError:
            codes = []
        return summary([Status("ended", int(code)) for code in codes])

    def cancel(self, job: str) -> None:
        call(["qdel", job])


def _ended(qsub: subprocess.Popen[bytes]) -> Status:
    assert qsub.stdout
    if killed := re.search(r"because of signal (\w+)", qsub.stdout.read().decode(errors="replace")):
        return Status("ended", 137, f"ended by {killed[1]}: deleted, or over its time")
    return Status("ended", qsub.wait())
