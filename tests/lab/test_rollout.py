"""Changes to a cluster with jobs on it.

Numbers are those of the reports on deploying in the pitfalls reference.
"""

import re

import pytest

from tests.lab.harness import SITE_FILES
from tests.support import changes, checks, hpcdeploy, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

NODES = ["node1", "node2", "node3"]
IDLE = dict.fromkeys(NODES, "idle")
CONF = "file:/etc/slurm/slurm.conf"
OURS = "hpcdeploy apply is changing it"
SLURMS = "systemctl show --value -p InvocationID slurmctld slurmd"


def mtus(lab):
    return [int(lab.sh(node, "ip -o link show eth0").split()[4]) for node in NODES]


def lose_mtus(lab):
    for node in NODES:
        lab.sh(node, "ip link set eth0 mtu 1500")


def test_a_costly_change_rolls_around_a_job_and_one_admin_at_a_time(small):
    lose_mtus(small)
    drain, resume = (
        f"scontrol update NodeName=node2 State={state}" for state in ("DRAIN Reason=fan", "RESUME")
    )
    with small.job("-w", "node1") as job, small.broken("head1", drain, resume):
        (change,) = small.json("plan")["changes"]
        assert (change["hosts"], change["cost"], change["drains"], change["jobs"]) == (
            NODES,
            "drain",
            NODES,
            [job],
        )
        assert "drains node[1-3]" in problem(small.apply(code=2), "confirm")["message"]

        with small.started("apply", "--yes", "--no-validate") as first:
            assert first.until("Waiting") == f"Waiting for job {job} on node1\n"
            # The idle node was the canary.
            assert mtus(small) == [1500, 1500, 9000]
            assert small.node_states() == {
                "node1": f"draining {OURS}",
                "node2": "drained fan",
                "node3": "idle",
            }
            assert (
                f"process {first.process.pid},"
                in problem(small.apply("--yes", code=1), "locked")["message"]
            )
            small.finish(job)
            assert changes(first.end(), status="done") == {"command:links": NODES}
        assert (mtus(small), small.node_states()) == ([9000] * 3, IDLE | {"node2": "drained fan"})


def test_a_canary_that_fails_its_checks_stays_drained_and_stops_the_rest(small):
    """Report 11: the link has its MTU, and the path does not."""
    lose_mtus(small)
    with small.broken("switch", "ip link set node1 mtu 1500", "ip link set node1 mtu 9000"):
        document = small.json("apply", "--yes", code=1)
    assert "stopped at node1. node1: net.mtu.path" in problem(document, "rollout")["message"]
    assert changes(document, status="blocked") == {"command:links": NODES[1:]}
    assert (mtus(small), small.node_states()) == (
        [9000, 1500, 1500],
        IDLE | {"node1": f"drained {OURS}"},
    )

    done = changes(small.apply("--yes", "--batch", "2"), status="done")
    assert done == {"command:check and resume": ["node1"], "command:links": NODES[1:]}
    assert small.node_states() == IDLE


def test_a_job_runs_throughout_adding_a_node_changing_a_partition_and_rolling_back(small):
    """Reports 1, 2, 10 and 14."""
    with small.job("-w", "node1") as job:
        with small.edited(("node[1-3]", "node[1-4]")):
            small.up()
            with small.broken("switch", "ip link set node2 down", "ip link set node2 up"):
                document = small.apply(code=1)
            assert (
                document["unreachable"],
                changes(document, status="done")["service:slurmd"],
            ) == (
                ["node2"],
                ["node1", "node3", "node4"],
            )
            assert changes(document, cost="restart")["service:slurmctld"] == ["head1"]
            assert small.as_ada("srun -w node4 id -u slurm") == "64030"
            assert set(changes(small.apply())) == {
                "block:/etc/hosts",
                "file:/etc/ssh/ssh_config.d/hpcdeploy.conf",
                "service:slurmd",
            }

            daemons = [small.sh(host, SLURMS) for host in ("head1", "node1")]
            with small.edited(
                ("max_time: 30m", "max_time: 45m"), ("nodes: [node1]", "nodes: [node4]")
            ):
                assert {change["cost"] for change in small.apply()["changes"]} == {"live"}
                assert small.sh("node3", "sinfo -h -p short -o '%l %N'") == "45:00 node4"
                small.json("rollback", "--no-validate")
            assert small.sh("node3", "sinfo -h -p short -o '%l %N'") == "30:00 node1"
            assert [small.sh(host, SLURMS) for host in ("head1", "node1")] == daemons
            small.assert_in_step()

            document = small.json("rollback", "--yes", "--to", "1")
        assert (
            document["not_undone"][-1]
            == "node4: everything stays, because the earlier file does not have the host"
        )
        assert checks(document, "skip")["env.smoke"] == ["node1"]
        assert small.node_states() == IDLE | {"node1": "mixed"}
        small.finish(job)
    small.assert_in_step()


