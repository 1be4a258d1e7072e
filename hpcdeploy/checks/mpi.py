"""An MPI all-reduce gives every rank the right sum and the right world size."""

import re
import shlex
from collections.abc import Iterator

from hpcdeploy.checks.result import Result, folded
from hpcdeploy.checks.scheduler import idle_hosts
from hpcdeploy.checks.survey import Survey, reason
from hpcdeploy.envs.request import package_names
from hpcdeploy.probe.command import Output
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.schedulers import slurm
from hpcdeploy.spec.cluster import Host

# Half a megabyte, so that it needs full-sized frames. One write for each rank, so that lines do not interleave.
_PROGRAM = """
import os
from array import array
from mpi4py import MPI

world = MPI.COMM_WORLD
mine, total = array("d", [world.rank + 1]) * 65536, array("d", [0]) * 65536
world.Allreduce(mine, total)
os.write(1, f"rank {world.rank} of {world.size} sum {min(total):.0f} {max(total):.0f}\\n".encode())
"""
_PYTHON = f'"$CONDA_PREFIX/bin/python" -c {shlex.quote(_PROGRAM)}'
_IS_OPEN_MPI = '[ -e "$CONDA_PREFIX/bin/ompi_info" ]'
_ON_ONE_HOST = (
    "export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm\n"
    f"mpiexec $(if {_IS_OPEN_MPI}; then echo --oversubscribe; fi) -n 2 {_PYTHON}"
)
_SECONDS = 120


def allreduce(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    for name in sorted(cluster.spec.environments):
        hosts = [host for host in survey.among(cluster.environment_hosts(name)) if host.has("compute")]
        if not hosts or "mpi4py" not in package_names(cluster, name):
            continue
        if cluster.scheduler == "slurm":
            yield from _under_slurm(survey, name, hosts)
            continue
        if cluster.scheduler == "none":
            yield from _within_hosts(survey, name, hosts)
        if len(hosts) > 1 or cluster.scheduler != "none":
            message = f"{name}: this version starts MPI across hosts only through Slurm."
            yield Result("mpi.allreduce", "skip", tuple(host.name for host in hosts), message)


def _within_hosts(survey: Survey, name: str, hosts: list[Host]) -> Iterator[Result]:
    answers = survey.ask({host.name: survey.as_user(host, _ON_ONE_HOST, _SECONDS, name) for host in hosts})
    return folded({host: judge_allreduce(name, (), 2, answer) for host, answer in answers.items()})


def _under_slurm(survey: Survey, name: str, hosts: list[Host]) -> Iterator[Result]:
    found, members = survey.slurm_nodes(), {host.name for host in hosts}
    choices = {
        partition: [host for host in idle_hosts(survey, found, partition) if host in members]
        for partition in survey.cluster.partitions
        if not isinstance(found, str)
    }
    partition, idle = max(choices.items(), key=lambda choice: len(choice[1]), default=("", []))
    if len(idle) == len(hosts) == 1:
        yield from _within_hosts(survey, name, hosts)
    elif len(idle) < 2:
        yield Result("mpi.allreduce", "skip", tuple(h.name for h in hosts), f"{name}: no partition has two idle nodes.")
    else:
        # From one of the nodes, which is sure to have the environment.
        first = survey.cluster.hosts[idle[0]]
        script = (
            f"{slurm.srun(partition, idle)} --mpi=$(if {_IS_OPEN_MPI}; then echo pmix; else echo pmi2; fi) {_PYTHON}"
        )
        answer = survey.ask({first.name: survey.as_user(first, script, _SECONDS, name)})[first.name]
        yield judge_allreduce(name, tuple(idle), len(idle), answer)


def judge_allreduce(name: str, hosts: tuple[str, ...], ranks: int, answer: Output | Unknown) -> Result:
    expected = ranks * (ranks + 1) // 2

    def failure(what: str, remedy: str, measured: int | None = None) -> Result:
        return Result("mpi.allreduce", "fail", hosts, f"{name}: {what}.", measured, expected, remedy=remedy)

    if isinstance(answer, Unknown) or answer.code:
        return failure(f"the run failed: {reason(answer)}", "See first whether the net and scheduler checks pass.")
    rows = [tuple(map(int, row)) for row in re.findall(r"rank (\d+) of (\d+) sum (-?\d+) (-?\d+)", answer.out)]
    if sorted(row[:2] for row in rows) != [(rank, ranks) for rank in range(ranks)]:
        sizes = ", ".join(map(str, sorted({row[1] for row in rows}))) or "none"
        what = f"{len(rows)} of {ranks} ranks answered, with world size {sizes}"
        return failure(what, "Check that Slurm's PMI plugin suits the MPI: `srun --mpi=list`.")
    if wrong := [total for row in rows for total in row[2:] if total != expected]:
        return failure(f"the sum is {wrong[0]}, not {expected}", "Suspect the memory or the adapters.", wrong[0])
    where = f"on {len(hosts)} hosts" if hosts else "within the host"
    return Result(
        "mpi.allreduce", "pass", hosts, f"{name}: {ranks} ranks {where} sum to {expected}.", expected, expected
    )
