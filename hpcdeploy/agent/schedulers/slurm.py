"""Slurm's commands, and the readers of its answers."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers import slurm_causes
from hpcdeploy.agent.schedulers.interface import (
    Job,
    JobFacts,
    Listed,
    Node,
    Scheduler,
    SchedulerError,
    Shape,
    Spent,
    Status,
    call,
    environment,
    summary,
)
from hpcdeploy.agent.schedulers.slurm_listing import rows, sacct, short_format, squeue
from hpcdeploy.base.durations import clock
from hpcdeploy.base.hostlist import expand, ranges

# sbatch lets these variables overrule a script.
_OVERRULING = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_GRES": "gres",
    "SBATCH_JOB_NAME": "job-name",
    "SBATCH_OUTPUT": "output",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_TIMELIMIT": "time",
}
_ENDS = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_NODE_FORMAT = short_format("%N", "%R", "%T", "%m", "%c", "%G", "%E")
_JOB_FORMAT = short_format("%i", "%P", "%N", "%u")
# Without accounting, Slurm 23.11 and 24.11 keep the reason of a node that is resumed, and would give
# it for the node's next outage. It cannot be emptied, so this takes its place.
_NO_REASON = "in service"
_STEP = ("--chdir=/tmp", "--kill-on-bad-exit")
_HOSTS_BY_RANK = """\
# Slurm may number the ranks by switch, and not by the hosts' names, so it is asked.
places=$(srun --mpi=none CPUS sh -c 'echo "rank $SLURM_PROCID $SLURMD_NODENAME"')
hosts=($(sort -nk 2 <<< "$places" | awk '$1 == "rank" && !seen[$3]++ {print $3}'))"""


def count_gpus(gres: str) -> int:
    """As in `gpu:a100:4(S:0-1),shard:8`, or `gpu:(null):2(IDX:0,3)`."""
    untyped = gres.replace("(null):", "")
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)(?=[(,]|$)", untyped)))


def _reason(state: str, listed: str) -> str:
    """Where a node has a reason, Slurm adds to it or keeps it, and does not write its own."""
    first, _, added = listed.partition(" : ")
    if first != _NO_REASON:
        return "" if listed == "none" else listed
    if added:
        return added
    if state.startswith("reboot") or state.endswith(("@", "^")):
        return "Reboot ASAP"
    return "Node unexpectedly rebooted" if state.startswith("down") else "Prolog/Epilog failure"


def read_nodes(output: str) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for name, partition, state, mib, cpus, gres, reason in rows(output, 7):
        others = nodes[name].partitions if name in nodes else frozenset()
        is_out = state.startswith(("drain", "down", "fail", "inval", "reboot"))
        nodes[name] = Node(
            others | {partition},
            state,
            _reason(state, reason) if is_out else "",
            int(mib),
            int(cpus),
            count_gpus(gres),
            state.startswith(("drain", "fail", "inval")),
            has_old_reason=not is_out and reason not in ("none", _NO_REASON),
        )
    return nodes


def _update(hosts: Sequence[str], *fields: str) -> Iterator[Run]:
    # In pieces, because the kernel limits the length of an argument.
    for start in range(0, len(hosts), 1000):
        names = ",".join(hosts[start : start + 1000])
        yield Run(shlex.join(["scontrol", "update", f"NodeName={names}", *fields]), seconds=30)


def forget_reasons(hosts: Sequence[str]) -> Iterator[Run]:
    return _update(hosts, f"Reason={_NO_REASON}")


def state_protocol(folder: str) -> Run:
    """Prints the protocol number of the release that saved its state there.

    It follows the text PROTOCOL_VERSION.
    """
    return Run(shlex.join(["od", "-An", "-tu1", "-j21", "-N1", "--", f"{folder}/node_state"]))


def _allocation(partition: str, hosts: Sequence[str], minutes: int) -> list[str]:
    options = [
        "--job-name=hpcdeploy-check",
        f"--partition={partition}",
        f"--nodelist={','.join(hosts)}",
    ]
    return [
        *options,
        f"--nodes={len(hosts)}",
        "--ntasks-per-node=1",
        "--immediate=30",
        f"--time={minutes}",
    ]


def srun(partition: str, hosts: Sequence[str]) -> str:
    """The start of a command that runs one task on each host now, or gives up."""
    return shlex.join(["srun", *_allocation(partition, hosts, 3), *_STEP])


def srun_alone(partition: str, hosts: Sequence[str], minutes: int, gpus: int) -> str:
    """The same with each host to itself.

    `srun --exclusive` alone would leave the task only one of the CPUs.
    """
    whole = ["--exclusive", "--mem=0", *([f"--gres=gpu:{gpus}"] if gpus else [])]
    return shlex.join(
        ["salloc", "--quiet", *_allocation(partition, hosts, minutes), *whole, "srun", *_STEP]
    )


def never_started(error: str) -> bool:
    """Whether srun or salloc said that the job did not get its nodes."""
    return "Unable to allocate resources" in error or "Job submit/allocate failed" in error


def _status(state: str, code: int, signal: int, why: str = "") -> Status:
    if state not in _ENDS.split():
        waits = state in ("PENDING", "REQUEUED", "REQUEUE_HOLD")
        return Status("queued", detail=why.replace("None", "")) if waits else Status("running")
    detail = "" if state in ("COMPLETED", "FAILED") else state.lower().replace("_", " ")
    # A job that was cancelled in the queue has the code 0, and one that ran out of memory the
    # signal 125.
    return Status(
        "ended", 128 + signal if 0 < signal < 65 else code or int(state != "COMPLETED"), detail
    )


def _seconds(elapsed: str) -> int:
    """As in `1:02`, `3:01:02` or `4-03:01:02`."""
    numbers = reversed(re.findall(r"\d+", elapsed))
    return sum(int(number) * unit for number, unit in zip(numbers, (1, 60, 3600, 86400)))


def read_status(state: str, exit_code: str, why: str) -> Status:
    """Older releases of squeue give the code as wait(2) does, newer as CODE:SIGNAL."""
    code, colon, signal = exit_code.partition(":")
    ending = (int(code), int(signal)) if colon else (int(code) >> 8 & 255, int(code) & 127)
    return _status(state, *ending, why)


def _output(shape: Shape) -> str:
    return f"{shape.array.folder}/job-%A.%a.log" if shape.array else f"{shape.name}-%j.log"


def _output_here(shape: Shape) -> list[str]:
    """Slurm fills in patterns such as %j also in the name of the folder where the job starts."""
    here = os.getcwd()
    if "%" not in here or any(re.search(r"(^|\s)(-o|--out)", line) for line in shape.extra):
        return []
    return [f"--output={os.path.join(here.replace('%', '%%'), _output(shape))}"]


class Slurm(Scheduler):
    title, server_daemon, node_daemon, job_daemon = "Slurm", "slurmctld", "slurmd", "slurmstepd"
    server_log, node_log = "`journalctl -u slurmctld -u munge`", "`journalctl -u slurmd -u munge`"
    open_by_hand = "scontrol update PartitionName={} State=UP"
    closed_partitions = Run(
        "all=$(sinfo --all --noheader --format '%R %a'); echo \"$all\" | sed '/ up$/d'", seconds=30
    )
    node_details = Run(
        "TZ=UTC SLURM_TIME_FORMAT=%FT%TZ sinfo --all --noheader --Node "
        "--Format 'NodeList:0|,TimeStamp:0|,GresUsed:0'",
        seconds=30,
    )
    starts_ranks = True
    has_qos = True
    requeues = True
    idles_after_leaving = True
    places_by_switches = True
    nodes = Run(f"sinfo --all --noheader --Node --format '{_NODE_FORMAT}'", seconds=30)
    jobs = Run(f"squeue --all --noheader --format '{_JOB_FORMAT}'", seconds=30)
    submitter, number, task = "sbatch", "SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID"

    def read_nodes(self, output: str) -> dict[str, Node]:
        return read_nodes(output)

    def read_jobs(self, output: str) -> list[Job]:
        return [
            Job(id, tuple(partitions.split(",")), frozenset(expand(nodes)), user)
            for id, partitions, nodes, user in rows(output, 4)
        ]

    def drain(self, hosts: Sequence[str], reason: str) -> Iterator[Run]:
        return _update(hosts, "State=DRAIN", f"Reason={reason}")

    def hold(self, user: str) -> str:
        waiting = f"squeue --all --noheader --user={user} --states=PENDING --format=%A"
        return f"{waiting} | xargs -rn1 scontrol hold"

    def resume(self, hosts: Sequence[str]) -> Iterator[Run]:
        return _update(hosts, "State=RESUME", f"Reason={_NO_REASON}")

    def directives(self, shape: Shape) -> list[str]:
        options = {
            "job-name": shape.name,
            "partition": shape.partition,
            "nodes": shape.nodes,
            "ntasks-per-node": shape.ranks,
            "cpus-per-task": None if shape.crowded else shape.cpus,
            "gres": shape.gpus and f"gpu:{shape.gpus}",
            "exclude": ",".join(ranges(shape.excluded)),
            "account": shape.account,
            "qos": shape.qos,
            "time": shape.seconds and clock(shape.seconds),
            "array": shape.array and f"1-{shape.array.tasks}%{shape.array.at_once}",
            "output": _output(shape),
            "dependency": shape.after and f"afterok:{shape.after}",
            "kill-on-invalid-dep": shape.after and "yes",
            "signal": shape.notice and f"B:USR1@{shape.notice}",
        }
        own = [f"--{key}={value}" for key, value in options.items() if value]
        # Appending keeps the first part of the log when a preempted job runs again.
        own += ["--open-mode=append", *(["--overcommit"] if shape.crowded else [])]
        if shape.requeue:
            own.append("--requeue")
        return [f"#SBATCH {option}" for option in (*own, *shape.extra)]

    def find_hosts(self, shape: Shape) -> list[str]:
        if shape.nodes == 1:
            return ['hosts=("$SLURM_JOB_NODELIST")']
        cpus = "--overcommit" if shape.crowded else f"--cpus-per-task={shape.cpus or 1}"
        return _HOSTS_BY_RANK.replace("CPUS", cpus).splitlines()

    def preemption_grace(self, partition: str) -> int | None:
        with contextlib.suppress(SchedulerError):
            shown = call(["scontrol", "show", "partition", partition])
            grace = re.search(r"GraceTime=(\d+)", shown)
            if grace and re.search("PreemptMode=(REQUEUE|CANCEL)", shown):
                return int(grace[1])
        return None

    def submit(self, script: str, shape: Shape, waited_for: bool) -> tuple[str, str]:
        dropped = {
            name for name, option in _OVERRULING.items() if f"\n#SBATCH --{option}=" in script
        }
        if "SLURM_JOB_ID" in os.environ:
            # The new job's srun would take the size of this job for its own.
            dropped |= {
                name
                for name in os.environ
                if name.startswith("SLURM_") and not name.startswith("SLURM_CONF")
            }
        sbatch = ["sbatch", "--parsable", *_output_here(shape)]
        job = call(sbatch, script, environment(dropped)).strip().partition(";")[0]
        return job, f"{shape.name}-{job}.log"

    def poll(self, job: str) -> Status:
        try:
            listed = squeue(["State", "exit_code", "Reason"], "--states=all", f"--jobs={job}")
        except SchedulerError as error:
            if "Invalid job id" not in str(error):
                raise
            listed = []
        return summary([read_status(*row) for row in listed] or self._accounted(job))

    def _accounted(self, job: str) -> list[Status]:
        """The controller forgets a job five minutes after its end."""
        try:
            listed = call(
                [
                    "sacct",
                    "--noheader",
                    "--parsable2",
                    "-X",
                    f"--jobs={job}",
                    "--format=State,ExitCode",
                ]
            )
        except SchedulerError:
            return []
        ends = re.findall(r"(?m)^(\w+).*\|(\d+):(\d+)$", listed)
        return [_status(state, int(code), int(signal)) for state, code, signal in ends]

    def own_jobs(self) -> list[Listed]:
        fields = ["JobArrayID", "State", "Partition", "ReasonList", "TimeUsed", "Name"]
        return [
            Listed(job, _status(state, 0, 0).state, name, partition, where, elapsed)
            for job, state, partition, where, elapsed, name in squeue(fields, "--me", "--all")
        ]

    def facts(self, job: str) -> JobFacts:
        return slurm_causes.facts(job)

    def spent(self, job: str) -> Spent:
        tasks = []
        with contextlib.suppress(SchedulerError):
            tasks = squeue(["NodeList", "TimeUsed", "RestartCnt"], "--states=all", f"--jobs={job}")
        if not tasks:
            with contextlib.suppress(SchedulerError):
                tasks = [
                    [*row, ""] for row in sacct(["NodeList", "Elapsed"], "-X", f"--jobs={job}")
                ]
        # sacct says `None assigned`.
        lists = [nodes for nodes, _, _ in tasks if nodes and " " not in nodes]
        return Spent(
            list(dict.fromkeys(host for nodes in lists for host in expand(nodes))),
            max((_seconds(elapsed) for _, elapsed, _ in tasks), default=None),
            sum(int(restarts or 0) for _, _, restarts in tasks),
        )

    def interactive(self, shape: Shape, script: str) -> list[str]:
        options = [word for line in self.directives(shape) for word in shlex.split(line)[1:]]
        for_batch = ("--output", "--open-mode", "--kill-on-invalid-dep")
        return [
            "srun",
            *(o for o in options if not o.startswith(for_batch)),
            "--pty",
            "bash",
            "-c",
            script,
        ]

    def cancel(self, job: str) -> None:
        call(["scancel", job])
