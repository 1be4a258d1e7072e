"""What the controller makes of reports, reasons and commands."""

from dataclasses import replace

import pytest

from hpcdeploy.agent.healing import load_tests, reasons, record
from hpcdeploy.agent.healing.decide import Situation, decide
from hpcdeploy.agent.healing.observations import Checked, Claimed, NodeReport, ResumeAsked
from hpcdeploy.agent.healing.record import Fault, Load, Record
from hpcdeploy.agent.healing.rules import Rules
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.schedulers.slurm import read_nodes
from hpcdeploy.spec.models.scheduler import Healing

RULES = Rules("n[1-6]", interval=300, max_out=1, load_tested="n[1-6]", load_interval=86400)
NAMES = [f"n{number}" for number in range(1, 7)]
ECC = Fault("gpu.ecc", "Bad memory.", cure=Cure.REBOOT)
HEAT = Fault("gpu.throttle", "Hot.", Harm.SLOWS_JOBS)
DAY = 86400


def listed(state="idle", reason="none", partition="p"):
    return read_nodes(f"n|{partition}|{state}|1|1||{reason}")["n"]


class Cluster:
    """Six nodes, whose scheduler does as it is told."""

    def __init__(self, **rules):
        self.rules = replace(RULES, **rules)
        self.nodes = dict.fromkeys(NAMES, listed())
        self.records = {}
        self.now = 1e9
        self.boot = "first"

    def step(self, *observations, after=300, run_is_alive=False, **reports):
        self.now += after
        situation = Situation(self.now, self.nodes, reports, run_is_alive)
        by = "ada" if observations else "health check"
        decision = decide(self.rules, self.records, situation, observations, by)
        self.records = record.loads(record.dumps(decision.records))
        for name, reason in {**dict.fromkeys(decision.resumes, ""), **decision.drains}.items():
            self.nodes[name] = listed("drained", reason) if reason else listed()
            self.records[name].shown = reason
        return decision

    def report(self, names, *failed, after=300, load=None, **options):
        passed = tuple({"gpu.ecc", "gpu.throttle"} - {fault.check for fault in failed})
        report = NodeReport(self.now + after, self.boot, "kind", passed, failed, load=load)
        return self.step(after=after, **options, **dict.fromkeys(names, report))

    @property
    def out(self):
        return {name: node.reason for name, node in self.nodes.items() if node.reason}


@pytest.mark.parametrize(("given", "nodes", "most"), [("10%", 6, 1), ("10%", 69, 6), ("4", 6, 4)])
def test_the_brake_allows_a_share_and_at_least_one(given, nodes, most):
    assert Healing(max_out=given).most_nodes(nodes) == most


@pytest.mark.parametrize(
    ("harm", "out"), [(Harm.BREAKS_JOBS, 6), (Harm.SLOWS_JOBS, 1), (Harm.UNSURE, 1)]
)
def test_only_a_fault_that_breaks_jobs_passes_the_brake(harm, out):
    cluster = Cluster()
    events = cluster.report(NAMES, replace(ECC, harm=harm)).events
    assert len(cluster.out) == out
    assert sum(event.event == "held" for event in events) == 6 - out


def test_a_fault_that_the_brake_held_is_told_once_and_drained_when_there_is_room():
    cluster = Cluster()
    cluster.report(["n1", "n2"], HEAT)
    assert cluster.report(["n1", "n2"], HEAT).events == []
    cluster.report(["n1"])
    assert list(cluster.out) == ["n2"]


def test_broken_nodes_take_none_of_the_room_of_slow_ones():
    cluster = Cluster()
    cluster.report(["n1"], ECC)
    cluster.report(["n2"], HEAT)
    assert list(cluster.out) == ["n1", "n2"]


def test_an_incident_has_no_reboots_and_no_repeat_offenders():
    cluster = Cluster(reboot=True, max_out=6)
    for _ in range(4):
        cluster.report(["n1"], ECC, after=1000)
        cluster.report(["n2", "n3"], ECC, after=15)
        assert cluster.report(NAMES[:3], ECC).orders == {}
        events = cluster.report(NAMES).events
        assert (cluster.out, len({event.incident for event in events} - {None})) == ({}, 1)


@pytest.mark.parametrize(
    ("fault", "days", "is_offender"),
    [
        (ECC, 3, True),
        (ECC, 4, False),
        (replace(ECC, cure=Cure.CLEANUP), 0, False),
        (replace(ECC, excused=True), 0, False),
    ],
)
def test_a_third_outage_of_its_own_in_a_week_keeps_a_node_out(fault, days, is_offender):
    cluster = Cluster()
    for _ in range(3):
        cluster.report(["n1"], fault, after=days * DAY + 300)
        cluster.report(["n1"])
    assert cluster.out.get("n1", "").startswith("repeat offender") is is_offender


