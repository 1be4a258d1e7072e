"""Times `hpcdeploy lint` on the largest example against importing the libraries that any such command needs.

The commands take turns, so that a busy moment slows them alike. Exits 1 if the target is missed.
"""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
ROUNDS = 40
TARGET = 2.0
IMPORTS = "import pydantic, yaml, typer, rich"
COMMANDS = {
    IMPORTS: [sys.executable, "-c", IMPORTS],
    "hpcdeploy lint atlas.yaml": [str(Path(sys.executable).with_name("hpcdeploy")), "lint", "inventories/atlas.yaml"],
}


def seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> int:
    # As pip does for an installed copy, and has done for the libraries.
    compileall.compile_dir(ROOT / "hpcdeploy", quiet=1)
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(ROUNDS + 1)][1:]
    for name, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        print(f"{name:36} {statistics.median(times) * 1000:6.0f} ms")
    ratio = statistics.median(lint / imports for imports, lint in rounds)
    print(f"ratio {ratio:.2f}, target at most {TARGET} (medians of {ROUNDS} rounds, {os.cpu_count()} CPUs)")
    return ratio > TARGET


if __name__ == "__main__":
    sys.exit(main())
