"""Times the quick commands against each other, and against importing the libraries that any such
command needs.

The commands take turns, so that a busy moment slows them alike. Exits 1 if a target is missed.
"""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
HPCDEPLOY = str(Path(sys.executable).with_name("hpcdeploy"))
ROUNDS = 40
COMMANDS = {
    "imports": [sys.executable, "-c", "import pydantic, yaml, typer, rich"],
    "lint": [HPCDEPLOY, "lint", "inventories/atlas.yaml"],
    "fit": [HPCDEPLOY, "fit", "70B", "--cluster", "inventories/atlas.yaml"],
    "fit --train": [HPCDEPLOY, "fit", "70B", "--cluster", "inventories/atlas.yaml", "--train"],
}
TARGETS = [("lint", "imports", 2.0), ("fit", "lint", 1.5), ("fit --train", "lint", 1.5)]


def seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> int:
    # As pip does for an installed copy, and has done for the libraries.
    compileall.compile_dir(ROOT / "hpcdeploy", quiet=1)
    rounds = [
        {name: seconds(command) for name, command in COMMANDS.items()} for _ in range(ROUNDS + 1)
    ][1:]
    print(f"Medians of {ROUNDS} rounds on {os.cpu_count()} CPUs")
    for name in COMMANDS:
        print(f"{name:24} {statistics.median(times[name] for times in rounds) * 1000:5.0f} ms")
    missed = False
    for name, base, target in TARGETS:
        ratio = statistics.median(times[name] / times[base] for times in rounds)
        print(f"{f'{name} / {base}':24} {ratio:5.2f}    target: at most {target}")
        missed |= ratio > target
    return missed


if __name__ == "__main__":
    sys.exit(main())
