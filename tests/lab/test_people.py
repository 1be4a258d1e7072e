"""A site's people and their jobs, under Slurm with accounts. The tests run in order."""

import json
import re
import shlex

import pytest

from tests.lab.harness import Lab, on_slurm
from tests.support import checks, hpcdeploy, needs_root, problem, run

pytestmark = [needs_root, pytest.mark.slow]

FILE = on_slurm("""\
version: 1
name: people
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  gpu:
    hosts: node[1-2]
    addresses: {cluster: 10.77.0.10 + n}
    cpus: {sockets: 2, cores: 2, threads: 1}
    memory: 4GiB
    gpus: {model: l40s, count: 2}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
software: {prefix: /apps/hpcdeploy}
groups:
  vision: {gid: 3001, folder: /home/projects/vision}
users:
  ada: {uid: 2001, groups: [vision, video], account: vision, full_name: Ada L}
  boss: {uid: 2002, sudo: true, account: vision, ssh_keys: KEY}
  lin: {uid: 2003, account: vision, max_jobs: 1}
scheduler:
  health_check: 30s
  accounts: {vision: {gpu_hours: 1000}}
  partitions:
    batch: {default: true}
environments:
  torch: {packages: [pytorch], cuda: none}
extras:
  site:
    nodes: gpu
    folders: {/srv/data: {group: vision, mode: 0750}}
    files: {/etc/ssh/sshd_config.d/site.conf: {source: site.conf, validate: /usr/sbin/sshd -tf %s, reload: ssh}}
    checks: {data: test -d /srv/data}
checks:
  host.cpus: {skip: the lab has fewer}
  scheduler.resources: {skip: the lab has fewer}
""")
SUM = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("sum", int(total), flush=True)
"""
CHECKPOINTING = """
import pathlib, signal, sys, time
saved = pathlib.Path("checkpoint")
if saved.exists():
    sys.exit(print("going on from", saved.read_text()))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(saved.write_text("step 7") and 0))
time.sleep(600)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    (folder / "site.conf").write_text("MaxAuthTries 9\n")
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    with Lab(
        folder, FILE.replace("KEY", json.dumps((folder / "key.pub").read_text().strip()))
    ) as lab:
        lab.applied = lab.json("apply")
        lab.sh("head1", "umask 077; cat > /root/key", input=(folder / "key").read_text())
        yield lab


def as_user(lab, user, script, **options):
    return lab.sh("head1", f"su - {user} -c {shlex.quote(script)}", **options)


def submit(lab, *words, user="ada"):
    command = shlex.join(["hpcdeploy", "submit", "--json", "--env", "torch", *words])
    return json.loads(as_user(lab, user, command, code=None))


def why(lab, job, user="ada"):
    return json.loads(as_user(lab, user, f"hpcdeploy job why {job['job_id']} --json"))


def test_a_user_reaches_only_a_node_where_they_have_a_job_and_admins_reach_all(lab):
    assert "site.data" in checks(lab.applied, "pass")
    assert "no active jobs" in lab.as_ada("ssh -o BatchMode=yes node1 true 2>&1", code=255)
    with lab.job("-N", "2"):
        assert (
            lab.as_ada("ssh -o BatchMode=yes node1 ssh -o BatchMode=yes node2 hostname") == "node2"
        )
        as_user(lab, "lin", "ssh -o BatchMode=yes node1 true", code=255)
    assert lab.sh("head1", "ssh -i /root/key -o BatchMode=yes boss@node2 sudo id -un") == "root"


def test_a_job_gets_its_gpus_share_of_cpus_and_memory(lab):
    shown = lab.as_ada(
        "srun --gpus=2 sh -c 'sleep 3; scontrol show job $SLURM_JOB_ID; echo =$ROCR_VISIBLE_DEVICES='"
    )
    assert ("TRES=cpu=4,mem=3888M" in shown, shown[-2:]) == (True, "==")


