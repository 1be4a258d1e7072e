"""Times what a training loses to each fault, under `submit --requeue --stall 30s` and under
`sbatch --requeue` with torchrun on Slurm's and PyTorch's defaults. Also what the watching costs.

Exits 1 if a target is missed. The lab needs root.
"""

import math
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import containers
from tests.lab.harness import Lab
from tests.lab.night import FILE, TRAIN, repair
from tests.support import hpcdeploy

SHARE = 0.2
DEAD_NODE_SECONDS = 60
WHY_SECONDS = 60
COST = 0.01
COST_SECONDS = 30
# Gloo's default. It is not waited for.
COLLECTIVE_TIMEOUT = 1800
OURS = (
    "hpcdeploy submit --env torch {} --requeue --stall 30s --name train -- python train.py 10000000"
)
THEIRS = """sbatch --requeue --nodes=2 --gres=gpu:2 --open-mode=append -o train-%j.log <<'END'
#!/bin/bash
source /apps/hpcdeploy/activate/torch
export GLOO_SOCKET_IFNAME=eth0
first=$(scontrol show hostnames | head -1)
srun torchrun --nnodes=2 --rdzv_backend=c10d --rdzv_endpoint=$first:29500 train.py 100000
END"""
# The nanoseconds on a CPU of the lead, a host's watcher and the srun between them.
WATCHERS_CPU = (
    "for pid in $(pgrep -u ada -f 'hpcdeploy [w]atch'); do cat /proc/$pid/task/*/schedstat; done | "
    "awk '{sum += $1} END {printf \"%.0f\", sum}'"
)

# The time and the step, as the watchers are stopped and continued in turn. Two runs would differ by
# more than the watching costs.
IN_TURN = """
watchers=$(pgrep -u ada -f 'hpcdeploy [w]atch')
for turn in $(seq 81); do
  echo $(date +%s.%N) $(tail -n 2 ~ada/{}/train-*.log | head -n 1 | cut -d ' ' -f 2)
  if [ $((turn % 2)) = 0 ]; then kill -STOP $watchers; else kill -CONT $watchers; fi
  sleep 0.5
done
"""


class Loss(NamedTuple):
    """In seconds from the last step before a fault."""

    until_it_trains: float
    until_it_is_as_far: float


class Training:
    """Its waits run on the login host, where they cost little."""

    def __init__(self, lab: Lab, name: str, submission: str) -> None:
        self._lab = lab
        self._name = name
        self._restarts = 0
        lab.as_ada(
            f"rm -rf {name}; mkdir {name}; cd {name}; touch slow; cat > train.py", input=TRAIN
        )
        self._job = re.findall(r"job (\d+)", self._sh(submission))[0]
        self._until('[ "$(cat train-*.log | grep -c ^step)" -ge 15 ]')

    def _sh(self, script: str) -> str:
        return self._lab.as_ada(f"cd {self._name}; {script}")

    def _until(self, condition: str) -> None:
        gone = f'[ -z "$(squeue -h -j {self._job})" ]'
        loop = f"for _ in {{1..50}}; do if {gone} || {condition}; then echo yes; break; fi; sleep 2; done"
        while not self._sh(loop):
            pass

    def _steps(self) -> list[tuple[int, float]]:
        found = re.findall(r"step (\d+) \S+ \S+ at (\S+)", self._sh("tail -n 2000 train-*.log"))
        return [(int(step), float(at)) for step, at in found]

    def _hosts(self) -> list[str]:
        return self._sh(f"scontrol show hostnames $(squeue -h -j {self._job} -o %N)").split()

    def _lost(self, since: float) -> Loss:
        self._restarts += 1
        self._until(f'[ "$(squeue -h -t R -j {self._job} -O RestartCnt:0)" = {self._restarts} ]')
        # More than lie between two checkpoints.
        count = int(self._sh("grep -c ^step train-*.log")) + 12
        self._until(f'[ "$(grep -c ^step train-*.log)" -ge {count} ]')
        if not self._sh(f"squeue -h -j {self._job}"):
            return Loss(math.inf, math.inf)
        steps = self._steps()
        pairs = [pair for pair in pairwise(steps) if pair[1][1] > since]
        (last, at), (_, again) = max(pairs, key=lambda pair: pair[1][1] - pair[0][1])
        as_far = next(when for step, when in steps if when > at and step >= last)
        return Loss(again - at, as_far - at)

    def hang(self) -> tuple[Loss, float]:
        """Also the seconds that `job why` takes to name it."""
        since = time.time()
        asking = f"touch hang; sleep 1; SECONDS=0; hpcdeploy job why {self._job}; echo $SECONDS"
        said = self._sh(asking)
        seconds = float(said.split()[-1]) if "rank 1 on" in said.partition("\n")[0] else math.inf
        return self._lost(since), seconds

    def preemption(self) -> Loss:
        since = time.time()
        self._sh(f"sbatch -p urgent -w {self._hosts()[0]} --exclusive --wrap true")
        return self._lost(since)

    def host_fault(self, kind: str, place: int = 1) -> Loss:
        since, host = time.time(), self._hosts()[place]
        hpcdeploy("lab", "fault", self._lab.file, kind, host)
        if kind == "gpu-ecc":
            self._sh("touch crash")
        lost = self._lost(since)
        repair(self._lab, kind, host)
        return lost

    def slowdown(self) -> tuple[float, float]:
        """The share of its speed that watching costs a job on one node, and the standard error."""
        self._sh("rm slow; sleep 2")
        read = self._lab.sh(self._hosts()[0], IN_TURN.format(self._name))
        self._sh("touch slow")
        marks = [tuple(map(float, line.split())) for line in read.splitlines()]
        speeds = [(two[1] - one[1]) / (two[0] - one[0]) for one, two in pairwise(marks)]
        gains = [alone - watched for watched, alone in zip(speeds[::2], speeds[1::2], strict=True)]
        speed = statistics.mean(speeds[1::2])
        return statistics.mean(gains) / speed, statistics.stdev(gains) / len(gains) ** 0.5 / speed

    def cost(self) -> float:
        """As a share of one CPU, on the host that has the lead. The first minute costs more."""
        host = self._hosts()[0]
        self._until(
            f"[ $(($(date +%s) - $(SLURM_TIME_FORMAT=%s squeue -h -j {self._job} -o %S))) -gt 65 ]"
        )
        read = self._lab.sh(host, f"{WATCHERS_CPU}; echo; sleep {COST_SECONDS}; {WATCHERS_CPU}")
        before, after = map(int, read.split())
        return (after - before) / 1e9 / COST_SECONDS

    def end(self) -> None:
        self._sh(f"scancel {self._job} || true")


