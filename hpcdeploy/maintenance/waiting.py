"""Waits until hosts are empty: of the scheduler's jobs, or without one, of work on their GPUs."""

import time
from collections.abc import Callable, Collection

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import job_list
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.maintenance.drains import Drains
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress

_LONGEST_PAUSE = 30
# How long a host may be silent in the middle of a wait.
_SILENCE_SECONDS = 300
# Prints process ids. nvidia-smi fails once its library is newer than the loaded driver, while
# programs that started before go on.
GPU_WORK = Run(
    "nvidia-smi --query-compute-apps=pid --format=csv,noheader 2>/dev/null ||\n"
    "  grep -ls /dev/nvidia-uvm /proc/[0-9]*/maps | cut -d / -f 3",
    seconds=40,
)


def gpu_processes(output: str) -> list[str]:
    return list(dict.fromkeys(word for word in output.split("\n") if word.isdigit()))


def jobs_on(drains: Drains, names: Collection[str]) -> str:
    """As "job 7 on node1". Empty if there is none."""
    jobs = [job for job in drains.jobs() if not job.nodes.isdisjoint(names)]
    busy = {name for job in jobs for name in job.nodes if name in names}
    return f"{job_list([job.id for job in jobs])} on {fold(busy)}" if jobs else ""


def gpu_work_on(cluster: Cluster, names: Collection[str]) -> str:
    """As "the GPU process 4711 on gpu1". Empty if there is none."""
    asked = ask(cluster, {name: [GPU_WORK] for name in names})
    busy = {}
    for name in names:
        try:
            if processes := gpu_processes(asked.of(name)[GPU_WORK].out):
                busy[name] = processes
        except Unknown as error:
            message = f"Cannot tell whether the GPUs of {name} are in use: {error}."
            raise Failure(Problem("drain", message, "Mend that, and run it again.")) from None
    ids = [pid for processes in busy.values() for pid in processes]
    what = f"the GPU process {ids[0]}" if len(ids) == 1 else f"{len(ids)} GPU processes"
    return f"{what} on {fold(busy)}" if busy else ""


def wait_for(
    work: Callable[[], str], seconds: float, progress: Progress, meanwhile: Callable[[], None]
) -> None:
    """Until `work` names nothing. Raises Failure after `seconds`."""
    started = heard = time.monotonic()
    pause = 0.5
    told = ""
    while True:
        try:
            left = work()
        except Failure:
            if not told or time.monotonic() - heard > _SILENCE_SECONDS:
                raise
        else:
            if not left:
                return
            heard = time.monotonic()
            if left != told:
                told = left
                progress.say(f"Waiting for {told}")
            progress.doing(f"Waiting for {told}")
        remaining = started + seconds - time.monotonic()
        if remaining <= 0:
            remedy = (
                "Run the command again later, or with a longer --wait. "
                "Drained nodes stay so, and run empty."
            )
            raise Failure(Problem("jobs-running", f"The wait for {told} is over.", remedy))
        time.sleep(min(pause, remaining))
        pause = min(pause * 1.3, _LONGEST_PAUSE)
        meanwhile()