def test_a_node_is_redefined_only_once_it_is_empty_and_comes_back_valid(small):
    """Reports 3 and 9."""
    spool = ("scheduler:\n", "scheduler:\n  settings: {SlurmdSpoolDir: /var/spool/other}\n")
    longer = ("max_time: 30m", "max_time: 45m")
    with small.job("-w", "node3") as job:
        with small.edited(spool):
            shown = hpcdeploy("plan", small.file, "--diff").stdout
        assert "drains node[1-3], to change /etc/slurm/slurm.conf" in shown
        assert f"waits for job {job}" in shown
        assert "+SlurmdSpoolDir=/var/spool/other" in shown

        with small.edited(
            ("cpus: 2,", "cpus: 2, settings: {CpuSpecList: 0},"),
            ("memory: 4GiB", "memory: 3GiB"),
            longer,
        ):
            document = small.apply("--yes", "--wait", "2s", code=1)
            assert f"job {job} on node3" in problem(document, "jobs-running")["message"]
            assert changes(document, cost="drain", status="blocked") == {CONF: ["head1"]}
            assert SITE_FILES.items() <= changes(document, status="blocked").items()
            small.finish(job)
            assert (
                SITE_FILES.items() <= changes(small.json("apply", "--yes"), status="done").items()
            )
            assert (small.sh("head1", "sinfo -h -p batch -o %m"), small.node_states()) == (
                "2918",
                IDLE,
            )
    small.apply("--yes")
    assert small.node_states() == IDLE


def test_a_partition_that_leaves_the_file_stays_closed_until_its_jobs_have_ended(small):
    state = "sinfo -h -p short -o %a"
    with small.edited(("    short: {nodes: [node1], max_time: 30m}\n", "")):
        with small.job("-p", "short") as job:
            assert problem(small.apply("--yes"), "closing")["message"].startswith(
                "The partition short is not"
            )
            assert small.sh("head1", state) == "drain"
            small.finish(job)
        small.apply("--yes")
        assert small.sh("head1", state) == ""
    small.apply("--yes")
    small.assert_in_step()


def test_while_slurm_is_silent_a_host_with_a_job_is_spared(small):
    with small.job("-w", "node2") as job:
        small.sh("head1", "systemctl stop slurmctld")
        lose_mtus(small)
        document = small.apply("--yes", code=1)
        assert "may harm jobs on node2" in problem(document, "jobs-running")["message"]
        assert mtus(small) == [9000, 1500, 9000]
        small.finish(job)
    small.apply("--yes")
    small.assert_in_step()


def test_a_node_is_retired_removed_reinstalled_and_replaced(small):
    with small.edited(("node[1-3]", "node[1-2]")):
        with small.edited(
            (
                "storage:",
                "  old: {hosts: node3, roles: [], addresses: {cluster: 10.77.0.13}}\nstorage:",
            )
        ):
            small.apply("--yes")
            assert (
                small.sh("node3", "systemctl is-active slurmd munge || true").split()
                == ["inactive"] * 2
            )
        assert list(small.node_states()) == NODES[:2]
        assert list(changes(small.apply())) == ["block:/etc/hosts"]
    small.apply()
    small.reinstall("node3")
    assert checks(small.json("apply", "--yes"), "pass")["scheduler.job"] == NODES


def test_a_slurm_that_could_not_read_the_saved_state_is_refused(small):
    unnamed = [(line, "") for line in re.findall("  version: .*\n", small.file.read_text())]
    with small.edited(*unnamed, ("scheduler:\n", "scheduler:\n  version: 21.08\n")):
        found = problem(small.apply("--yes", code=2), "slurm-upgrade")
    assert found["message"].endswith("which 21.08 cannot read.")
    assert found["remedy"].startswith("Slurm cannot go back")
