"""OpenPBS's commands, and the readers of its answers."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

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
)
from hpcdeploy.agent.schedulers.long_values import packed
from hpcdeploy.base.durations import hours

PREFIX = "/opt/pbs"
# A resource of each host that lists its queues. PBS's own `queue` allows a host only one.
QUEUES = "queues"
# Only a login's profile has PBS on the PATH. It goes first, since Grid Engine and Slurm have a
# qstat and a qsub too.
ON_PATH = f"PATH={PREFIX}/bin:$PATH"
_SET_BY_PBS = ("ENVIRONMENT", "KRB5CCNAME", "NCPUS")
_LONGEST_COMMENT = 80
_MIB = {"kb": 2**-10, "mb": 1, "gb": 2**10, "tb": 2**20}


def program(name: str) -> str:
    return shutil.which(name, path=f"{PREFIX}/bin:{os.environ.get('PATH', os.defpath)}") or name


def _listed(output: str, key: str) -> dict[str, dict[str, Any]]:
    try:
        return dict(json.loads(output.strip() or "{}", strict=False).get(key, {}))
    except ValueError as error:
        raise SchedulerError(f"pbsnodes' answer cannot be read: {error}") from None


def _node(entry: dict[str, Any]) -> Node:
    states, has, busy = (
        set(entry["state"].split(",")),
        entry.get("resources_available", {}),
        bool(entry.get("jobs")),
    )
    if states & {"down", "state-unknown", "stale", "unresolvable"}:
        state = "down*"
    elif "offline" in states:
        state = "draining" if busy else "drained"
    else:
        state = "mixed" if busy else "idle" if states == {"free"} else "reserved"
    reason = entry.get("comment") or "taken offline with pbsnodes" if "offline" in states else ""
    memory = re.fullmatch(r"([0-9]+)([kmgt]b)", str(has.get("mem", "")))
    queues = frozenset(filter(None, str(has.get(QUEUES) or entry.get("queue", "")).split(",")))
    mib = int(int(memory[1]) * _MIB[memory[2]]) if memory else 0
    return Node(
        queues,
        state,
        reason,
        mib,
        int(has.get("ncpus", 0)),
        int(has.get("ngpus", 0)),
        "offline" in states,
    )


def _attributes(output: str) -> dict[str, dict[str, str]]:
    """Of each job in `qstat -f -w`. Its JSON is invalid for some values of users' variables."""
    blocks = re.split(r"(?m)^Job Id: (\S+)$", output)
    return {
        job: dict(re.findall(r"(?m)^    (\S+) = (.*)$", text))
        for job, text in zip(blocks[1::2], blocks[2::2])
    }


def _variables_in(directive: str) -> Iterator[tuple[str, str]]:
    """Those that its -v sets, as in `-v A=1,B="x,y",C`."""
    for listed in re.findall(r"""(?:^|\s)-v\s*((?:"[^"]*"|'[^']*'|\S)+)""", directive):
        for pair in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", listed):
            name, has_value, value = pair.partition("=")
            yield name, "".join(shlex.split(value)) if has_value else os.environ.get(name, "")


