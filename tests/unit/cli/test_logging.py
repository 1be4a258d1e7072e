import re
import shlex
from pathlib import Path

import pytest

from hpcdeploy.base.log import line
from hpcdeploy.cli import app
from tests import surface
from tests.fake.site import CLUSTER

SECRET = "s3cret it's"


@pytest.mark.parametrize(
    "command",
    [
        "env HF_TOKEN=s3cret python",
        f"export TOKEN={shlex.quote(SECRET)}",
        shlex.join(["env", f"TOKEN=it's {SECRET}", "python"]),
        shlex.join(["su", "-c", shlex.join(["env", "A=1", f"TOKEN=a {SECRET}"])]),
        'launch {"TOKEN": "s3cret"}',
        "curl https://ada:s3cret@mirror.example.org/a",
        "curl https://mirror.example.org/t/s3cret/a?token=s3cret",
    ],
)
def test_a_logged_command_holds_no_secret(command):
    assert "s3cret" not in line("node1", command, 1, "ran")


def test_the_rest_of_a_command_stays_readable():
    logged = line("node1", "env LC_ALL=C sinfo -h\nscontrol update NodeName=a", 1.5, "exit 0")
    assert logged == "node1 1.50s exit 0: env LC_ALL=*** sinfo -h scontrol update NodeName=a"


def test_every_command_takes_verbose():
    flags = surface.flags()
    assert [name for name in surface.commands() if "-v" not in flags[name]] == []


def test_verbose_shows_each_command_with_its_host_and_time(write, capsys):
    file = write("connection: local\nbecome: false\nnodes: {here: {hosts: localhost, cpus: 1}}")
    assert app.run(["validate", str(file), "--only", "host.cpus", "-v"]) == 0
    assert re.search(r"localhost \d+\.\d\ds read: Describe", capsys.readouterr().err)


def test_only_a_failed_run_writes_a_log_and_it_is_named_private_and_without_secrets(fake):
    site = fake(CLUSTER + "variables: {LICENCE: s3cret}\n")
    assert "run_log" not in site.apply()
    site.hosts["node2"].reachable = False
    log = Path(site.run("plan", code=1)["run_log"])
    assert f"The log of this run is {log}" in site.said
    assert list(log.parent.iterdir()) == [log]
    assert log.parent.stat().st_mode & 0o077 == 0
    assert "node2 was not reached" in log.read_text()
    assert "ReadFile /etc/slurm/slurm.conf" in log.read_text()
    assert "s3cret" not in log.read_text()