def test_a_torchrun_script_runs_unchanged_on_two_nodes(lab):
    lab.as_ada("cat > sum.py", input=SUM)
    job = submit(
        lab,
        "--nodes",
        "2",
        "--gpus",
        "2",
        "--wait",
        "--",
        "torchrun",
        "--nproc_per_node",
        "2",
        "sum.py",
    )
    assert lab.as_ada(f"hpcdeploy job logs {job['job_id']}").count("sum 4") == 4


@pytest.mark.parametrize(
    ("script", "cause", "words"),
    [
        ("[ $RANK = 1 ] || exec sleep 60; echo bad batch; exit 3", "rank", "rank 1 on node2"),
        ("ulimit -v 500000; python -c 'bytearray(2**31)'", "memory", "RAM"),
        ("echo torch.OutOfMemoryError: CUDA out of memory.; exit 1", "cuda-memory", "GPU"),
        ("echo Watchdog caught collective operation timeout; exit 134", "nccl-timeout", "NCCL"),
        ("scancel $SLURM_JOB_ID; sleep 60", "cancelled", "cancelled"),
    ],
)
def test_job_why_names_the_cause_of_a_death(lab, script, cause, words):
    job = submit(lab, "--nodes", "2", "--wait", "--", "sh", "-c", script)
    said = why(lab, job)
    assert (job["cause"], said["cause"], words in said["message"]) == (cause, cause, True)
    assert cause != "rank" or "bad batch" in said["remedy"]


def test_a_fault_of_its_node_is_not_blamed_on_the_job(lab):
    job = submit(
        lab,
        "--hosts",
        "node1",
        "--",
        "sh",
        "-c",
        "touch up; until [ -e die ]; do sleep 1; done; exit 1",
    )
    lab.wait_until("head1", "test -e /home/ada/up")
    with lab.broken("node1", "rmdir /srv/data", "install -d -m 750 -g vision /srv/data"):
        lab.as_ada(f"touch die; hpcdeploy job wait {job['job_id']}", code=1)
        said = why(lab, job)
        assert (said["cause"], "node1: site.data" in said["message"]) == ("node", True)
    lab.wait_until("head1", '[ -z "$(sinfo -hR)" ]')


def test_a_time_limit_kills_one_job_and_requeues_another_which_goes_on(lab):
    lab.as_ada("cat > train.py", input=CHECKPOINTING)
    plain = submit(lab, "--time", "1m", "--", "sleep", "600")
    job = submit(lab, "--time", "2m", "--requeue", "--", "python", "train.py")
    after = submit(lab, "--after", job["job_id"], "--", "cat", "checkpoint")
    assert why(lab, after)["cause"] == "dependency"
    lab.wait_until("head1", "test -e /home/ada/checkpoint")
    assert lab.as_ada(f"hpcdeploy job logs -f {after['job_id']}").endswith("step 7")
    assert "going on from step 7" in lab.as_ada(f"hpcdeploy job logs {job['job_id']}")
    lab.as_ada(f"hpcdeploy job wait {plain['job_id']}", code=None)
    assert why(lab, plain)["cause"] == "time"


def test_job_why_names_what_a_job_waits_for(lab):
    jobs = [submit(lab, "--cpus", "1", "--", "sleep", "600", user="lin") for _ in range(2)]
    wide = submit(lab, "--nodes", "2", "--", "true")
    lab.wait_until("head1", "squeue -h -o %r | grep -c 'Assoc\\|Resources' | grep -qx 2")
    limited = why(lab, jobs[1], "lin")
    assert "your own limit in vision on running jobs (1)" in limited["message"]
    assert why(lab, wide)["cause"] == "resources"
    listed = json.loads(as_user(lab, "lin", "hpcdeploy job list --json"))["jobs"]
    assert sorted(job["state"] for job in listed) == ["queued", "running"]
    lab.sh("head1", "scancel -u lin; scancel -u ada")


