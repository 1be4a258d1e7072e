"""A researcher's first day, for the lab's test and for the walk through the manual."""

import json
import re
import shutil
from pathlib import Path

import rattler

from hpcdeploy.envs import cache
from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from hpcdeploy.state.resources import Download
from tests.support import BIN

PROJECT = '[project]\nname = "paper"\nversion = "0"\nrequires-python = ">=3.9"\n'
TRAIN = "import os, sys; print('rank', os.environ.get('RANK'), 'in', os.path.realpath(sys.prefix))"
# A lab has no route out.
WITH_UV = "export PATH=/home/tools:$PATH UV_OFFLINE=1"


def homes(lab):
    """The lab's /home, as this machine sees it."""
    return lab_folder(loader.load(lab.file)[0]) / "storage/home"


def give_uv(lab):
    (homes(lab) / "tools").mkdir(exist_ok=True)
    shutil.copy(BIN / "uv", homes(lab) / "tools")


def mirror(lab, *specs):
    """Adds packages of conda-forge, and what they need, to the channel in /home/tools/channel."""
    # micromamba wants certificates even for a channel of files, and lab hosts have none.
    bundle = Path("/etc/ssl/certs/ca-certificates.crt")
    lab.sh("head1", f"mkdir -p {bundle.parent}; cat > {bundle}", input=bundle.read_text())
    gateway = rattler.Gateway.from_config(cache.settings(), cache.folder() / "repodata")
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (("__glibc", "2.36"), ("__linux", "5"), ("__unix", "0"))
    ]
    records = cache.wait(rattler.solve(["conda-forge"], specs, gateway, virtual_packages=system))
    downloads = [Download(one.file_name, one.url, one.sha256.hex()) for one in records]
    cache.fetch(downloads, lambda *_: None)
    for subdir in (str(rattler.Subdir.current()), "noarch"):
        (folder := homes(lab) / "tools/channel" / subdir).mkdir(parents=True, exist_ok=True)
        index = folder / "repodata.json"
        listed = json.loads(index.read_text()) if index.exists() else {"info": {"subdir": subdir}}
        for record, download in zip(records, downloads, strict=True):
            if record.subdir == subdir:
                shutil.copyfile(cache.path_of(download), folder / download.name)
                kind = "packages.conda" if download.name.endswith(".conda") else "packages"
                listed.setdefault(kind, {})[download.name] = json.loads(record.to_json())
        index.write_text(json.dumps(listed))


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
