"""A cluster keeps itself in service: six nodes with stand-in GPUs and a simulated fabric.

The tests run in order. The stories of healing itself are in test_scenarios.py.
"""

import json
import stat
import time

import pytest

from tests.lab.harness import Lab, on_slurm
from tests.support import INVENTORIES, checks, hpcdeploy, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

INTERVAL = 30
NODES = [f"gpu0{number}" for number in range(1, 7)]
# The check that each fault fails, and the part that it names.
FAULTS = {
    "gpu-lost": ("gpu.count", "7 GPUs"),
    "gpu-ecc": ("gpu.ecc", "GPU 7"),
    "gpu-xid": ("gpu.xid", "0000:17:00"),
    "gpu-hot": ("gpu.throttle", "GPU 7"),
    "nvlink-down": ("gpu.nvlink", "GPU 7"),
    "rail-down": ("net.rdma", "mlx5_7"),
    "rail-errors": ("net.rdma.errors", "mlx5_7"),
    "mtu": ("net.mtu.link", "ib0"),
    "mount-lost": ("storage.mounted", "/users"),
    "disk-full": ("host.disk", "/tmp"),
    "slurmd-dead": ("scheduler.nodes", "slurmd"),
}
HOOK = """
import http.server
class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/root/alerts", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", 8099), Hook).serve_forever()
"""


def cut_down_atlas():
    """With the hardware of this machine, and without its CUDA environments."""
    text = (INVENTORIES / "atlas.yaml").read_text().partition("environments:")[0]
    for old, new in (
        ("os: ubuntu-24.04", "os: debian-13\nconnection: lab"),
        ("gpu[01-64]", "gpu[01-06]"),
        ("{sockets: 2, cores: 56, threads: 2}", "2"),
        ("2TiB", "4GiB"),
        (text[text.index("  a100:") : text.index("storage:\n  home")], ""),
        ("    debug: {nodes: [a100], max_time: 30m}\n", ""),
        ("  accounts:\n", f"  health_check: {INTERVAL}s\n  accounts:\n"),
        ("  health_check: 5m\n", ""),
    ):
        text = text.replace(old, new)
    return on_slurm(text) + "monitoring: {server: head1, webhook_file: /root/webhook}\n"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("healing"), cut_down_atlas()) as lab:
        lab.sh("head1", "echo http://127.0.0.1:8099/s3cret > /root/webhook")
        lab.applied = lab.json("apply")
        yield lab


def node(lab, verb, *arguments, **options):
    return json.loads(hpcdeploy("node", verb, lab.file, *arguments, "--json", **options).stdout)


def fault(lab, kind, host, *flags):
    hpcdeploy("lab", "fault", lab.file, kind, host, *flags)


def out_of_service(lab):
    lines = lab.sh("head1", "sinfo -hNR -o '%N %E'").splitlines()
    return dict(line.split(" ", 1) for line in lines)


def within(seconds, holds):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(2)


def forget_faults(lab):
    forget = "flock /run/hpcdeploy-atlas.lock.nodes rm -f node-events.jsonl nodes.json"
    lab.sh("head1", f"cd /var/lib/hpcdeploy/atlas; {forget}")


def test_a_healthy_lab_gives_no_warning(lab):
    assert checks(lab.applied, "warn") == {}
    passed = checks(lab.applied, "pass")
    assert all(set(NODES) <= set(passed[check]) for check, _ in FAULTS.values())
    status = lab.json("status")
    assert (status["gpus"], status["drift"]["changes"]) == ({"total": 48, "used": 0, "free": 48}, 0)


def test_run_folds_equal_output(lab):
    command = (
        "run",
        lab.file,
        "--json",
        "--limit",
        "h100",
        "--",
        "[ $(hostname) != gpu03 ] && echo ok",
    )
    odd = {"hosts": ["gpu03"], "exit_code": 1, "output": ""}
    usual = {"hosts": [n for n in NODES if n != "gpu03"], "exit_code": 0, "output": "ok\n"}
    assert json.loads(hpcdeploy(*command, code=1).stdout)["outputs"] == [usual, odd]


