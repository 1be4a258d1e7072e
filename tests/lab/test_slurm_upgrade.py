"""Slurm goes from 24.11 to 26.05 under jobs. The tests run in order."""

import json

import pytest

from tests.lab.harness import Lab
from tests.support import checks, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: upgrade
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: "head[1-2]", roles: [controller], addresses: {cluster: 10.77.0.0 + n}}
  login: {hosts: login1, roles: [login], addresses: {cluster: 10.77.0.5}}
  compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
users:
  ada: {uid: 2001}
  lin: {uid: 2002}
scheduler:
  accounting: true
  partitions:
    batch: {default: true}
    closed: {}
"""
RAISED = ("accounting: true", 'accounting: true\n  version: "26.05"')
HOSTS = ["head1", "head2", "login1", "node1", "node2"]
UNIT = "hpcdeploy-slurm-upgrade"
PROGRESS = "/var/lib/hpcdeploy/*/slurm-upgrade/progress.json"
# One step outlasts the upgrade, and one starts after it.
LONG_JOB = """#!/bin/sh -e
srun sh -c 'until [ -e finish ]; do sleep 1; done; echo first step on $SLURMD_NODENAME'
srun sh -c 'echo second step on $SLURMD_NODENAME'
"""
PAST = "sacct -nP -u lin -S now-1days -o JobID,State,Start,End,AllocTRES"


def prepare(lab):
    lab.sh("head1", "su - lin -c 'srun -N2 -c2 sleep 4; srun false || true'")
    lab.wait_until("head1", f"{PAST} | grep -q FAILED")
    lab.past = past(lab)
    lab.running = lab.as_ada("sbatch --parsable --no-requeue -N2 -c2 -o long.log", input=LONG_JOB)
    lab.wait_until("head1", "squeue -hs | grep -qF .0")
    lab.waiting = lab.as_ada("sbatch --parsable -N2 -c2 -o later.log --wrap 'srun hostname'")
    lab.sh("head1", "scontrol update PartitionName=closed State=DRAIN")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("upgrade"), FILE) as lab:
        lab.apply()
        prepare(lab)
        yield lab


def past(lab):
    (usage,) = [row for row in lab.json("usage")["usage"] if row["name"] == "lin"]
    assert usage["jobs"] == 2
    return usage, lab.sh("head1", PAST)


def releases(lab):
    asked = "dpkg-query -Wf '${Version}' slurm-client"
    return {host: lab.sh(host, asked)[:5] for host in HOSTS}


def assert_nothing_is_lost(lab):
    listed = lab.sh("head1", "squeue -h -S i -o '%i %T'").splitlines()
    assert listed == [f"{lab.running} RUNNING", f"{lab.waiting} PENDING"]
    assert past(lab) == lab.past
    assert lab.sh("head1", "sinfo -h -p closed -o %a") == "drain"
    assert "DOWN" not in lab.sh("head1", "scontrol ping")
    assert set(lab.node_states().values()) == {"allocated"}


def breaking(lab, host, daemon):
    """The daemon then starts only as 24.11."""
    file = f"/etc/systemd/system/{daemon}.service.d/test.conf"
    text = f"[Service]\nExecStartPre=/bin/sh -c '{daemon} -V | grep -q 24.11'"
    reload = "systemctl daemon-reload"
    return lab.broken(host, f'echo "{text}" > {file}; {reload}', f"rm {file}; {reload}")


def test_the_path_is_shown_and_asked_about(lab):
    with lab.edited(RAISED):
        shown = [c for c in lab.json("plan")["changes"] if c["resource"] == "command:upgrade Slurm"]
        assert [host for change in shown for host in change["hosts"]] == [
            *("head1", "head2", "node1", "node2", "login1")
        ]
        assert all(change["diff"].startswith("24.11 -> 26.05") for change in shown)
        assert "no way back" in str(lab.json("apply", code=2)["problems"])
        assert (
            "Slurm is 24.11" in problem(lab.json("status", code=None), "slurm-version")["message"]
        )
    with lab.edited((RAISED[0], RAISED[1].replace("26.05", "25.11"))):
        assert "for Slurm 25.11" in problem(lab.json("plan", code=2), "no-package")["message"]
    lab.assert_in_step()


def test_a_controller_that_does_not_start_puts_everything_back(lab):
    """By then the database has been converted."""
    with lab.edited(RAISED), breaking(lab, "head1", "slurmctld"):
        failure = problem(lab.apply("--yes", code=1), "slurm-upgrade")
    assert "It has Slurm 24.11, as before." in failure["message"]
    assert set(releases(lab).values()) == {"24.11"}
    assert lab.sh("head1", "dpkg --audit; apt-get check -qq") == ""
    assert_nothing_is_lost(lab)
    lab.apply("--yes")
    lab.assert_in_step()


def kill_in(lab, host, phase):
    """Both the command and the host's own unit, as a power cut would."""
    with lab.started("apply", "--yes", "--no-validate") as run:
        reached = f'systemctl is-active -q {UNIT} && grep -qs \'"phase": "{phase}"\' {PROGRESS}'
        freeze = f"until {reached}; do sleep 0.1; done; systemctl kill -s STOP {UNIT}"
        lab.sh(host, "timeout 500 sh -s", input=freeze)
        run.process.kill()
    lab.sh(host, f"systemctl kill -s KILL {UNIT}")
    assert json.loads(lab.sh(host, f"cat {PROGRESS}"))["phase"] == phase


def test_a_run_that_is_killed_in_each_phase_of_the_controllers_goes_on(lab):
    lab.file.write_text(lab.file.read_text().replace(*RAISED))
    for phase in ("fetch", "dump", "stop", "install", "convert", "start"):
        kill_in(lab, "head1", phase)
    kill_in(lab, "head2", "install")
    assert "has begun on head2" in problem(lab.json("plan"), "upgrade-begun")["message"]


def test_a_canary_that_fails_is_put_back_and_spares_the_others(lab):
    with breaking(lab, "node1", "slurmd"):
        failure = problem(lab.apply("--yes", code=1), "slurm-upgrade")
    assert failure["message"].startswith("node1: ")
    assert list(releases(lab).values()) == ["26.05", "26.05", "24.11", "24.11", "24.11"]
    assert_nothing_is_lost(lab)
    named = problem(lab.json("status", code=None), "slurm-version")["message"]
    assert named.startswith("login1,node[1-2]: Slurm is 24.11")


def test_a_run_that_is_killed_in_each_phase_of_a_node_goes_on(lab):
    for phase in ("fetch", "install", "start"):
        kill_in(lab, "node1", phase)
    assert "drain" in lab.node_states()["node1"]
    lab.json("apply", "--yes")
    assert set(releases(lab).values()) == {"26.05"}
    assert_nothing_is_lost(lab)
    assert lab.json("plan", "--exit-code")["problems"] == []


def test_the_jobs_end_well(lab):
    lab.as_ada("touch finish")
    ends = f"sacct -nXP -j {lab.running},{lab.waiting} -o State"
    lab.wait_until("head1", f"! {ends} | grep -q ING")
    assert lab.sh("head1", ends).split() == ["COMPLETED"] * 2
    assert lab.as_ada("grep step.on long.log | sort").splitlines() == [
        f"{step} step on node{n}" for step in ("first", "second") for n in (1, 2)
    ]
    lab.sh("head1", "scontrol update PartitionName=closed State=UP")
    assert checks(lab.json("validate"), "pass")["scheduler.job"] == ["node1", "node2"]
