"""A researcher's first day, for the lab's test and for the walk through the manual."""

import re
import shutil

from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from tests.support import BIN

PROJECT = '[project]\nname = "paper"\nversion = "0"\nrequires-python = ">=3.9"\n'
TRAIN = "import os, sys; print('rank', os.environ.get('RANK'), 'in', sys.prefix)"
# A lab has no route out.
WITH_UV = "export PATH=/home/tools:$PATH UV_OFFLINE=1"


def homes(lab):
    """The lab's /home, as this machine sees it."""
    return lab_folder(loader.load(lab.file)[0]) / "storage/home"


def give_uv(lab):
    (homes(lab) / "tools").mkdir(exist_ok=True)
    shutil.copy(BIN / "uv", homes(lab) / "tools")


def follow_the_guide(lab, commands, program):
    give_uv(lab)
    lab.as_ada("mkdir -p paper; cat > paper/pyproject.toml", input=PROJECT)
    lab.as_ada("cat > paper/train.py", input=TRAIN)
    start = f"set -e; exec 2>&1; {WITH_UV}; cd paper"
    printed = lab.as_ada(f"{start}\n{re.sub(' --gpus [0-9]', '', commands.text)}")
    assert all(f"rank {rank} in /home/ada/paper/.venv" in printed for rank in (0, 1)), printed
    printed = lab.as_ada(
        f"{start}; PYTHONPATH=/opt/hpcdeploy/python uv run python -",
        input=program.text.replace("gpus=1, ", ""),
    )
    assert printed.count("ended well") == 2, printed
