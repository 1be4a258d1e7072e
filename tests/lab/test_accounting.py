"""Slurm with slurmdbd on MariaDB, accounts, limits, preemption and a backup controller."""

import json
import shlex

import pytest

from tests.lab.harness import Lab, on_slurm
from tests.support import changes, checks, finding, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: Accounts
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: "head[1-2]", roles: [controller, login], addresses: {cluster: 10.77.0.0 + n}}
  compute: {hosts: node1, addresses: {cluster: 10.77.0.11}, cpus: 2, memory: 4GiB, gpus: {model: h100-sxm, count: 2}}
storage:
  home: {kind: external, path: /home}
users:
  ada: {uid: 2001, account: vision}
  lin: {uid: 2002, account: speech}
  sam: {uid: 2003}
scheduler:
  accounts:
    research: {}
    speech: {share: 10, parent: research, max_time: 2h}
    vision: {share: 90, parent: research, qos: [normal, urgent], max_gpus: 2}
  qos:
    urgent: {priority: 10, max_time: 10m, max_gpus: 1}
  partitions:
    batch: {default: true, priority: 1}
    spare: {preempt: requeue}
  settings: {SlurmctldTimeout: 10, PriorityCalcPeriod: 1}
environments:
  tools: {packages: [bzip2], cuda: none}
