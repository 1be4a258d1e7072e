"""A cluster that is not whole: reviewed plans, catching up, windows and the report.

The tests run in order, with a job running on node1 all along.
"""

import json
import time

import pytest

from hpcdeploy.agent.health.events import epoch
from tests.lab.harness import Lab, on_slurm
from tests.support import checks, hpcdeploy, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = on_slurm("""\
version: 1
name: away
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute:
    hosts: node[1-2]
    addresses: {cluster: 10.77.0.10 + n}
    cpus: 2
    memory: 4GiB
    gpus: {model: l4, count: 2}
storage: {home: {kind: external, path: /home}}
users:
  ada: {uid: 2001, account: vision}
scheduler:
  health_check: 30s
  accounts: {lab: {gpu_hours: 10}, vision: {parent: lab}}
  settings: {SlurmdTimeout: 60, DefMemPerCPU: 100}
  partitions:
    batch: {nodes: [compute], default: true}
healing: {load_test: off}
monitoring: {server: head1}
""")
RULES = "/etc/hpcdeploy/monitoring/rules.yml"
METRICS = "/var/lib/prometheus/node-exporter/hpcdeploy*.prom"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("away"), FILE) as lab:
        lab.apply("--yes")
        lab.long_job = submit(lab, "-w node1 --gpus=1 -c1 --mem=100 --wrap 'sleep 1d'")
        yield lab


def submit(lab, options):
    return lab.as_ada(f"sbatch --parsable --no-requeue {options}")


def state(lab, job):
    return lab.sh("head1", f"squeue -h -t all -j {job} -o %T")


def node(lab, verb, *arguments, **options):
    return json.loads(hpcdeploy("node", verb, lab.file, *arguments, "--json", **options).stdout)


def power(lab, on):
    hpcdeploy("lab", "fault", lab.file, "host-dead", "node2", *["--clear"] * on)


def add_user(lab, name, uid):
    text = lab.file.read_text()
    lab.file.write_text(text.replace("users:\n", f"users:\n  {name}: {{uid: {uid}}}\n"))


def until_node2(lab, pattern):
    lab.wait_until("head1", f"sinfo -hN -n node2 -o '%T %E' | grep -qE '{pattern}'", 300)


def ends_well(lab, job):
    lab.wait_until("head1", f"squeue -h -t CD,F -j {job} | grep -q .", 180)
    return state(lab, job) == "COMPLETED"


def test_a_change_is_reviewed_and_applied_while_a_node_is_off(lab, tmp_path):
    saved = tmp_path / "plan.json"
    node(lab, "drain", "node2", "--reason", "new fan")
    power(lab, on=False)
    add_user(lab, "lin", 2002)
    plan = lab.json("plan", "-o", saved, "--markdown")
    assert (plan["away"], "lin" in plan["markdown"]) == (["node2"], True)

    with lab.edited(("2002", "2009")):
        assert (
            "file has"
            in problem(lab.json("apply", "--plan", saved, code=2), "stale-plan")["message"]
        )
    with lab.broken("node1", "chmod 700 /etc/slurm/job-epilog", "chmod 755 /etc/slurm/job-epilog"):
        assert (
            "node1" in problem(lab.json("apply", "--plan", saved, code=2), "stale-plan")["message"]
        )

    applied = lab.json("apply", "--plan", saved)
    assert (applied["away"], checks(applied, "warn")["host.reachable"]) == (["node2"], ["node2"])
    status = lab.json("status")
    assert (status["away"], status["behind"]) == (["node2"], ["node2"])
    assert lab.json("validate", "--only", "host,scheduler")["away"] == ["node2"]


def test_the_node_has_the_change_before_its_next_job_whoever_resumes_it(lab):
    job = submit(lab, "-w node2 --gpus=2 --wrap 'id lin'")
    power(lab, on=True)
    until_node2(lab, "^drained ")
    # With no healer, so that only the reservation stands between the job and the node.
    timer = "hpcdeploy-heal.timer"
    with lab.broken("head1", f"systemctl stop {timer}", f"systemctl start {timer}"):
        lab.sh("head1", "scontrol update NodeName=node2 State=RESUME")
        until_node2(lab, "^reserved ")
        time.sleep(35)
        assert state(lab, job) == "PENDING"
    until_node2(lab, "catch up")
    assert node(lab, "resume", "node2")["resumed"] == ["node2"]
    assert ends_well(lab, job)
    assert lab.json("status")["behind"] == []


