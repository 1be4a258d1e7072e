"""Runs hpcdeploy as its users do."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
INVENTORIES = ROOT / "inventories"
SAMPLES = ROOT.parent / "shared" / "samples"

# A resource's id, a stage, or a component whose name is no word.
INTERNAL_NAME = re.compile(
    r"\b(?:command|file|folder|block|secret|package|service|user|group|membership):[\w/]"
    r"|\[(?:base|mounts|controller|nodes|site|software|cleanup)\]"
    r"|job_gate|job_hooks|node_access|ssh_jobs|old_openings|lab_slurm|off loopback"
)

NO_ROUTE = ["unshare", "--net", *([] if os.getuid() == 0 else ["--map-current-user"])]

needs_root = pytest.mark.skipif(
    os.getuid() != 0 and not os.environ.get("CI"), reason="the lab needs root"
)


def run(*command, code=0, **options):
    """Runs a command, and asserts its exit code unless `code` is None."""
    options.setdefault("input", "")
    options.setdefault("timeout", 1500)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if code is not None:
        assert done.returncode == code, f"{command} gave {done.returncode}:\n{gist(done)}"
    return done


def gist(done):
    """What a command said. Of a JSON document, what went wrong."""
    said = done.stdout[-6000:]
    with contextlib.suppress(ValueError, KeyError, TypeError):
        document = json.loads(done.stdout)
        failed = [check for check in document.get("checks", ()) if check["status"] == "fail"]
        said = "\n".join(map(str, [*document["problems"], *failed])) or said[-2000:]
    return f"{said}\n{done.stderr[-2000:]}"


def hpcdeploy(*arguments, prefix=(), **options):
    done = run(*prefix, BIN / "hpcdeploy", *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def hpcdeploy_json(*arguments, **options):
    done = hpcdeploy(*arguments, "--json", **options)
    document = json.loads(done.stdout)
    assert document["format"] == 1
    assert document["ok"] == (done.returncode in (0, 3))
    return document


def snapshot(folder):
    """The working tree as a repository of its own, so that the build sees only what git would."""
    listed = run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines()
    for name in filter(lambda name: (ROOT / name).exists(), listed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (("init", "-q"), ("add", "-A"), (*identity, "commit", "-qm", "Snapshot")):
        run("git", *command, cwd=folder)
    return folder


def checks(document, status):
    """The checks with that status, as {id: hosts}."""
    found = {}
    for check in document["checks"]:
        if check["status"] == status:
            found[check["id"]] = sorted({*found.get(check["id"], ()), *check["hosts"]})
    return found


def finding(document, check, status="fail"):
    """The one result of that check with that status."""
    (found,) = [
        result
        for result in document["checks"]
        if (result["id"], result["status"]) == (check, status)
    ]
    return found


def changes(document, **match):
    """The changes that have the given fields, as {resource: hosts}."""
    found = {}
    for change in document["changes"]:
        if match.items() <= change.items():
            found[change["resource"]] = sorted(
                [*found.get(change["resource"], ()), *change["hosts"]]
            )
    return found


def problem(document, code):
    """The one problem with that code."""
    (found,) = [problem for problem in document["problems"] if problem["code"] == code]
    return found


def ansible_lint(folder):
    environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "LC_ALL": "C.UTF-8"}
    command = [
        BIN / "ansible-lint",
        "--offline",
        "--strict",
        "--profile",
        "production",
        "--project-dir",
        ".",
    ]
    done = run(*NO_ROUTE, *command, "--nocolor", cwd=folder, env=environment)
    assert "0 failure(s), 0 warning(s)" in done.stderr + done.stdout