"""
STATE = "/var/lib/hpcdeploy/Accounts/slurmdbd"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("accounts"), on_slurm(FILE)) as lab:
        lab.apply()
        lab.assert_in_step()
        yield lab


def submit(lab, user, flags, script="true", host="head1", code=0):
    line = f"hpcdeploy submit --env tools --json {flags} -- sh -c {shlex.quote(script)}"
    return json.loads(lab.sh(host, f"su - {user} -c {shlex.quote(line)}", code=code))


def state_is(lab, job, state, host="head1"):
    lab.wait_until(host, f'[ "$(squeue -h -t all -j {job} -o %T)" = {state} ]')


def clear(lab):
    lab.sh("head1", "scancel -p batch; scancel -p spare")
    lab.wait_until("head1", '[ -z "$(squeue -h)" ]')


def test_fair_share_orders_two_queued_jobs_as_declared(lab):
    """Both accounts have used the same, and the one with the smaller share asks first."""
    for user in ("lin", "ada"):
        submit(lab, user, "--wait", "sleep 5")
    blocker = submit(lab, "sam", "", "sleep 600")["job_id"]
    state_is(lab, blocker, "RUNNING")
    lab.sh("head1", ": > /home/order; chmod 666 /home/order")
    small, large = (
        submit(lab, user, "", "id -un >> /home/order")["job_id"] for user in ("lin", "ada")
    )
    lab.wait_until(
        "head1", f"[ $(squeue -h -j {large} -o %Q) -gt $(($(squeue -h -j {small} -o %Q) + 1000)) ]"
    )
    lab.sh("head1", f"scancel {blocker}")
    state_is(lab, small, "COMPLETED")
    assert lab.sh("head1", "cat /home/order").split() == ["ada", "lin"]


def test_sacct_shows_a_job_under_its_account_with_its_gpus(lab):
    for user, account in (("ada", "vision"), ("lin", "speech"), ("sam", "users")):
        job = submit(lab, user, "--gpus 2 --wait")["job_id"]
        lab.wait_until("head1", f"sacct -nXj {job} | grep -q COMPLETED")
        shown = lab.sh("head1", f"sacct -nPXj {job} -o User,Account,AllocTRES").split("|")
        assert (shown[:2], "gres/gpu=2" in shown[2]) == ([user, account], True)


@pytest.mark.parametrize(
    ("user", "flags", "said"),
    [
        ("lin", "--account vision", "Invalid account"),
        ("lin", "--qos urgent", "Invalid qos"),
        ("lin", "--time 3h", "AssocMaxWallDurationPerJobLimit"),
        ("ada", "--qos urgent --time 1h", "QOSMaxWallDurationPerJobLimit"),
        ("ada", "--qos urgent --gpus 2", "QOSMaxGRESPerUser"),
    ],
)
def test_a_job_over_a_limit_is_refused(lab, user, flags, said):
    assert said in problem(submit(lab, user, flags, code=2), "refused")["message"]


def test_a_job_of_a_higher_partition_sends_one_of_a_lower_back_to_the_queue(lab):
    low = submit(lab, "lin", "--partition spare", "sleep 600")["job_id"]
    state_is(lab, low, "RUNNING")
    submit(lab, "ada", "--wait")
    assert "Restarts=1" in lab.sh("head1", f"scontrol show job {low}")
    clear(lab)


def test_accounts_follow_the_file_and_an_admins_own_stay(lab):
    def shown():
        return lab.sh(
            "head1", "sacctmgr -nP show assoc format=Account,User,ParentName,Share,GrpTRES,MaxWall"
        ).split()

    lab.sh("head1", "sacctmgr -i add account guests; sacctmgr -i add user sam account=guests")
    before = shown()
    lab.sh("head1", "sacctmgr -i modify account vision set fairshare=1")
    assert lab.json("plan")["changes"][0]["diff"] == "account vision: share 1 -> 90"
    edits = [
        ("account: speech", "account: music"),
        ("speech: {share: 10, parent: research, max_time: 2h}", "music: {}"),
    ]
    with lab.edited(*edits, (", max_gpus: 2}", "}"), ("share: 90, parent: research", "share: 90")):
        assert not any(name.startswith("service:") for name in changes(lab.apply("--yes")))
        lab.assert_in_step()
        assert {"music|lin||1||", "vision||root|90||", "guests|sam||1||"} <= set(shown())
        assert not any("speech" in row for row in shown())
    lab.apply()
    assert sorted(shown()) == sorted(before)
    with lab.broken(
        "head1", "sacctmgr -i delete user sam account=guests; sacctmgr -i delete user lin", "true"
    ):
        document = lab.json("validate", "--only", "scheduler.accounting", code=1)
    assert "lin in speech" in finding(document, "scheduler.accounting")["message"]
    lab.apply()


def test_another_release_of_slurmdbd_meets_the_database_only_after_a_backup_and_with_no_time_limit(
    lab,
):
    """Pitfall report 8. The release is changed in the record: the lab's two lie too far apart to
    convert.
    """
    job = submit(lab, "ada", "--name kept --wait")["job_id"]
    # A short job's name can reach the database after its end.
    lab.wait_until("head1", f"sacct -nXj {job} | grep -q 'kept.*COMPLETED'")
    lab.sh("head1", f"rm {STATE}/before-*; echo 21.08 > {STATE}/release; systemctl stop slurmdbd")
    assert "convert it from 21.08" in str(lab.json("plan")["changes"])
    assert checks(lab.json("validate", "--only", "scheduler.accounting", code=1), "fail") == {
        "scheduler.accounting": ["head1"]
    }
    # As a package upgrade would start it.
    with lab.broken(
        "head1", "ln -s /bin/false /usr/local/bin/mariadb-dump", "rm /usr/local/bin/mariadb-dump"
    ):
        lab.sh("head1", "! systemctl start slurmdbd; systemctl stop slurmdbd; ! pgrep -x slurmdbd")
    lab.apply()
    lab.assert_in_step()
    assert lab.sh("head1", "systemctl show -P TimeoutStartUSec slurmdbd") == "infinity"
    restore = f"mariadb -e 'DROP DATABASE slurm_acct_db'; zcat {STATE}/before-*.sql.gz | mariadb"
    lab.sh("head1", f"systemctl stop slurmdbd; {restore}; systemctl start slurmdbd")
    lab.wait_until("head1", "sacctmgr -n show cluster >/dev/null")
    assert "kept" in lab.sh("head1", f"sacct -nXj {job} -o JobName")


def test_with_the_primary_controller_stopped_the_backup_keeps_jobs_and_schedules(lab):
    running = submit(lab, "ada", "--cpus 1", "sleep 600")["job_id"]
    state_is(lab, running, "RUNNING")
    assert checks(lab.json("validate", "--only", "scheduler.controllers"), "pass")[
        "scheduler.controllers"
    ] == [
        "head1",
        "head2",
    ]
    lab.sh("head1", "systemctl stop slurmctld slurmdbd")
    assert submit(lab, "lin", "--cpus 1 --wait", host="head2")["exit_code"] == 0
    assert lab.sh("head2", f"squeue -h -j {running} -o %T") == "RUNNING"
    document = lab.json("validate", "--only", "scheduler.controllers", code=1)
    assert checks(document, "fail") == {"scheduler.controllers": ["head1"]}
    lab.apply()
    assert lab.sh("head1", f"scontrol ping | grep -c UP; squeue -h -j {running} -o %T").split() == [
        "2",
        "RUNNING",
    ]
    clear(lab)
