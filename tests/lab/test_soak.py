"""Half an hour of jobs, random faults and an admin's commands, on a real Slurm.

SOAK_MINUTES and SOAK_SEED change it.
"""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from hpcdeploy.base.hostlist import expand
from tests.lab.harness import Lab
from tests.lab.healing import Driver
from tests.scenarios import CLUSTER, NODES
from tests.support import needs_root

pytestmark = [needs_root, pytest.mark.soak]

MINUTES = float(os.environ.get("SOAK_MINUTES", 30))
SEED = int(os.environ.get("SOAK_SEED", 1))
BREAKING = ("gpu-lost", "gpu-ecc", "mount-lost", "disk-full")
KINDS = (*BREAKING, "gpu-xid", "gpu-hot", "gpu-slow", "slurmd-dead", "crash")
ENDS = "/var/spool/slurmctld/ends"
SOAKED = (
    CLUSTER.replace("load_test: off", "reboot: true, load_test: 5m")
    .replace("health_check: 10s", "health_check: 20s")
    .replace("SlurmdTimeout: 30", "SlurmdTimeout: 60")
    .replace(
        "  settings:\n", f"  settings:\n    JobCompType: jobcomp/filetxt\n    JobCompLoc: {ENDS}\n"
    )
)
# As a real one would, it fails on a node that is broken.
JOB = """#!/bin/sh -e
for second in $(seq $1); do
  for kind in gpu-lost gpu-ecc; do [ ! -e /var/lib/lab-faults/$kind ] || exit 1; done
  ! dmesg | grep -q Xid || exit 1
  mountpoint -q /home
  head -c 8192 /dev/zero > /tmp/soak.$$
  rm /tmp/soak.$$
  sleep 1
done
"""
# It rests now and then, so that load tests find idle nodes.
STREAM = """
while [ ! -e /tmp/enough ]; do
  if [ $(($(date +%s) % 600)) -gt 90 ] && [ $(squeue -h -u ada | wc -l) -lt 6 ]; then
    sbatch -Q --exclusive -N $(shuf -n1 -e 1 1 1 2) -D / -o /dev/null job $(shuf -n1 -i 3-20)
  fi
  sleep 3
done
"""


class Broken(NamedTuple):
    node: str
    kind: str
    # It broke between these.
    earliest: float
    latest: float


def break_nodes(cluster, dice, end):
    made = []
    while time.time() < end:
        kind = dice.choice(KINDS)
        is_incident = kind in ("mount-lost", "gpu-hot") and dice.random() < 0.4
        nodes = NODES if is_incident else [dice.choice(NODES)]
        for node in nodes:
            began = time.time()
            if kind == "crash":
                cluster.crash(node)
            else:
                cluster.fault(kind, node, code=None)
            made.append(Broken(node, kind, began, time.time()))
        time.sleep(dice.uniform(15, 60))
        for node in nodes if kind != "crash" else ():
            cluster.until(lambda node=node, kind=kind: is_mended(cluster, kind, node))
        time.sleep(dice.uniform(5, 30))
    return made


def is_mended(cluster, kind, node):
    """The node may be rebooting."""
    cluster.fault(kind, node, "--clear", code=None)
    return (
        cluster.lab.sh(node, f"[ -e /var/lib/lab-faults/{kind} ] || echo yes", code=None) == "yes"
    )


def administer(cluster, dice, end):
    commands = Counter()
    while time.time() < end:
        node = dice.choice(NODES)
        command, *arguments = dice.choice(
            [
                ("node drain", node, "--reason", "a look at the fans"),
                ("node resume", "gpu"),
                ("node resume", "gpu"),
                ("node reboot", node, "--yes", "--wait", "2m"),
                ("validate", "--only", "gpu,storage.mounted", "--drain"),
                ("apply", "--yes", "--no-validate", "--wait", "2m"),
                ("status",),
            ]
        )
        document = cluster.run(command, *arguments, code=None)
        assert "internal" not in {problem["code"] for problem in document["problems"]}
        commands[command] += 1
        time.sleep(dice.uniform(20, 50))
    return commands


def ends(lab):
    """Slurm's log has a line for each time that a job ended. The checks run jobs as ada too."""
    for line in lab.sh("head1", f"grep ' Name=job ' {ENDS}").splitlines():
        yield dict(word.split("=", 1) for word in line.split() if "=" in word)


def was_hit(job, faults):
    start, end = (
        time.mktime(time.strptime(job[key], "%Y-%m-%dT%H:%M:%S"))
        for key in ("StartTime", "EndTime")
    )
    return any(
        fault.node in expand(job["NodeList"])
        and fault.kind in (*BREAKING, "gpu-xid", "crash")
        and fault.latest >= start
        and fault.earliest <= end + 1
        for fault in faults
    )


def test_only_jobs_on_a_node_that_breaks_fail_and_every_node_ends_in_service(tmp_path):
    with Lab(tmp_path, SOAKED) as lab:
        cluster = Driver(lab)
        lab.json("apply")
        lab.as_ada("cat > job", input=JOB)
        lab.as_ada("cat > stream", input=STREAM)
        lab.sh("head1", "systemd-run -q --uid=ada --working-directory=/home/ada sh stream")
        end = time.time() + 60 * MINUTES
        with ThreadPoolExecutor() as pool:
            breaking = pool.submit(break_nodes, cluster, random.Random(SEED), end)
            administering = pool.submit(administer, cluster, random.Random(-SEED - 1), end)
            faults = breaking.result()
            commands = administering.result()
        lab.sh("head1", "touch /tmp/enough")
        time.sleep(60)
        left = cluster.reasons()
        # Holds, repeat offenders and slow GPUs wait for an admin.
        cluster.until(lambda: cluster.run("node resume", "gpu", code=None)["ok"])
        cluster.until(lambda: not lab.sh("head1", "squeue -h -u ada"))
        status = cluster.run("status", code=None)
        jobs = list(ends(lab))
        events = Counter(event["event"] for event in cluster.run("node history")["events"])
    last = {job["JobId"]: job for job in jobs}
    print("Faults:", Counter(fault.kind for fault in faults), "\nCommands:", commands)
    print("Jobs:", Counter(job["JobState"] for job in last.values()), "\nEvents:", events)
    print("Left for an admin:", left)
    print(*faults, sep="\n")
    failed = [job for job in last.values() if job["JobState"] != "COMPLETED"]
    assert [job for job in failed if not was_hit(job, faults)] == []
    assert len(last) - len(failed) > MINUTES
    assert (status["ok"], [node["state"] for node in status["nodes"]]) == (True, ["idle"] * 3)