def test_a_job_that_meets_a_bad_node_runs_on_another(lab):
    lab.sh("head1", "scontrol update NodeName=gpu0[3-6] State=DRAIN Reason=aside")
    fault(lab, "gpu-ecc", "gpu01")
    assert lab.as_ada("sbatch -Q --wait -o where --wrap hostname; cat where") == "gpu02"
    fault(lab, "gpu-ecc", "gpu01", "--clear")
    assert "gpu03" in node(lab, "resume", "h100")["resumed"]
    within(2 * INTERVAL, lambda: not out_of_service(lab))


@pytest.mark.parametrize(
    "kinds", [list(FAULTS)[:4], list(FAULTS)[4:8], list(FAULTS)[8:]], ids=",".join
)
def test_each_fault_drains_its_node_and_the_node_returns_by_itself(lab, kinds):
    """Several at a time, with the brake widened to match."""
    broken = dict(zip(NODES[1:], kinds, strict=False))
    with lab.edited(("monitoring:", "healing: {max_out: 4}\nmonitoring:")):
        lab.apply("--yes")
    forget_faults(lab)
    with lab.job("-w", "gpu01") as job:
        for host, kind in broken.items():
            fault(lab, kind, host)
        within(2 * INTERVAL, lambda: out_of_service(lab).keys() == broken.keys())
        document = lab.json(
            "validate",
            "--only",
            "host,gpu,net.rdma,net.mtu.link,storage.mounted,scheduler.nodes",
            code=None,
        )
        for host, kind in broken.items():
            check, part = FAULTS[kind]
            assert out_of_service(lab)[host].startswith(f"{check} (hpcdeploy): ")
            (found,) = [
                c
                for c in document["checks"]
                if c["id"] == check and c["hosts"] == [host] and c["status"] != "pass"
            ]
            assert part in found["message"]
            fault(lab, kind, host, "--clear")
        within(3 * INTERVAL, lambda: not out_of_service(lab))
        lab.finish(job)
    for host, kind in broken.items():
        story = [(event["event"], event["check"]) for event in node(lab, "history", host)["events"]]
        assert story == [(event, FAULTS[kind][0]) for event in ("failed", "drained", "resumed")]


# Offers a later release of two packages. One of them asks for a reboot.
UPDATES = """
mkdir -p /srv/updates; cd /srv/updates
for name in lab-tool slurm-lab; do for version in 1 2; do
  mkdir -p $name/DEBIAN
  printf 'Package: %s\\nVersion: %s\\nArchitecture: all\\nMaintainer: lab\\nDescription: lab\\n' $name $version > $name/DEBIAN/control
  dpkg-deb -b $name $name-$version.deb >/dev/null
  [ $version = 2 ] || dpkg -i $name-1.deb >/dev/null
done
{ cat $name/DEBIAN/control; echo Filename: ./$name-2.deb; echo Size: $(stat -c %s $name-2.deb)
  echo SHA256: $(sha256sum < $name-2.deb | cut -c 1-64); echo; } >> Packages
done
echo 'deb [trusted=yes] file:/srv/updates ./' > /etc/apt/sources.list.d/updates.list
"""