def test_a_terminal_on_a_node_has_the_environment(lab):
    line = "hpcdeploy submit --env torch --interactive --gpus 1 -- sh -c 'tty; command -v python'"
    shown = lab.as_ada(f"script -qec {shlex.quote(line)} /dev/null")
    assert ("/dev/pts/" in shown, "/apps/hpcdeploy/" in shown) == (True, True)


def test_usage_adds_up_the_jobs(lab):
    by_user = {row["name"]: row for row in lab.json("usage")["usage"]}
    assert by_user["ada"]["gpu_hours"] > 0 == by_user["lin"]["gpu_hours"]
    jobs = {row["name"]: row["jobs"] for row in lab.json("usage", "--by", "account")["usage"]}
    people = sum(row["jobs"] for name, row in by_user.items() if name in ("ada", "boss", "lin"))
    assert sum(jobs.values()) == sum(row["jobs"] for row in by_user.values())
    assert jobs["vision"] == people
    assert hpcdeploy("usage", lab.file, "--csv").stdout.startswith("user,jobs,gpu_hours")


def test_a_renamed_partition_closes_and_goes_once_its_job_has_ended(lab):
    partitions = "sinfo -h -o '%R %a'"
    with lab.job() as job:
        lab.file.write_text(lab.file.read_text().replace("batch:", "train:"))
        assert problem(lab.apply(), "closing")["severity"] == "warning"
        assert lab.sh("head1", partitions).splitlines() == ["train up", "batch drain"]
        lab.finish(job)
    lab.apply()
    assert lab.sh("head1", partitions) == "train up"


def test_a_file_that_its_command_refuses_is_not_installed(lab):
    source = lab.file.with_name("site.conf")
    source.write_text("MaxAuthTries many\n")
    assert "+MaxAuthTries many" in lab.json("plan")["changes"][0]["diff"]
    lab.apply(code=1)
    assert lab.sh("node1", "cat /etc/ssh/sshd_config.d/site.conf") == "MaxAuthTries 9"
    source.write_text("MaxAuthTries 9\n")


def test_what_was_granted_is_taken_back_whatever_a_user_does_to_their_home(lab):
    as_user(lab, "lin", "chmod 500 .ssh")
    text = lab.file.read_text().replace("[vision, video]", "[vision]").replace("sudo: true, ", "")
    lab.file.write_text(re.sub(r', ssh_keys: "[^"]*"', "", text))
    lab.apply("--yes")
    assert lab.sh("node1", "id -nG ada") == "ada vision"
    lab.sh("node1", "sudo -l -U boss /bin/sh", code=1)
    lab.sh(
        "head1",
        "ssh -i /root/key -o BatchMode=yes -o StrictHostKeyChecking=no boss@head1 true",
        code=255,
    )
    job = submit(lab, "--", "sleep", "600", user="lin")
    lab.file.write_text(re.sub(r"  lin: .*\n", "", lab.file.read_text()))
    assert f"job {job['job_id']}" in "".join(lab.apply("--yes")["consequences"])
    lab.sh(
        "head1",
        "setpriv --reuid 2003 --regid 2003 --clear-groups sbatch -D /tmp --wrap true",
        code=1,
    )
    lab.sh("head1", "scancel -u lin")


def test_a_new_node_joins_with_one_apply_and_the_history_says_so(lab):
    lab.file.write_text(lab.file.read_text().replace("node[1-2]", "node[1-3]"))
    lab.up()
    assert "node3" in checks(lab.json("apply", "--yes"), "pass")["scheduler.job"]
    assert lab.sh("node3", "stat -c '%G %a' /home/projects/vision") == "vision 2770"
    last = lab.json("history", "--since", "1h")["entries"][-1]
    assert last["summary"] == ["added node3"]
    assert "+    hosts: node[1-3]" in lab.json("history", "--diff", str(last["id"]))["diff"]
