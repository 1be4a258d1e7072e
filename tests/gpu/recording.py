"""Where the tests on real GPUs find their Python, and save their raw output."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

PYTHON = os.environ.get("GPU_PYTHON", sys.executable)
OUTPUT = Path(os.environ.get("GPU_OUTPUT", ROOT / "build/gpu")).absolute()


def saved(name, seconds, *command):
    """Its output goes straight to files, and so outlasts a hang."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    out, err = OUTPUT / f"{name}.out", OUTPUT / f"{name}.err"
    with out.open("w") as stdout, err.open("w") as stderr:
        limited = ["timeout", "--kill-after=2", str(seconds), *map(str, command)]
        code = subprocess.run(limited, stdout=stdout, stderr=stderr, cwd=ROOT).returncode
    return subprocess.CompletedProcess(command, code, out.read_text(), err.read_text())
