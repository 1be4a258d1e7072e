"""The wait for slurmdbd outside an upgrade, with stand-ins for its commands and for the clock."""

import subprocess

import pytest

from hpcdeploy.components.component import template
from hpcdeploy.schedulers.slurm import accounting


def convert(folder, processes):
    """Each second of sleep counts as 100, and slurmdbd answers after 1000."""
    (folder / "clock").write_text("0")
    commands = {
        "back-up": "",
        "slurmdbd": "echo slurm 24.11.5",
        "systemctl": 'echo "$1" >> asked; [ "$1" != show ] || echo $((1 << 30))',
        "mariadb": processes,
        "date": "cat clock",
        "sleep": "echo $(($(cat clock) + 100)) > clock",
    }
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    script = template(
        "slurmdbd-convert.sh",
        folder=str(folder),
        answers='[ "$(cat clock)" -ge 1000 ]',
        converting=accounting.CONVERTING,
        patience=accounting.PATIENCE,
        write=True,
    )
    return subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env={"PATH": f"{folder}:/usr/bin:/bin"},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("processes", ["exit 1", "echo 7 root localhost NULL Query"])
def test_a_slurmdbd_that_cannot_reach_its_database_is_given_up_but_not_stopped(tmp_path, processes):
    done = convert(tmp_path, processes)
    assert (done.returncode, "no connection to its database" in done.stderr) == (1, True)
    assert not (tmp_path / "release").exists()
    assert "stop" not in (tmp_path / "asked").read_text()


def test_a_conversion_outlasts_the_limit(tmp_path):
    assert convert(tmp_path, "echo 7 slurm localhost slurm_acct_db Query").returncode == 0
    assert (tmp_path / "release").read_text() == "24.11\n"
