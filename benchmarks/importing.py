"""Times `init --from-slurm` on 1,000 and on 10,000 lines of one node each. Exits 1 if a target is
missed.

The commands take turns. Start-up would hide a slow algorithm, so the ratio is also taken without
it.
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
HPCDEPLOY = str(Path(sys.executable).with_name("hpcdeploy"))
ROUNDS = 7
SIZES = (1, 1_000, 10_000)
TARGET = 12
# The line of node number i.
SHAPES = {
    "four kinds of node": lambda i: (
        f"NodeName=r{i // 40}n{i % 40:02} NodeAddr=10.1.{i // 200}.{i % 200 + 1} Sockets=2 "
        "CoresPerSocket=32 "
        f"RealMemory={256000 * (1 + i % 2)} Gres=gpu:h200:{4 + 4 * (i % 3 == 0)}"
    ),
    "no two alike": lambda i: f"NodeName=n{i} CPUs=64 RealMemory={256000 + i}",
}


def seconds(folder: Path, output: Path) -> float:
    started = time.perf_counter()
    subprocess.run(
        [HPCDEPLOY, "init", "--from-slurm", folder, "-o", output], check=True, capture_output=True
    )
    elapsed = time.perf_counter() - started
    output.unlink()
    return elapsed


def main() -> int:
    compileall.compile_dir(ROOT / "hpcdeploy", quiet=1)
    missed = False
    for shape, line in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, str(size)) for size in SIZES]
            for size, folder in zip(SIZES, folders, strict=True):
                nodes = [line(i) for i in range(size)]
                third = ",".join(node.split()[0].removeprefix("NodeName=") for node in nodes[::3])
                partitions = ["PartitionName=all Nodes=ALL", f"PartitionName=third Nodes={third}"]
                folder.mkdir()
                (folder / "slurm.conf").write_text(
                    "\n".join(["SlurmctldHost=head", *nodes, *partitions])
                )
            rounds = [
                [seconds(folder, Path(scratch, "c.yaml")) for folder in folders]
                for _ in range(ROUNDS)
            ]
        one, small, large = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(times[2] / times[1] for times in rounds)
        print(
            f"{shape}: {small:.2f} s for 1,000 lines, "
            f"{large:.2f} s for 10,000 (medians of {ROUNDS} rounds)"
        )
        print(
            f"  ratio {ratio:.1f}, target: at most {TARGET}; "
            f"{(large - one) / (small - one):.1f} without start-up"
        )
        missed |= ratio > TARGET
    return missed


if __name__ == "__main__":
    sys.exit(main())
