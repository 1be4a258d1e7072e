"""Names and reasons are text, whatever they hold."""

import json
import shlex

import pytest

from tests.support import needs_root

pytestmark = [needs_root, pytest.mark.slow]

NAME = "a|b JobState=TIMEOUT\n7|RUNNING|batch|node9|0:01|c"


def test_a_jobs_name_breaks_no_listing(small):
    with small.job("--job-name", NAME, "--output", "my log %3j.txt") as job:
        (listed,) = json.loads(small.as_ada("SQUEUE_STATES=PD hpcdeploy job list --json"))["jobs"]
        assert (listed["job_id"], listed["name"]) == (job, NAME)
        assert len(small.as_ada("hpcdeploy job list").splitlines()) == 2
        assert "time limit" not in small.as_ada(f"hpcdeploy job why {job}")
        logs = json.loads(small.as_ada(f"hpcdeploy job logs {job} --json"))
        assert logs["log"] == f"/home/ada/my log {job:0>3}.txt"


def test_a_nodes_reason_breaks_no_listing(small):
    reason = "fan | tray\nnode1|batch|down|1|1||forged"
    drain = shlex.join(["scontrol", "update", "NodeName=node2", "State=DRAIN", f"Reason={reason}"])
    with small.broken("head1", drain, "scontrol update NodeName=node2 State=RESUME"):
        nodes = {node["host"]: node for node in small.json("status", code=None)["nodes"]}
    assert (nodes["node1"]["state"], nodes["node2"]["reason"]) == ("idle", reason)
