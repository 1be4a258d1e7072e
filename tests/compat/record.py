"""Writes this version's folder.

Run it once for a release, as root: python -m tests.compat.record
"""

import json
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from hpcdeploy import __version__
from tests import surface
from tests.compat import scenario
from tests.support import BIN, INVENTORIES

_LONGEST_TEXT = 200


def abridged(value):
    """A few items of each list, and the start of each text."""
    if isinstance(value, dict):
        return {key: abridged(item) for key, item in value.items()}
    if isinstance(value, list):
        return [abridged(item) for item in value[:4]]
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value


def record(target, work):
    def copy(lab, host, folder, name, to):
        packed = subprocess.check_output(
            [BIN / "hpcdeploy", "lab", "exec", lab.file, host, "--", "tar", "-cC", folder, name]
        )
        (target / to).mkdir(exist_ok=True)
        subprocess.run(
            ["tar", "-x", "--no-same-owner", "-C", target / to], input=packed, check=True
        )

    def keep(lab):
        copy(lab, "head1", "/var/lib/hpcdeploy/small", "history", "head1")
        copy(lab, "head1", "/var/lib/hpcdeploy/small", "owned", "head1")
        copy(lab, "head1", "/var/lib/hpcdeploy/small", "node-events.jsonl", "head1")
        copy(lab, "head1", "/var/lib/hpcdeploy/small", "nodes.json", "head1")
        copy(lab, "node1", "/var/lib/hpcdeploy/small", "owned", "node1")
        copy(lab, "head1", "/etc/hpcdeploy", "site.json", "head1")
        copy(lab, "head1", "/home/ada", "study", "head1")
        job_record = lab.as_ada("ls -A | grep -m 1 '[.]log[.]json$'")
        copy(lab, "head1", "/home/ada", job_record, "head1")
        for name in ("lab.yaml", "evidence.json", "backup.tar.gz"):
            shutil.copy(work / "lab" / name, target)

    for folder in (target, work / "lab", work / "files"):
        folder.mkdir()
    documents = scenario.without_hosts(work / "files") | scenario.with_hosts(work / "lab", keep)
    for name in ("locked.yaml", "bundled.yaml"):
        shutil.copy(work / "files" / name, target)
    for name in ("locks", "bundle"):
        shutil.copytree(work / "files" / name, target / name)
    shutil.copytree(INVENTORIES, target / "clusters", ignore=shutil.ignore_patterns("locks", ".*"))
    findings = [
        [check[key] for key in ("id", "status", "hosts")]
        for check in documents["validate"]["checks"]
    ]
    for name, content in {
        "documents": abridged(documents),
        "findings": findings,
        "surface": surface.whole(),
    }.items():
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    for file in target.rglob("*.json*"):
        file.write_text(
            file.read_text().replace(str(work), "/srv").replace(f"@{socket.gethostname()}", "@desk")
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        record(Path(__file__).parent / __version__, Path(work))
