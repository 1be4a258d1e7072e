"""Power through ipmi_sim and ipmitool, with jobs running."""

import json
import tarfile

import pytest

from tests.lab.harness import Lab, on_slurm
from tests.support import hpcdeploy, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = on_slurm("""\
version: 1
name: power
os: debian-13
connection: lab
networks:
  cluster: {subnet: 10.77.0.0/24}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  gpu:
    hosts: node[1-2]
    addresses: {cluster: 10.77.0.10 + n}
    cpus: 2
    gpus: {model: l40s, count: 2}
    bmc: {address: 192.0.2.200 + n, user: admin, password_file: /root/bmc}
storage:
  home: {kind: external, path: /home}
users:
  ada: {uid: 2001}
scheduler:
  health_check: 20s
  settings: {SlurmdTimeout: 40}
healing: {reboot: true, frozen_after: 30s, load_test: off}
""")
BOOT = "cat /proc/sys/kernel/random/boot_id"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("power"), FILE) as lab:
        lab.apply()
        lab.wait_until(
            "head1",
            '[ $(grep -so \'"uuid": "\\w\' /var/lib/hpcdeploy/power/nodes.json | wc -l) = 2 ]',
        )
        yield lab


def node(lab, command, *arguments, code=0):
    done = hpcdeploy("node", command, lab.file, *arguments, "--json", code=code)
    return json.loads(done.stdout)


def start_job(lab, host):
    job = lab.as_ada(f"sbatch --parsable --requeue -w {host} --wrap 'sleep 3000'")
    lab.wait_until("head1", f"squeue -h -t R -j {job} | grep -q .")
    return job


def test_a_frozen_node_is_power_cycled_checked_and_back_with_no_command_typed(lab):
    boots = [lab.sh(host, BOOT) for host in ("node1", "node2")]
    hit, bystander = (start_job(lab, host) for host in ("node1", "node2"))
    hpcdeploy("lab", "fault", lab.file, "host-frozen", "node1")
    again = f"squeue -h -t R -j {hit} -O RestartCnt | grep -q 1"
    lab.wait_until("head1", again, seconds=600)
    assert [lab.sh(host, BOOT) in boots for host in ("node1", "node2")] == [False, True]
    assert lab.sh("head1", f"squeue -h -j {bystander} -O State,RestartCnt").split() == [
        "RUNNING",
        "0",
    ]
    events = [(one["event"], one["by"]) for one in node(lab, "history", "node1")["events"]]
    story = ["failed", "drained", "cycled", "resumed"]
    assert [one for one in events if one[0] in story] == [(one, "health check") for one in story]
    lab.sh("head1", f"scancel {hit} {bystander}")


def test_a_wrong_address_cuts_no_other_machine(lab):
    with lab.edited(("200 + n", "201 + n")):
        document = node(lab, "power", "node1", "off", "--yes", "--force", code=1)
    assert problem(document, "wrong-bmc")["message"].endswith("is that of node2.")
    assert node(lab, "power", "gpu", "status")["power"] == {"node1": "on", "node2": "on"}


def test_off_and_on_with_the_evidence_of_a_lost_gpu_in_between(lab, tmp_path):
    def evidence(name):
        document = node(lab, "evidence", "node2", "-o", tmp_path / name)
        with tarfile.open(tmp_path / name) as archive:
            text = b"".join(archive.extractfile(one).read() for one in archive).decode()
        assert lab.sh("head1", "cat /root/bmc") not in text
        return document

    serial = lab.sh("node2", "nvidia-smi -q -x | sed -n 's,.*<serial>\\(.*\\)<.*,\\1,p' | tail -1")
    job = start_job(lab, "node2")
    assert f"job {job}" in problem(node(lab, "power", "node2", "off", code=2), "confirm")["message"]
    hpcdeploy("lab", "fault", lab.file, "gpu-lost", "node2")
    alive = evidence("alive.tar.gz")
    hpcdeploy("lab", "fault", lab.file, "gpu-lost", "node2", "--clear")
    assert [gpu["serial"] for gpu in alive["gpus"] if gpu["state"] == "lost"] == [serial]
    assert {"kernel.log", "nvidia-bug-report.log", "bmc-events.txt"} <= set(alive["files"])
    assert node(lab, "power", "node2", "off", "--yes")["jobs"] == [job]
    assert lab.sh("head1", f"squeue -h -j {job} -o %T") == "PENDING"
    dead = evidence("dead.tar.gz")
    assert ("kernel.log" in dead["missing"], "bmc-events.txt" in dead["files"]) == (True, True)
    assert dead["gpus"][-1]["serial"] == serial
    assert node(lab, "power", "node2", "on")["resumed"] == ["node2"]
    assert "node power" in lab.sh("head1", "journalctl -t hpcdeploy")