def test_faults_that_overlap_are_one_outage():
    cluster = Cluster()
    for failed in ([ECC], [ECC, HEAT], [HEAT], []):
        cluster.report(["n1"], *failed)
    assert len(cluster.records["n1"].strikes) == 1


@pytest.mark.parametrize(
    ("rules", "fault", "options", "orders"),
    [
        ({"reboot": True}, ECC, {}, {"n1": "reboot"}),
        ({"reboot": True, "max_out": 2}, ECC, {}, {"n1": "reboot", "n2": "reboot"}),
        ({"reboot": True, "never_rebooted": "n1"}, ECC, {}, {"n2": "reboot"}),
        ({}, ECC, {}, {}),
        ({"reboot": True}, replace(ECC, cure=Cure.PERSON), {}, {}),
        ({"reboot": True}, ECC, {"run_is_alive": True}, {}),
    ],
)
def test_a_reboot_is_ordered_only_where_it_is_allowed_and_may_help(rules, fault, options, orders):
    cluster = Cluster(**rules)
    assert cluster.report(["n1", "n2"], fault).orders == {}
    assert cluster.report(["n1", "n2"], fault, **options).orders == orders


def test_a_fault_gets_one_reboot_and_a_rollout_waits_for_it():
    cluster = Cluster(reboot=True)
    cluster.report(["n1"], ECC)
    cluster.report(["n1"], ECC)
    assert cluster.step(Claimed("n1", "apply")).records["n1"].claim.work == "healing"
    cluster.boot = "second"
    assert [cluster.report(["n1"], ECC).orders for _ in range(3)] == [{}] * 3
    assert cluster.step(Claimed("n1", "apply")).records["n1"].claim.work == "apply"


def test_what_a_peer_found_is_closed_by_no_check_of_the_nodes_own():
    cluster = Cluster()
    slow = Fault("net.rdma.writes", "Slow.", Harm.SLOWS_JOBS)
    cluster.step(*(Checked(name, cluster.now, failed=(slow,)) for name in ("n1", "n2")))
    cluster.report(NAMES)
    cluster.step(ResumeAsked("n1", cluster.now))
    assert list(cluster.out) == ["n1", "n2"]
    cluster.step(Checked("n1", cluster.now, passed=(slow.check,)))
    events = cluster.step(ResumeAsked("n2", cluster.now, force=True)).events
    assert (cluster.out, [event.event for event in events]) == ({}, ["waived", "resumed"])


def test_a_pass_from_before_the_fault_closes_nothing():
    cluster = Cluster()
    began = cluster.now
    cluster.report(["n1"], ECC)
    cluster.step(Checked("n1", began, passed=("gpu.ecc",)), ResumeAsked("n1", began))
    assert list(cluster.out) == ["n1"]


@pytest.mark.parametrize(
    ("state", "reason", "returns"),
    [
        # As releases 0.2.0 and 0.1.0 left them.
        ("drained", "gpu.ecc (hpcdeploy): Bad memory.", True),
        ("drained", "hpcdeploy: gpu.ecc: Bad memory.", True),
        ("drained", "gpu.ecc (hpcdeploy): Bad memory. : Not responding", True),
        ("drained", "net.rdma (hpcdeploy): RDMA writes are slow.", False),
        ("drained", "nccl.allreduce.node (hpcdeploy): No node can test it alone.", False),
        ("drained", "repeat offender (hpcdeploy): 3 faults in a week.", False),
        ("drained", "hpcdeploy apply is changing it", False),
        ("down", "Node unexpectedly rebooted", True),
        ("drained", "Kill task failed (JobId=7 StepId=0)", True),
        ("draining", "Kill task failed", False),
        ("down*", "Not responding", False),
        ("drained", "Low RealMemory (reported:1 < 100.00% of configured:2)", True),
        ("inval", "gres/gpu count reported lower than configured (7 < 8)", False),
        ("drained", "Prolog error", False),
        # Slurm has kept the words that stand for no reason.
        ("down", "in service", True),
        ("down", "in service : Not responding", True),
        ("drained", "in service", False),
        # As slurm.conf may define a node.
        ("drained", "none", False),
        ("down", "none", False),
        ("draining@", "Reboot ASAP", False),
        ("down", "new board", False),
    ],
)
def test_a_reason_that_others_wrote_is_read_once_and_ends_by_its_own_proof(state, reason, returns):
    cluster = Cluster()
    cluster.nodes["n1"] = listed(state, reason)
    assert cluster.step().resumes == []
    cluster.nodes["n1"] = listed(state, reason)
    assert (cluster.report(["n1"]).resumes == ["n1"]) is returns