class Pbs(Scheduler):
    title, server_daemon, node_daemon, job_daemon = "PBS", "pbs_server.bin", "pbs_mom", "pbs_mom"
    server_log, node_log = "/var/spool/pbs/server_logs", "/var/spool/pbs/mom_logs"
    open_by_hand = "qmgr -c 'set queue {} enabled = true, started = true'"
    closed_partitions = Run(
        f'{ON_PATH}; all=$(qstat -Q -f); echo "$all" | awk \'/^Queue:/ {{ name = $2 }}\n'
        '/enabled = False/ { print name, "disabled" } /started = False/ { print name, '
        '"stopped" }\'',
        seconds=30,
    )
    remote_shell = "tm"
    passes_variables = False
    runs_mpiexec = False
    # pbsnodes fails where there is no node yet.
    nodes = Run(f"{ON_PATH}; qstat -B >/dev/null; pbsnodes -a -F json || true", seconds=30)
    jobs = Run(
        f'{ON_PATH}; all=$(qstat -f -w -t); echo "$all" | sed -n \'/^Job Id/p; /^ *queue =/p; '
        "/^ *exec_host =/p; /^ *Job_Owner =/p'"
    )
    submitter, number, task = (
        "qsub",
        "(${PBS_JOBID%%[.[]*} * 31 + PBS_ARRAY_INDEX)",
        "${PBS_ARRAY_INDEX:-1}",
    )

    def read_nodes(self, output: str) -> dict[str, Node]:
        return {name: _node(entry) for name, entry in _listed(output, "nodes").items()}

    def read_jobs(self, output: str) -> list[Job]:
        def hosts(own: dict[str, str]) -> frozenset[str]:
            # As in `node1/0*2+node2/0*2`.
            return frozenset(re.findall(r"(?:^|\+)([^./]+)", own.get("exec_host", "")))

        return [
            Job(
                job, (own.get("queue", ""),), hosts(own), own.get("Job_Owner", "").partition("@")[0]
            )
            for job, own in _attributes(output).items()
        ]

    def drain(self, hosts: Sequence[str], reason: str) -> Iterator[Run]:
        return self._mark(hosts, "-o", reason[:_LONGEST_COMMENT])

    def hold(self, user: str) -> str:
        return f"{ON_PATH}; qselect -u {user} -s QWHB | xargs -rn1 qhold -h o"

    def resume(self, hosts: Sequence[str]) -> Iterator[Run]:
        return self._mark(hosts, "-r", "")

    def test_job(self, partition: str, host: str) -> str:
        return f"qsub -q {partition} -l select=1:vnode={host},walltime=60 -j oe"

    def command(self, script: str) -> str:
        return f"{ON_PATH}; {script}"

    def _mark(self, hosts: Sequence[str], option: str, comment: str) -> Iterator[Run]:
        for start in range(0, len(hosts), 500):
            yield Run(
                f"{ON_PATH}; "
                f"{shlex.join(['pbsnodes', option, '-C', comment, *hosts[start : start + 500]])}",
                60,
            )

    def directives(self, shape: Shape) -> list[str]:
        chunk = f"ncpus={shape.host_cpus}{f':ngpus={shape.gpus}' if shape.gpus else ''}"
        # PBS sets OMP_NUM_THREADS itself, by default to all of the chunk's CPUs.
        own = os.environ.get("OMP_NUM_THREADS", "")
        chunk += f":ompthreads={own if own.isdigit() else shape.cpus or 1}"
        # PBS cannot choose among named hosts.
        named = "+".join(f"1:{chunk}:vnode={host}" for host in shape.hosts[: shape.nodes])
        options = [f"-N {shape.name}", f"-q {shape.partition}"]
        options += [
            f"-l select={named if shape.excluded else f'{shape.nodes}:{chunk}'}",
            "-l place=scatter",
        ]
        options += [f"-l walltime={hours(shape.seconds)}"] if shape.seconds else []
        options += [f"-A {shape.account}"] if shape.account else []
        options += [f"-W depend=afterok:{shape.after}"] if shape.after else []
        if shape.array:
            # An array has two tasks or more.
            options += (
                [f"-J 1-{shape.array.tasks}%{shape.array.at_once}"] if shape.array.tasks > 1 else []
            )
            options += [f"-o {shape.array.folder}/"]
        # `-k oed` writes the log in its place while the job runs.
        return [
            f"#PBS {option}" for option in (*options, "-j oe -k oed -S /bin/bash -V", *shape.extra)
        ]

    def find_hosts(self, shape: Shape) -> list[str]:
        return ['cd "$PBS_O_WORKDIR"', 'hosts=($(uniq "$PBS_NODEFILE"))']

    def submit(self, script: str, shape: Shape, waited_for: bool) -> tuple[str, str]:
        # qsub heeds only one -v, so the user's variables travel with ours.
        given = dict(pair for directive in shape.extra for pair in _variables_in(directive))
        # -V passes nothing in 23.06.06, and -v does not keep the quotes in a value.
        chunks = packed(environment(_SET_BY_PBS) | given)
        variables = environment(shell_functions()) | given | chunks
        names = ",".join([*given, *chunks])
        job = call([program("qsub"), "-v", names, "-"], script, variables).strip()
        return job, f"{shape.name}.o{job.partition('.')[0]}"

    def poll(self, job: str) -> Status:
        try:
            (own,) = _attributes(call([program("qstat"), "-x", "-f", "-w", job])).values()
        except SchedulerError as error:
            if not re.search("Unknown Job Id|illegally formed", str(error)):
                raise
            return Status("unknown")
        if own["job_state"] not in "FX":
            return (
                Status("queued", detail=own.get("comment", ""))
                if own["job_state"] in "QHW"
                else Status("running")
            )
        # Below 0 are PBS's own reasons, and above 256 is a signal. A job that never ran has none.
        code = int(own.get("Exit_status", -1))
        if 0 <= code < 256:
            return Status("ended", code)
        return Status("ended", code - 128 if code > 256 else 1, own.get("comment", ""))

    def cancel(self, job: str) -> None:
        call([program("qdel"), job])
