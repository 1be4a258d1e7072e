"""What a job may ask of its node and of the controller, and what they see for themselves first."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hpcdeploy.agent.schedulers.interface import JobFacts
from hpcdeploy.agent.users import explaining
from hpcdeploy.agent.watch import (
    control,
    controller,
    health,
    lead,
    pulse,
    record,
    restarting,
    senses,
)
from hpcdeploy.agent.watch.senses import SlurmNode
from tests.fake.healing import health_check
from tests.support import run


def test_a_host_is_dead_if_it_says_nothing_and_alive_if_it_refuses(monkeypatch):
    monkeypatch.setattr(control, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        place = frozen.getsockname()
        assert control.is_dead(*place)
    assert not control.is_dead(*place)


def test_a_slow_host_is_no_silent_one():
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        place = frozen.getsockname()
        assert senses.kernel_answers(*place)
    assert senses.kernel_answers(*place)


def test_the_controller_is_no_witness_for_itself():
    assert senses.Senses().answers({"head1": SlurmNode("127.0.0.1", 6818, "idle", "")}) == {}


def state(name, restarts, comment=""):
    return control.JobState(name, restarts, True, preempted=False, end=None, comment=comment)


def test_at_a_jobs_word_only_a_node_that_is_dead_and_has_no_other_job_is_set_down(monkeypatch):
    updates = []
    states = {"alive": "completing", "shared": "mixed", "dead": "completing", "gone": "down*"}
    nodes = {name: SlurmNode(name, 6818, own, "") for name, own in states.items()}
    monkeypatch.setattr(control, "dead_among", lambda hosts: [h for h in hosts if h != "alive"])
    monkeypatch.setattr(control, "job_state", lambda job: state("PENDING", 1))
    monkeypatch.setattr(control, "scontrol", lambda *words: updates.append(words[1:3]))
    monkeypatch.setattr(senses, "call", lambda words: updates.append(tuple(words[2:4])))
    monkeypatch.setattr(senses.Senses, "nodes", lambda *_: nodes)
    monkeypatch.setattr(senses.Senses, "jobs_on", lambda _, host: ["9"] * (host == "shared"))
    monkeypatch.setattr(senses.Senses, "log", lambda *_: None)
    monkeypatch.setattr(controller, "_CREDENTIAL_SECONDS", 0)
    controller._hurry("7", list(nodes), [])
    assert updates == [("NodeName=dead", "State=DOWN"), ("JobId=7", "StartTime=now")]


@pytest.mark.parametrize(
    ("listed", "reason", "then"),
    [
        ("mixed", "", "Not responding"),
        ("mixed", "an old reason", "Not responding"),
        ("draining", "a new fan", "a new fan : Not responding"),
        ("draining*", "a new fan : Not responding", "a new fan : Not responding"),
    ],
)
def test_a_node_that_is_set_down_keeps_the_reason_of_its_drain(listed, reason, then):
    assert SlurmNode("n1", 6818, listed, reason).reason_once_down == then


def test_a_run_that_was_cut_off_does_not_requeue_the_next_one(monkeypatch):
    done = []
    monkeypatch.setattr(control, "job_state", lambda job: state("RUNNING", 1, "mine"))
    monkeypatch.setattr(control, "scontrol", lambda *words: done.append(words[-1]) or True)
    assert (control.requeue("7", 0, ["n1"]), done) == (False, [])
    assert (control.requeue("7", 1, ["n1"]), done) == (
        True,
        ["Comment=mine hpcdeploy-restart=n1/", "7"],
    )


def test_a_run_learns_from_the_pulse_that_a_later_one_has_begun(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(pulse.time, "sleep", waits.append)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    log = str(tmp_path / "train-7.log")
    first, second = (pulse.Pulse(log, "7", number) for number in (0, 1))
    first.take_over()
    assert (first.beat(), waits) == (True, [])
    assert pulse.beat_in(subprocess.check_output(pulse.reading(log))).host == "n1"
    second.take_over()
    assert (first.beat(), second.beat(), sum(waits) > pulse.BEAT_SECONDS) == (False, True, True)
    # A user may tidy the folder, or give two jobs one log.
    pulse.Pulse(log, "8", 5).take_over()
    assert second.beat()
    second.remove()
    assert (second.beat(), list(tmp_path.iterdir())) == (True, [])


def test_a_job_whose_only_node_dies_names_it_and_gives_up_without_progress(tmp_path, monkeypatch):
    log = str(tmp_path / "train-7.log")
    monkeypatch.setattr(restarting, "own_log", lambda: log)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    codes = []
    for number in range(5):
        mark = f"{control.RESTART}=n{number - 1}/"
        monkeypatch.setattr(control, "job_state", lambda job, m=mark: state("RUNNING", 0, m))
        monkeypatch.setenv("SLURM_JOB_NODELIST", f"n{number}")
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(number))
        codes.append(restarting.ThisRun().run.code)
    *before, last = (run.ending for run in record.read(log, "7").runs)
    assert [(one.cause, one.host) for one in before] == [("node", f"n{n}") for n in range(4)]
    assert (codes, "3 restarts have brought no" in last.because) == ([None] * 4 + [1], True)


@pytest.mark.parametrize(
    ("words", "because"),
    [
        ("", "because it was cancelled"),
        ("DUE to SIGNAL Terminated ", "because it was cancelled"),
        ("DUE TO TIME LIMIT ", "because it reached its time limit"),
    ],
)
def test_the_log_tells_how_a_job_ended_that_slurm_has_forgotten(
    words, because, tmp_path, monkeypatch
):
    log = tmp_path / "train-8.log"
    log.write_text(
        f"slurmstepd-n1: error: *** JOB 8 ON n1 CANCELLED AT 2027-01-02T17:08:42 {words}***\n"
    )
    monkeypatch.setattr(explaining.logs, "log_of", lambda cluster, job: str(log))
    site = SimpleNamespace(cluster="test")
    runner = SimpleNamespace(facts=lambda job: JobFacts())
    status = explaining.as_recorded(site, "8")
    assert explaining.explanation(site, runner, "8", status).because == because
    assert explaining.as_recorded(site, "9").state == "unknown"


@pytest.mark.parametrize(("dead", "cause"), [(["b"], "node"), ([], None)])
def test_a_ranks_error_is_not_its_own_if_a_dying_host_has_ended_the_watchers(
    monkeypatch, dead, cause
):
    this = SimpleNamespace(job="9", hosts=["a", "b"], log=None, run=record.Run(0, "a,b", 0, 0, 0))
    this.record = record.Record("9", [this.run])
    monkeypatch.setattr(lead, "Nodes", lambda *_: SimpleNamespace(answer=False, tell=len))
    monkeypatch.setattr(lead, "_DYING_SECONDS", 0)
    monkeypatch.setattr(lead.control, "dead_among", lambda hosts: dead)
    orders = lead.Orders(None, True, None, False, 300, 3600)
    ending = lead._Lead("", orders, this, None, [])._behind_failure()
    assert (ending and ending.cause.cause) == cause


# A lead whose srun waits for a dead host, and so does not end with the run.
LEAD = """
import sys
from hpcdeploy.agent.watch import lead
lead._Lead.__init__ = lambda self, program, orders, this, ranks, signals: print(ranks.pid)
lead._Lead.watch = lambda self: 1
orders = lead.Orders(None, False, None, False, 300, 3600)
sys.exit(lead.main("", orders, ["sh", "-c", "trap '' TERM; exec sleep 60 >&- 2>&-"]))
"""


def test_a_run_leaves_no_srun_behind_to_cancel_the_next_runs_step():
    variables = {**os.environ, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1"}
    srun = int(run(sys.executable, "-c", LEAD, env=variables, code=1).stdout)
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(srun)) as ended:
        if not select.select([ended], [], [], 20)[0]:
            os.kill(srun, signal.SIGKILL)
            pytest.fail("It is left running")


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