@pytest.mark.parametrize("state", ["mixed@", "reboot", "reboot^"])
def test_a_node_that_an_admin_has_slurm_reboot_is_left_to_slurm(state):
    cluster = Cluster()
    cluster.nodes["n1"] = listed(state, "new kernel : reboot issued")
    decision = cluster.step()
    assert (decision.drains, decision.resumes, decision.records["n1"].hold) == ({}, [], None)


@pytest.mark.parametrize("state", ["idle", "idle*", "mixed"])
def test_a_reason_that_slurm_keeps_for_a_node_in_service_is_none(state):
    cluster = Cluster()
    cluster.nodes["n1"] = listed(state, "new fan")
    decision = cluster.step()
    assert (decision.drains, decision.events, decision.old_reasons) == ({}, [], ["n1"])


def test_without_healing_only_the_nodes_that_are_named_are_touched():
    cluster = Cluster(nodes="")
    cluster.nodes["n1"] = listed("down", "new board")
    assert list(cluster.step(Claimed("n2", "apply")).drains) == ["n2"]


@pytest.mark.parametrize("text", ["", "none", "Not responding", "fan : Not responding"])
def test_an_admins_reason_may_not_pass_for_anothers(text):
    assert not reasons.is_an_admins(text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "broken"),
        ("[]", "broken"),
        ('{"format": 2}', "newer"),
        ('{"format": 1, "nodes": {"a": {"a later field": 1}}}', "newer"),
    ],
)
def test_records_that_cannot_be_read_are_not_taken_for_none(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        record.loads(text)


def measured(cluster, names, *compute, family="h100", **fields):
    load = Load(cluster.now, family, {"compute": list(compute)} if compute else {}, **fields)
    return cluster.report(names, load=load)


def test_a_gpu_is_compared_with_its_siblings():
    cluster = Cluster()
    measured(cluster, NAMES[1:], 600, 590)
    measured(cluster, ["n1"], 600, 480)
    message = "GPU 1 multiplies at 480 TFLOPS, and its siblings at 595."
    assert cluster.out == {"n1": f"gpu.speed (hpcdeploy): {message}"}
    assert cluster.step(after=3600).orders == {"n1": "load-test"}
    measured(cluster, ["n1"], 600, 580)
    assert cluster.out == {}


def test_a_gpu_without_siblings_is_compared_with_its_best_until_an_admin_accepts_less():
    cluster = Cluster()
    for figure in (600, 550, 505):
        assert cluster.out == {}
        measured(cluster, ["n1"], figure, family="")
    assert "and once did at 600" in cluster.out["n1"]
    cluster.step(ResumeAsked("n1", cluster.now, force=True))
    measured(cluster, ["n1"], 500, family="")
    assert cluster.out == {}


def test_wrong_results_break_jobs_and_a_missing_pytorch_is_no_fault():
    cluster = Cluster()
    measured(cluster, ["n1", "n2"], 600, wrong=[0])
    measured(cluster, ["n3"], untested="No module named 'torch'")
    assert list(cluster.out) == ["n1", "n2"]


def test_load_tests_go_to_nodes_that_have_been_idle_and_to_suspects_first():
    now = 1e9
    tested = Load(now - 3600)
    records = {
        "n1": Record(idle_since=now - 600),
        "n2": Record(idle_since=now - 10),
        "n3": Record(idle_since=now - 600, load=tested),
        "n4": Record(load=tested, suspected=now - 5),
        "n5": Record(idle_since=now - 600),
    }
    nodes = dict.fromkeys(NAMES, listed()) | {"n5": listed("mixed")}
    assert load_tests.due(RULES, records, nodes, now) == ["n4", "n1"]


@pytest.mark.parametrize(
    ("partition", "reason", "gives_way"),
    [("p", "Resources", True), ("p", "Dependency", False), ("other", "Resources", False)],
)
def test_a_load_test_gives_way_to_a_job_that_could_use_its_node(partition, reason, gives_way):
    queue = [
        load_tests.QueuedJob("1", load_tests.JOB_NAME, "root", "RUNNING", "p", "None"),
        load_tests.QueuedJob("2", load_tests.JOB_NAME, "ada", "PENDING", partition, reason),
    ]
    nodes = {"n1": listed(), "n2": listed(partition="other")}
    jobs = load_tests.schedule(replace(RULES, max_out=4), ["n1"], nodes, queue)
    assert (jobs.cancel, jobs.start) == ((["1"], {}) if gives_way else ([], {"n1": "p"}))