def baseline(lab: Lab) -> dict[str, float]:
    """Two jobs at once, on two nodes each, since they mostly wait."""

    def others() -> dict[str, float]:
        training = Training(lab, "preempted", THEIRS)
        lost = {"preemption": training.preemption(), "GPU fault": training.host_fault("gpu-ecc")}
        return {name: loss.until_it_is_as_far for name, loss in lost.items()}

    grace = "scontrol update PartitionName=batch GraceTime={}"
    with lab.broken("head1", grace.format(0), grace.format(175)), ThreadPoolExecutor() as pool:
        lost = pool.submit(others)
        # Slurm takes the first two free nodes, and may later take any.
        lab.wait_until("head1", "squeue -h -u ada -t R | grep -q .")
        training = Training(lab, "dead", THEIRS)
        dead = training.host_fault("host-dead").until_it_is_as_far
        training.end()
        return {**lost.result(), "dead node": dead, "hang": COLLECTIVE_TIMEOUT}


def on_one_node(lab: Lab) -> bool:
    """Whether a target is missed."""
    training = Training(lab, "alone", OURS.format("--gpus 2"))
    share = training.cost()
    print(f"Watching takes {share:.2%} of one CPU    target: under {COST:.0%}", flush=True)
    slowdown, error = training.slowdown()
    print(f"It slows the training by {slowdown:.1%}, with a standard error of {error:.1%}")
    again = _trains_again("only", training.host_fault("host-dead", 0))
    training.end()
    return share >= COST or slowdown - 2 * error >= COST or again > DEAD_NODE_SECONDS


def _trains_again(node: str, loss: Loss) -> float:
    seconds = loss.until_it_trains
    target = f"target: {DEAD_NODE_SECONDS} s"
    print(f"It trains again {seconds:.0f} s after its {node} node's death    {target}", flush=True)
    return seconds


def run(lab: Lab) -> bool:
    """Whether a target is missed."""
    is_missed = on_one_node(lab)
    training = Training(lab, "ours", OURS.format("--nodes 2 --gpus 1"))
    losses = {"GPU fault": training.host_fault("gpu-ecc")}
    is_missed |= _trains_again("first", training.host_fault("host-dead", 0)) > DEAD_NODE_SECONDS
    losses["dead node"] = training.host_fault("host-dead")
    is_missed |= _trains_again("second", losses["dead node"]) > DEAD_NODE_SECONDS
    losses["hang"], why_seconds = training.hang()
    print(f"job why names a hang in {why_seconds:.0f} s    target: {WHY_SECONDS} s", flush=True)
    losses["preemption"] = training.preemption()
    training.end()
    ours = {name: loss.until_it_is_as_far for name, loss in losses.items()}
    print("submit lost:", {name: f"{lost:.0f}" for name, lost in ours.items()}, flush=True)
    lab.wait_until("head1", '[ -z "$(squeue -h -u ada; sinfo -h -t down,drain -o %N)" ]')
    theirs = baseline(lab)
    print(f"Seconds lost, on {os.cpu_count()} CPUs    target: at most {SHARE} of sbatch's")
    for name, lost in ours.items():
        shown = f"{theirs[name]:.0f}: {lost / theirs[name]:.2f}"
        print(
            f"{name:11} submit {lost:.0f}, sbatch {'stays dead' if math.isinf(theirs[name]) else shown}"
        )
    loses = any(math.isinf(lost) or lost > SHARE * theirs[name] for name, lost in ours.items())
    return loses or is_missed or why_seconds > WHY_SECONDS


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        containers.make_base(Path(folder, "base"))
        with Lab(Path(folder), FILE) as lab:
            lab.apply("--yes")
            return run(lab)


if __name__ == "__main__":
    sys.exit(main())
