"""Changes that would harm jobs, on simulated hosts."""

import pytest

from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.agent.probe.command import Output
from tests.fake.site import CLUSTER
from tests.support import changes, problem

NODES = ["node1", "node2", "node3"]
LINKS = "command:links"


@pytest.fixture(params=["slurm", "pbs", "gridengine"])
def site(request, fake):
    """Every node needs a change that no job survives."""
    site = fake(CLUSTER.replace("kind: slurm", f"kind: {request.param}")).deployed()
    for name in NODES:
        site.hosts[name].remove(LINKS)
    return site


def test_each_node_is_drained_changed_and_resumed_and_the_busy_one_goes_last(site):
    site.scheduler.start_job("node1", seconds=3600)
    site.apply("--yes")
    steps = [step for step in site.log if step[1] in ("drain", LINKS, "resume")]
    assert steps == [
        (name, step) for name in ("node2", "node3", "node1") for step in ("drain", LINKS, "resume")
    ]
    assert site.under_jobs == []


def test_a_reason_of_the_admins_outlasts_the_rollout(site):
    site.scheduler.drain("node2", "fan")
    site.apply("--yes")
    assert site.scheduler.reasons() == {"node2": "fan"}


def test_so_does_that_of_a_node_that_is_only_down(fake):
    site = fake().deployed()
    site.hosts["node3"].remove(LINKS)
    site.scheduler.nodes["node3"].reason = "new board on order"
    site.scheduler.nodes["node3"].down = True
    site.apply("--yes")
    assert site.scheduler.reasons() == {"node3": "new board on order"}


def test_a_failed_canary_stops_the_rest_and_the_next_run_resumes_it(site):
    site.hosts["node1"].failing[LINKS] = "no such link"
    assert (
        "Still drained: node1." in problem(site.apply("--yes", code=1), "left-drained")["message"]
    )
    assert {host for host, step in site.log if step == "drain"} == {"node1"}
    site.hosts["node1"].failing.clear()
    assert changes(site.apply("--yes"), component="scheduler") == {
        "command:check and resume": ["node1"]
    }
    assert site.scheduler.reasons() == {}


def test_a_wait_that_is_over_changes_nothing_under_the_job(site):
    site.scheduler.start_job("node1")
    assert (
        "job 1 on node1"
        in problem(site.apply("--yes", "--wait", "1h", code=1), "jobs-running")["message"]
    )
    assert site.under_jobs == []


GPUS = """\
version: 1
name: test
os: ubuntu-24.04
nodes:
  gpu: {hosts: "gpu[1-5]", roles: [%s], gpus: {model: l40s, count: 2}}
nvidia: {driver: "570"}
"""
REBOOT = "command:reboot for the NVIDIA driver"
HEAD = "  head: {hosts: head1, roles: [controller, compute], cpus: 1}\nscheduler: {}\nnvidia"


@pytest.fixture(params=[GPUS % "compute", (GPUS % "login").replace("nvidia", HEAD)])
def unscheduled(request, fake):
    """Hosts that no scheduler has, and that are to reboot."""
    site = fake(request.param).deployed()
    for number in range(1, 6):
        site.hosts[f"gpu{number}"].remove(REBOOT)
    return site


@pytest.mark.parametrize(("failing", "rebooted"), [("gpu1", []), ("gpu2", ["gpu1", "gpu3"])])
def test_hosts_outside_a_scheduler_reboot_canary_first_and_in_batches(
    unscheduled, failing, rebooted
):
    unscheduled.hosts[failing].failing[REBOOT] = "it did not come back"
    unscheduled.apply("--yes", "--batch", "2", code=1)
    assert [host for host, step in unscheduled.log if step == REBOOT] == rebooted


def test_work_on_the_gpus_of_such_a_host_is_waited_for(unscheduled):
    unscheduled.hosts["gpu1"].outputs["--query-compute-apps"] = Output(0, "4711\n", "")
    document = unscheduled.apply("--yes", "--wait", "1h", code=1)
    assert "the GPU process 4711 on gpu1" in problem(document, "jobs-running")["message"]
    assert ("gpu1", REBOOT) not in unscheduled.log


def test_a_retired_node_loses_nothing_until_it_is_empty(fake):
    site = fake().deployed()
    site.scheduler.start_job("node3", seconds=3600)
    retired = "  old: {hosts: node3, roles: [], addresses: {cluster: 192.0.2.13}}\nusers:"
    site.edit(("node[1-3]", "node[1-2]"), ("users:", retired))
    document = site.apply("--yes")
    assert ("node3", "command:remove service:slurmd") in site.log
    assert site.under_jobs == []
    assert document["problems"] == []


def test_a_daemon_that_cannot_be_stopped_stops_the_rollout(fake):
    site = fake().deployed()
    site.edit(("cpus: 2", "cpus: 4"))
    site.hosts["node2"].outputs["systemctl stop slurmd"] = Output(1, "", "Job canceled.")
    document = site.apply("--yes", code=1)
    assert "slurmd cannot be stopped on node2" in problem(document, "rollout")["message"]
    assert ("head1", "service:slurmctld") not in site.log


def test_drift_is_not_put_right_while_a_partition_made_by_hand_has_jobs(fake):
    site = fake().deployed()
    site.scheduler.start_job("node1", partition="urgent")
    site.hosts["head1"].outputs["made by hand"] = Output(
        1, GuardAnswer(outdated=True).printed(), ""
    )
    assert "partition urgent" in problem(site.apply("--yes", code=1), "jobs-running")["message"]
    assert ("head1", "service:slurmctld") not in site.log