def test_updates_and_reboots_roll_around_a_job_and_go_on_after_a_kill(lab):
    lab.apply("--yes")
    for host in ("gpu01", "gpu02"):
        lab.sh(host, UPDATES)
    lab.sh("gpu02", "touch /run/reboot-required")
    with lab.job("-w", "gpu01") as job:
        stopped = node(lab, "update", "gpu[01-03]", "--yes", "--wait", "3s", code=1)
        assert (stopped["updated"], stopped["rebooted"]) == ({"gpu02": ["lab-tool"]}, ["gpu02"])
        lab.finish(job)
    done = node(lab, "update", "gpu[01-03]", "--yes")
    assert (done["updated"], done["rebooted"]) == ({"gpu01": ["lab-tool"]}, [])
    assert lab.sh("gpu01", "dpkg-query -Wf '${Version} ' lab-tool slurm-lab") == "2 1"
    with lab.job("-w", "gpu04") as job:
        with lab.started(("node", "reboot"), "gpu[03-04]", "--yes") as run:
            run.until("Waiting for job")
        lab.finish(job)
    assert node(lab, "reboot", "gpu[03-04]", "--yes")["rebooted"] == ["gpu04"]
    assert out_of_service(lab) == {}


def test_a_burn_in_gives_its_report_with_the_failed_part(lab, tmp_path):
    fault(lab, "gpu-ecc", "gpu03")
    flags = ("--level", "burn-in", "--for", "2m", "--html", tmp_path / "report.html")
    only = (
        "--only",
        "host.burn,gpu,net.rdma.counters,net.cabling,storage.speed",
        "--limit",
        "gpu[01-03]",
    )
    document = lab.json("validate", *flags, *only, code=1)
    fault(lab, "gpu-ecc", "gpu03", "--clear")
    passed = checks(document, "pass")
    for check in ("host.burn", "gpu.counters", "net.rdma.counters", "net.cabling", "storage.speed"):
        assert "gpu01" in passed[check]
    assert "No GPU was loaded" in problem(document, "no-gpu-loaded")["message"]
    assert "<td>module 8, 0000:17:00.0<td>LAB0023" in (tmp_path / "report.html").read_text()


def test_a_dead_nodes_alert_reaches_the_webhook_whose_url_no_user_can_read(lab):
    lab.sh("head1", "promtool check config /etc/hpcdeploy/monitoring/prometheus.yml")
    lab.sh("head1", "cat > /root/hook.py; systemd-run -q python3 /root/hook.py", input=HOOK)
    listening = lab.sh("head1", "ss -Hltn '( sport = :9090 or sport = :9093 or sport = :9094 )'")
    assert sorted(line.split()[3] for line in listening.splitlines()) == [
        "127.0.0.1:9090",
        "127.0.0.1:9093",
    ]
    fetch = (
        "python3 -c 'import urllib.request as r; "
        'print(r.urlopen("http://127.0.0.1:%s").read())\' 2>&1'
    )
    assert "401" in lab.as_ada(fetch % "9093/api/v2/status", code=1)
    assert "gpu05" in lab.sh("head1", fetch % "9090/api/v1/query?query=hpcdeploy_node_state")
    with lab.broken("switch", "ip link set gpu05 down", "ip link set gpu05 up"):
        within(
            240, lambda: "gpu05 does not answer" in lab.sh("head1", "cat /root/alerts", code=None)
        )
        states = {own["host"]: own["state"] for own in lab.json("status", code=None)["nodes"]}
        assert states["gpu05"] == "unreachable"


def test_a_reinstalled_controller_is_restored_and_its_queued_job_runs(lab, tmp_path):
    within(4 * INTERVAL, lambda: not out_of_service(lab))
    job = lab.as_ada("sbatch --parsable --hold -o restored --wrap 'echo ran'")
    archive = tmp_path / "backup.tar.gz"
    lab.json("backup", "-o", archive)
    assert stat.S_IMODE(archive.stat().st_mode) == 0o600
    assert problem(lab.json("restore", archive, code=2), "confirm")
    entries = sum(bool(entry["id"]) for entry in lab.json("history")["entries"])
    lab.reinstall("head1")
    assert lab.json("restore", archive, "--yes")["entry"] == entries + 1
    lab.sh("head1", f"scontrol release {job}")
    lab.wait_until("head1", "grep -q ran /users/ada/restored")
    assert "COMPLETED" in lab.sh("head1", "sacct -naX -S now-1days -j 1 -o state")
    assert node(lab, "history", "gpu04")["events"]
