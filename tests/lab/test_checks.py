"""Each check is shown a real fault, and must pin it on the right hosts."""

import shlex

import pytest

from tests.support import checks, finding, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]


def test_a_healthy_lab_passes_strictly_with_a_job_in_every_partition(small):
    document = small.json("validate", "--strict")
    jobs = {
        check["message"]: check["hosts"]
        for check in document["checks"]
        if check["id"] == "scheduler.job"
    }
    assert jobs == {
        "A job of ada ran in batch.": ["node1", "node2", "node3"],
        "A job of ada ran in short.": ["node1"],
    }


def test_a_healthy_lab_gives_no_warning_in_20_runs(small):
    for _ in range(20):
        assert checks(small.json("validate", "--strict"), "pass")["net.mtu.path"] == [
            "head1",
            "node1",
            "node2",
            "node3",
        ]


def test_a_stopped_munge_is_pinned_and_drained_with_the_reason(small):
    mend = "systemctl start munge; scontrol update NodeName=node2 State=RESUME"
    with small.broken("node2", "systemctl stop munge", mend):
        document = small.json("validate", "--only", "scheduler", "--drain", code=1)
        reasons = small.sh("head1", "sinfo -h -R -o '%N %E'")
    assert checks(document, "fail") == {"scheduler.munge": ["node2"]}
    assert checks(document, "skip")["scheduler.job"] == document["drained"] == ["node2"]
    assert reasons.startswith("node2 scheduler.munge (hpcdeploy): munge fails")
    small.wait_until("head1", '[ "$(sinfo -h -p batch -o %T)" = idle ]')


def test_a_munge_that_runs_on_another_key_than_its_file_has(small):
    swap = (
        "cd /etc/munge; mv munge.key kept; mungekey; chown munge munge.key; "
        "systemctl restart munge; mv kept munge.key"
    )
    with small.broken("node3", swap, "systemctl restart munge"):
        found = finding(
            small.json("validate", "--only", "scheduler.munge", code=1), "scheduler.munge"
        )
    assert (found["hosts"], found["message"]) == (["node3"], "munge fails: Invalid credential.")


def test_a_mistake_in_the_file_drains_nothing(small):
    with small.edited(("memory: 4GiB", "memory: 100TiB")):
        document = small.json("validate", "--only", "host.memory", "--drain", code=1)
    assert document["drained"] == []
    assert "every node" in problem(document, "not-drained")["message"]


def test_storage_that_hangs_is_not_shared_or_is_read_only(small):
    # A FUSE mount whose server never answers. It ends with the process that holds its device.
    hang = (
        "exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 hung "
        "/apps; exec sleep 999"
    )
    with (
        small.broken(
            "node1", f"systemd-run -u hang sh -c '{hang}'", "systemctl stop hang; umount -l /apps"
        ),
        small.broken(
            "node2",
            "mount -t tmpfs -o mode=777 local /home; mkdir -m 777 /home/ada",
            "umount /home",
        ),
        small.broken("node3", "mount -o remount,bind,ro /home", "mount -o remount,bind,rw /home"),
    ):
        document = small.json("validate", "--only", "storage", code=1)
    failed = {
        "storage.mounted": ["node1"],
        "storage.shared": ["node2"],
        "storage.writable": ["node3"],
    }
    assert checks(document, "fail") == failed
    assert "/apps hangs" in finding(document, "storage.mounted")["message"]
    assert small.sh("head1", "find /home /apps -maxdepth 2 -name '.hpcdeploy-check*'") == ""


def test_a_small_dev_shm_and_a_wrong_clock(small):
    # Lab hosts share this machine's clock, so the probe's Python is given a wrong one.
    skewed = "import time; real = time.time; time.time = lambda: real() + 400"
    # It drops -I and -S, which would keep Python from reading sitecustomize.
    python = '#!/bin/sh\nshift 2; PYTHONPATH=/root exec real-python3 "$@"'
    wrap = (
        f"echo '{skewed}' > /root/sitecustomize.py; cd /usr/bin; mv python3 real-python3; "
        f"echo '{python}' > python3; chmod +x python3"
    )
    with (
        small.broken("node1", wrap, "mv /usr/bin/real-python3 /usr/bin/python3"),
        small.broken("node3", "mount -t tmpfs -o size=64m small /dev/shm", "umount /dev/shm"),
    ):
        document = small.json("validate", "--only", "host.clock,scheduler.shm", code=1)
    assert (checks(document, "fail"), checks(document, "warn")) == (
        {"host.clock": ["node1"]},
        {"scheduler.shm": ["node3"]},
    )


def test_no_load_is_put_on_a_node_with_a_job_and_a_drained_one_is_still_tested(small):
    small.as_ada("sbatch -w node1 -o /dev/null --wrap 'sleep 600'")
    drain = "scontrol update NodeName=node3 State=DRAIN Reason=repaired"
    with small.broken(
        "head1", drain, "scancel -u ada; scontrol update NodeName=node3 State=RESUME"
    ):
        small.wait_until("head1", "squeue -h -t RUNNING | grep -q node1")
        document = small.json(
            "validate", "--only", "net.bandwidth,host.memory.bandwidth", "--level", "full"
        )
    assert checks(document, "skip") == {
        "net.bandwidth": ["node1"],
        "host.memory.bandwidth": ["node1"],
    }
    assert checks(document, "pass")["host.memory.bandwidth"] == ["node2", "node3"]
    small.wait_until("head1", '[ "$(sinfo -h -p batch -o %T)" = idle ]')


