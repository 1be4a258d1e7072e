"""Secrets that lie on the controller, budgets and the default partition, on the oldest Slurm."""

import pytest

from tests.lab.harness import Lab
from tests.support import needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: budgets
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute:
    hosts: node1
    addresses: {cluster: 10.77.0.11}
    cpus: 4
    memory: 4GiB
    gpus: {model: l4, count: 2}
storage: {home: {kind: external, path: /home}}
groups: {vision: {gid: 3001}}
users:
  ada: {uid: 2001, account: vision, groups: vision}
  lin: {uid: 2002}
secret_variables:
  HF_TOKEN: {file: /root/token, group: vision}
scheduler:
  accounts: {lab: {gpu_hours: 1000}, vision: {parent: lab}}
  secret_settings: {JobCompPass: /root/password}
  settings: {JobCompType: jobcomp/mysql, JobCompHost: localhost, JobCompUser: jobs, JobCompLoc: ends}
  partitions:
    batch: {nodes: [compute], default: true}
"""
SECRETS = (
    r"""umask 077; printf 'hf-s3cret$x\r\n' > /root/token; echo 'pw s3cret#1' > /root/password"""
)
DATABASE = (
    "CREATE USER jobs@localhost IDENTIFIED BY 'pw s3cret#1'; GRANT ALL ON ends.* TO jobs@localhost"
)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    without = "".join(line for line in FILE.splitlines(True) if "JobComp" not in line)
    with Lab(tmp_path_factory.mktemp("budgets"), without) as lab:
        lab.sh("head1", SECRETS)
        lab.apply("--yes")
        lab.sh("head1", "mariadb", input=DATABASE)
        lab.file.write_text(FILE)
        assert "s3cret" not in str(lab.apply("--yes"))
        yield lab


def test_a_secret_variable_reaches_the_jobs_of_its_group_alone(lab):
    assert lab.as_ada("srun printenv HF_TOKEN") == "hf-s3cret$x"
    assert lab.sh("head1", "su - lin -c 'srun printenv HF_TOKEN || echo unset'") == "unset"


def test_slurmctld_has_its_password_and_no_other_user_can_find_a_secret(lab):
    lab.as_ada("srun -J noted true")
    lab.wait_until("head1", "mariadb ends -e 'SELECT name FROM jobcomp_table' | grep -q noted")
    search = "scontrol show config | grep s3cret; grep -rIls s3cret /etc /run /var/spool /var/lib/hpcdeploy"
    for host in ("head1", "node1"):
        assert lab.sh(host, f"runuser -u lin -- sh -c '{search}; true'") == ""
    assert lab.sh("node1", "grep -rIls 'pw s3cret' /etc /run /var/spool || true") == ""
    lab.assert_in_step()


def test_a_backup_has_the_secrets(lab, tmp_path):
    lab.json("backup", "-o", tmp_path / "backup.tar.gz")
    lab.sh("head1", "rm /root/token /root/password")
    lab.json("restore", tmp_path / "backup.tar.gz", "--yes", "--no-validate")
    assert lab.sh("head1", "stat -c %a /root/token; cat /root/password") == "600\npw s3cret#1"
    lab.assert_in_step()


def test_a_budget_lets_jobs_without_a_time_run_until_it_is_spent(lab):
    job = "srun --immediate=30 --gres=gpu:2 -J spender echo ran"
    assert [lab.as_ada(job), lab.as_ada(job)] == ["ran", "ran"]
    assert "7-00:00:00" in lab.sh("head1", "scontrol show config | grep PriorityDecayHalfLife")
    lab.wait_until("head1", '[ "$(sacct -naX --name=spender -o state | grep -c COMPL)" = 2 ]')
    longer = (
        "UPDATE budgets_job_table SET time_start = time_start - 1000, time_eligible = time_start"
    )
    lab.sh("head1", "mariadb slurm_acct_db", input=f"{longer} WHERE job_name = 'spender'")
    with lab.edited(("gpu_hours: 1000", "gpu_hours: 1")):
        lab.apply("--yes")
        assert "policy" in lab.as_ada(f"{job} 2>&1 || true")
        assert lab.as_ada("srun --immediate=30 echo ran") == "ran"
    lab.apply("--yes")
    assert lab.as_ada(job) == "ran"
    with lab.edited(("gpu_hours: 1000", "gpu_hours: 1")):
        lab.apply("--yes")
    with lab.edited(("gpu_hours: 1000", "")):
        lab.apply("--yes")
        assert lab.as_ada(job) == "ran"
    lab.apply("--yes")


def test_a_default_partition_that_is_renamed_under_a_job_stays_the_default(lab):
    with lab.job() as job, lab.edited(("batch:", "main:")):
        renamed = lab.apply("--yes")["entry"]
        assert lab.as_ada("srun --immediate=30 printenv SLURM_JOB_PARTITION") == "main"
        assert [found["code"] for found in lab.json("plan")["problems"]] == ["closing"]
        assert "hand-edit" not in str(lab.json("rollback", "--yes", "--no-validate")["problems"])
        assert lab.as_ada("srun --immediate=30 printenv SLURM_JOB_PARTITION") == "batch"
        back = ("rollback", "--to", str(renamed), "--yes", "--no-validate")
        assert problem(lab.json(*back, code=2), "jobs-running")
        lab.finish(job)
    lab.assert_in_step()
