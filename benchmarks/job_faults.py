"""Times what a training loses to each fault, under `submit --requeue --stall 30s` and under
`sbatch --requeue` with torchrun on Slurm's and PyTorch's defaults. Also what the watching costs.

Exits 1 if a target is missed. The lab needs root.
"""

import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import containers
from tests.lab.harness import Lab
from tests.lab.night import FILE, TRAIN
from tests.support import hpcdeploy

SHARE, DEAD_NODE_SECONDS, COST = 0.2, 60, 0.01
# Gloo's default. It is not waited for.
COLLECTIVE_TIMEOUT = 1800
OURS = (
    "hpcdeploy submit --env torch --nodes 2 --gpus 1 --requeue --stall 30s --name train "
    "-- python train.py 100000"
)
THEIRS = """sbatch --requeue --nodes=2 --gres=gpu:1 --open-mode=append -o train-%j.log <<'END'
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


class Training:
    def __init__(self, lab: Lab, submission: str) -> None:
        self.lab = lab
        lab.as_ada("rm -rf bench; mkdir bench; cd bench; touch slow; cat > train.py", input=TRAIN)
        self.job = re.findall(r"job (\d+)", self.sh(submission))[0]
        # Halfway between two checkpoints.
        while len(self.steps()) < 15:
            time.sleep(1)
        self.hosts = self.sh(f"scontrol show hostnames $(squeue -h -j {self.job} -o %N)").split()

    def sh(self, script: str) -> str:
        return self.lab.as_ada(f"cd bench; {script}")

    def steps(self) -> list[tuple[int, float]]:
        log = self.sh("cat train-*.log || true")
        return [(int(n), float(at)) for n, at in re.findall(r"step (\d+) \S+ \S+ at (\S+)", log)]

    def lost(self) -> float:
        """From the last step of the first run until a later run has got as far. A job that has
        died never does.
        """
        while self.sh(f"squeue -h -j {self.job} || true"):
            steps = self.steps()
            pauses = [i for i in range(1, len(steps)) if steps[i][1] - steps[i - 1][1] > 4]
            restarted = self.sh(f"squeue -h -j {self.job} -O RestartCnt || true") not in ("", "0")
            if restarted and pauses:
                last, at = steps[max(pauses, key=lambda i: steps[i][1] - steps[i - 1][1]) - 1]
                if reached := [when for step, when in steps if when > at and step >= last]:
                    return reached[0] - at
            time.sleep(5)
        return math.inf

    def end(self) -> None:
        self.sh(f"scancel {self.job} || true")
        self.lab.wait_until("head1", '[ -z "$(squeue -h)" ]')


def host_fault(kind: str, crashes: bool) -> Callable[[Training], float]:
    def inject(training: Training) -> float:
        lab, host = training.lab, training.hosts[1]
        hpcdeploy("lab", "fault", lab.file, kind, host)
        if crashes:
            training.sh("touch crash")
        lost = training.lost()
        training.end()
        hpcdeploy("lab", "fault", lab.file, kind, host, "--clear")
        hpcdeploy("node", "resume", lab.file, host, "--force", code=None)
        return lost

    return inject


def hang(training: Training) -> float:
    training.sh("touch hang")
    return training.lost()


def preemption(training: Training) -> float:
    training.sh(f"sbatch -p urgent -w {training.hosts[0]} --exclusive --wrap true")
    return training.lost()


def measured(lab: Lab, submission: str, fault: Callable[[Training], float]) -> float:
    training = Training(lab, submission)
    try:
        return fault(training)
    finally:
        training.end()


def cost(training: Training) -> float:
    """As a share of one CPU, on the host that has the lead, once the job's first minute is over."""
    time.sleep(60)
    began, before = time.time(), int(training.lab.sh(training.hosts[0], WATCHERS_CPU))
    time.sleep(60)
    used = int(training.lab.sh(training.hosts[0], WATCHERS_CPU)) - before
    return used / 1e9 / (time.time() - began)


def run(lab: Lab) -> bool:
    """Whether a target is missed."""
    faults = {
        "hang": hang,
        "preemption": preemption,
        "GPU fault": host_fault("gpu-ecc", crashes=True),
        "dead node": host_fault("host-dead", crashes=False),
    }
    print(f"Seconds lost, on {os.cpu_count()} CPUs. Target: at most {SHARE} of sbatch's")
    missed = False
    grace = "scontrol update PartitionName=batch GraceTime={}"
    for name, fault in faults.items():
        ours = measured(lab, OURS, fault)
        theirs = float(COLLECTIVE_TIMEOUT)
        if fault is not hang:
            with lab.broken("head1", grace.format(0), grace.format(175)):
                theirs = measured(lab, THEIRS, fault)
        shown = "the job stays dead" if math.isinf(theirs) else f"{theirs:.0f}: {ours / theirs:.2f}"
        print(f"{name:11} submit {ours:.0f}, sbatch {shown}", flush=True)
        missed |= math.isinf(ours) or ours > SHARE * theirs
        missed |= name == "dead node" and ours > DEAD_NODE_SECONDS
    share = measured(lab, OURS, cost)
    print(f"Watching takes {share:.2%} of one CPU    target: under {COST:.0%}")
    return missed or share >= COST


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        containers.make_base(Path(folder, "base"))
        with Lab(Path(folder), FILE) as lab:
            lab.apply("--yes")
            return run(lab)


if __name__ == "__main__":
    sys.exit(main())
