"""What a job may ask of its node and of the controller, and what they see for themselves first."""

import json
import socket

import pytest

from hpcdeploy.agent.schedulers import slurm_listing
from hpcdeploy.agent.watch import control, controller, health
from tests.fake.healing import health_check


def test_a_host_is_dead_if_it_says_nothing_and_alive_if_it_refuses(monkeypatch):
    monkeypatch.setattr(control, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        place = frozen.getsockname()
        assert control.is_dead(*place)
    assert not control.is_dead(*place)


def test_only_a_node_that_is_dead_and_has_no_other_job_is_set_down(monkeypatch):
    updates = []
    waiting = control.JobState("PENDING", 1, requeues=True, preempted=False, end=None, comment="")
    monkeypatch.setattr(control, "dead_among", lambda hosts: [h for h in hosts if h != "alive"])
    monkeypatch.setattr(control, "job_state", lambda job: waiting)
    monkeypatch.setattr(control, "scontrol", lambda *words: updates.append(words[1:3]))
    listed = f"9{slurm_listing.MARK}\n"
    monkeypatch.setattr(
        slurm_listing, "call", lambda words, **_: listed * ("--nodelist=shared" in words)
    )
    monkeypatch.setattr(controller, "_CREDENTIAL_SECONDS", 0)
    controller._hurry("7", ["alive", "shared", "dead"], [])
    assert updates == [("NodeName=dead", "State=DOWN"), ("JobId=7", "StartTime=now")]


@pytest.fixture
def site(fake):
    site = fake()
    site.apply()
    return site


def test_a_job_can_read_what_fails_on_its_node_and_whether_jobs_cause_it(site):
    host = site.hosts["node1"]
    host.healing.job_request = lambda: health.CHECK
    health_check(site, host, "for-job")
    host.faults |= {"gpu-ecc", "gpu-hot", "disk-full"}
    site.clock.now += 1
    health_check(site, host, "for-job")
    faults = json.loads(host.text(health.FAULTS))["faults"]
    assert {fault["check"]: (fault["breaks_jobs"], fault["by_job"]) for fault in faults} == {
        "gpu.ecc": (True, False),
        "gpu.throttle": (False, False),
        "host.disk": (True, True),
    }


def test_a_jobs_suspicion_counts_once_an_hour_and_drains_nothing(site):
    host = site.hosts["node1"]
    host.healing.job_request = lambda: health.SUSPECT

    def suspected(seconds_later):
        site.clock.now += seconds_later
        health_check(site, host, "for-job")
        return json.loads(host.text("/var/lib/health.json"))["last"]["suspected"]

    first = suspected(4000)
    assert (first > 0, suspected(60), suspected(3600) > first) == (True, first, True)
    assert {node["state"] for node in site.run("status", code=None)["nodes"]} == {"idle"}