def test_a_window_is_shown_ahead_and_can_be_cancelled(lab):
    reason = "Lüfter & 100% 'new' fans"
    booked = node(lab, "drain", "compute", "--at", "1h", "--for", "2h", "--reason", reason)
    assert (booked["jobs"], booked["window"]["reason"]) == ([lab.long_job], reason)
    assert lab.json("status")["windows"] == [booked["window"]]
    long = submit(lab, "-w node2 --time=90 --wrap true")
    assert ends_well(lab, submit(lab, "-w node2 --time=5 --wrap true"))
    assert state(lab, long) == "PENDING"
    node(lab, "drain", "node2", "--cancel")
    assert ends_well(lab, long)
    assert lab.json("status")["windows"][0]["hosts"] == ["node1"]
    node(lab, "drain", "node1", "--cancel")
    assert lab.json("status")["windows"] == []


def test_a_node_that_is_off_in_its_window_is_not_called_broken(lab):
    before = len(node(lab, "history", "node2")["events"])
    node(lab, "drain", "node2", "--for", "1h")
    power(lab, on=False)
    until_node2(lab, "maintenance window")
    status = lab.json("status")
    assert (status["away"], status["nodes"][1]["faults"]) == (["node2"], [])
    lab.wait_until("head1", f"grep -q 'node2.*maintenance' {METRICS}")
    power(lab, on=True)
    until_node2(lab, "^maint ")
    lab.sh("head1", "scontrol update $(scontrol -o show reservation | cut -d' ' -f1) EndTime=now+5")
    until_node2(lab, "^idle ")
    lab.sh("head1", "systemctl start hpcdeploy-heal.service")
    events = node(lab, "history", "node2")["events"][before:]
    assert [event["event"] for event in events] == ["drained", "resumed"]


def test_failed_jobs_are_counted_and_the_alerts_fire_when_they_should(lab):
    submit(lab, "-w node2 --array=1-2 --wrap false")
    lab.wait_until("head1", f"grep -q 'hpcdeploy_jobs_failed.* 2$' {METRICS}", 240)
    series = {
        "hpcdeploy_jobs_failed": "19 20 20",
        'up{job="node",instance="node1"}': "0 0 0",
        'up{job="node",instance="node2"}': "0 0 0",
        'hpcdeploy_node_state{instance="head1",host="node2",state="maintenance"}': "1 1 1",
    }
    firing = {
        ("0m", "JobsFailing"): [],
        ("1m", "JobsFailing"): [""],
        ("2m", "HostDown"): ['instance="node1"'],
    }
    query = 'count by (instance) (ALERTS{alertname="%s",alertstate="firing"})'
    case = {
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "interval": "1m",
        "promql_expr_test": [
            {
                "expr": query % alert,
                "eval_time": at,
                "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in expected],
            }
            for (at, alert), expected in firing.items()
        ],
    }
    test = json.dumps({"rule_files": [RULES], "tests": [case]})
    lab.sh("head1", "cat > /root/alerts.yml; promtool test rules /root/alerts.yml", input=test)


def test_the_report_agrees_with_slurms_records(lab, tmp_path):
    hit = submit(lab, "-w node2 --gpus=2 --wrap 'sleep 40; false'")
    lab.wait_until("head1", f"squeue -h -t R -j {hit} | grep -q .")
    hpcdeploy("lab", "fault", lab.file, "gpu-ecc", "node2")
    until_node2(lab, "^drained gpu.ecc")
    assert lab.json("validate", "--only", "gpu.ecc")["away"] == ["node2"]
    hpcdeploy("lab", "fault", lab.file, "gpu-ecc", "node2", "--clear")
    until_node2(lab, "^idle ")
    lab.sh("head1", "systemctl start hpcdeploy-heal.service")
    assert state(lab, lab.long_job) == "RUNNING"

    report = lab.json("report", "--html", tmp_path / "report.html")
    (incident,) = report["incidents"]
    assert (incident["check"], incident["hosts"]) == ("gpu.ecc", ["node2"])
    assert hit in incident["jobs"]
    listed = lab.sh(
        "head1", "SLURM_TIME_FORMAT=%s sacct -aXnP -S 2020-01-01 -o Start,End,AllocTRES"
    )
    seconds = 0
    for start, end, held in (line.split("|") for line in listed.splitlines()):
        gpus = int(held.partition("gres/gpu=")[2][:1] or 0)
        if gpus:
            seconds += gpus * (
                (int(end) if end.isdecimal() else epoch(report["until"])) - int(start)
            )
    hours = report["gpu_hours"]
    assert hours["used"] == pytest.approx(seconds / 3600, abs=0.002)
    assert min(hours["lost"], hours["maintenance"], hours["wasted"]) > 0
    assert report["accounts"][0]["budget_used"] == pytest.approx(seconds / 36000, abs=0.001)


def test_the_audit_trail_is_in_the_controllers_syslog(lab):
    lines = lab.sh("head1", "journalctl -q -t hpcdeploy --facility=authpriv -o cat").splitlines()
    logged = {(entry["command"], entry["status"]) for entry in map(json.loads, lines)}
    for command in ("apply", "node drain", "node resume"):
        assert {(command, "unfinished"), (command, "done")} <= logged
    assert ("apply", "partial") in logged