def test_a_job_that_slurm_refuses_is_skipped_and_blames_no_node(small):
    with small.broken(
        "head1",
        "scontrol update PartitionName=batch State=DRAIN",
        "scontrol update PartitionName=batch State=UP",
    ):
        document = small.json("validate", "--only", "host.memory.bandwidth", "--limit", "node2")
    assert checks(document, "skip") == {"host.memory.bandwidth": ["node2"]}


def test_the_installed_health_check_drains_its_own_node(small):
    with small.edited(("health_check: off", "health_check: 5s")):
        small.apply()
        assert "PASS storage.mounted /home" in small.sh("node1", "/etc/slurm/health-check")
        with small.broken("node2", "ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000"):
            small.wait_until("head1", "sinfo -h -R | grep -q node2")
            reasons = small.sh("head1", "sinfo -h -R -o '%N %E'")
        small.wait_until("head1", '[ -z "$(sinfo -h -R)" ]')
    small.json("apply", "--no-validate", "--yes")
    assert reasons == "node2 net.mtu.link (hpcdeploy): eth0 on cluster has MTU 1500, not 9000."
    small.sh("node2", "! scontrol show config | grep health-check")


def test_a_node_that_is_not_idle_is_named_as_untested(small):
    state = "scontrol update NodeName=node2 State="
    with small.broken("head1", f"{state}DRAIN Reason=fan", f"{state}RESUME"):
        document = small.json("validate", "--only", "scheduler.job")
    assert checks(document, "skip") == {"scheduler.job": ["node2"]}
    small.wait_until("head1", '[ "$(sinfo -h -p batch -o %T)" = idle ]')


def test_a_node_that_cannot_start_jobs(small):
    # Slurm still has the node as idle, so only a real job shows it.
    with small.broken("node2", "chmod o-x /usr/bin/dash", "chmod o+x /usr/bin/dash"):
        document = small.json("validate", "--only", "scheduler.job", code=1)
    assert checks(document, "fail") == {"scheduler.job": ["node2"]}


def test_jobs_that_wait_behind_that_of_a_dead_node_do_not_fail_their_hosts(small):
    # The dead node's job is queued first, and with no backfill nothing passes it.
    late = """case "$*" in *--nodelist=node[23]" "*) sleep 3;; esac; exec /usr/bin/srun "$@\""""
    srun = "/usr/local/bin/srun"
    wrap = f"printf '#!/bin/sh\\n%s\\n' {shlex.quote(late)} > {srun}; chmod 755 {srun}"
    with small.edited(("scheduler:\n", "scheduler:\n  settings: {SchedulerType: sched/builtin}\n")):
        small.apply("--yes")
        with (
            small.broken("head1", wrap, f"rm {srun}"),
            small.broken("node1", "systemctl stop slurmd", "systemctl start slurmd"),
        ):
            document = small.json("validate", "--only", "scheduler.job", code=1)
    small.apply("--yes")
    small.wait_until("head1", '[ "$(sinfo -h -p batch -o %T)" = idle ]')
    assert checks(document, "fail") == {"scheduler.job": ["node1"]}
    assert checks(document, "pass")["scheduler.job"] == ["node2", "node3"]


def test_a_stopped_controller_fails_and_the_job_that_could_not_run_is_skipped(small):
    with small.broken("head1", "systemctl stop slurmctld", "systemctl start slurmctld"):
        document = small.json("validate", "--only", "scheduler", "--limit", "node2", code=1)
    assert checks(document, "fail") == {"scheduler.nodes": ["head1"]}
    assert checks(document, "skip")["scheduler.job"] == ["node2"]
    small.wait_until("head1", '[ "$(sinfo -h -p batch -o %T)" = idle ]')


def test_hardware_and_users_that_differ_from_the_file(small):
    more = "cpus: 4096, memory: 100TiB, gpus: {model: t4}, os: debian-12"
    with small.edited(("cpus: 2, memory: 4GiB", more), ("uid: 2001", "uid: 2009")):
        document = small.json("validate", "--only", "host,gpu", "--limit", "node1", code=1)
    assert checks(document, "fail").keys() == {
        "host.os",
        "host.cpus",
        "host.memory",
        "host.users",
        "gpu.count",
        "gpu.driver",
    }


def test_storage_that_is_not_there(small):
    with small.edited(
        ("storage:\n", "storage:\n  data: {kind: external, path: /data, nodes: node3}\n")
    ):
        assert checks(small.json("validate", "--only", "storage", code=1), "fail") == {
            "storage.mounted": ["node3"]
        }


def test_a_skipped_check_gives_its_reason_and_fails_only_when_strict(small):
    with small.edited(("users:", "checks: {net.mtu.path: {skip: ICMP is filtered}}\nusers:")):
        assert (
            finding(small.json("validate", "--only", "net"), "net.mtu.path", "skip")["message"]
            == "ICMP is filtered"
        )
        small.json("validate", "--only", "net", "--strict", code=1)
