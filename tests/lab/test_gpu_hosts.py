"""What the checks of GPU hosts gather and run, on real hosts. tests/unit/checks has the verdicts."""

import json
import signal

import pytest

from tests.lab.gpu_hosts import HOSTS, GpuHosts, cluster_file, printing, rails
from tests.standins import DRIVER
from tests.support import checks, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

BOTH_PASS = {"gpu1": "pass", "gpu2": "pass"}
BOTH_FAIL = {"gpu1": "fail", "gpu2": "fail"}
SWITCHES = "mount -t tmpfs tmpfs /proc/driver; mkdir -p /proc/driver/nvidia-nvswitch/devices/0"
BURN_IN = ("--level", "burn-in", "--for", "10s")
SECOND_FAILS = {"gpu1": "pass", "gpu2": "fail"}
# The rail to GPU memory is slow at gpu2, whichever end it is.
WRITE_BW = """
case "$(hostname) $*" in *--help) echo --use_cuda_bus_id --use_cuda_dmabuf; exit ;;
gpu2*mlx5_3*--use_cuda* | *mlx5_3*--use_cuda*10.77.0.12) rate=90 ;; *) rate=380 ;; esac
echo " #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]"
echo " 65536 1000 0.00 $rate 0.7"
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    text = cluster_file(hosts="gpu[1-3]", environments=None)
    with GpuHosts(tmp_path_factory.mktemp("gpus"), text) as lab:
        yield lab


@pytest.fixture
def gpus(lab):
    lab.reset()
    return lab


def from_the_second_call(before, after):
    return f"if mkdir /opt/called 2>/dev/null; then\n{before}\nelse\n{after}\nfi"


@pytest.mark.parametrize("name", ["PATH", "LD_LIBRARY_PATH"])
def test_a_load_has_the_paths_that_a_login_gets(gpus, name):
    for host in HOSTS:
        gpus.sh(host, f"echo {name}=/opt/cuda:/usr/local/bin:/usr/bin > /etc/environment")
    gpus.measures(needs={name: "/opt/cuda"})
    assert gpus.verdicts("gpu.compute") == BOTH_PASS


def test_fabric_manager_may_run_without_systemd(gpus):
    manager = f'[ -z "$1" ] || exec echo Fabric Manager version is : {DRIVER}; sleep 20'
    gpus.declare(hosts="gpu1")
    gpus.install_programs("gpu1", nv__fabricmanager=manager)
    gpus.sh("gpu1", f"{SWITCHES}; systemd-run -q /usr/local/bin/nv-fabricmanager")
    assert gpus.verdicts("gpu.driver") == {"gpu1": "pass"}


def test_fabric_manager_may_run_outside_the_host(gpus):
    gpus.declare(hosts="gpu2")
    gpus.sh("gpu2", SWITCHES)
    assert gpus.verdicts("gpu.driver") == {"gpu2": "pass"}


def test_the_python_of_the_flag_or_of_the_group_loads_the_gpus(gpus):
    gpus.declare(environments=None)
    assert gpus.verdicts("gpu.compute", "--python", "/opt/torch/bin/python") == BOTH_PASS
    gpus.declare(environments=None, group={"python": "/opt/torch/bin/python"})
    assert gpus.verdicts("gpu.compute") == BOTH_PASS


def test_the_logins_python_loads_the_gpus_if_its_pytorch_sees_them(gpus):
    gpus.declare(environments=None)
    either = 'case $2 in *"import torch"*) exec /opt/torch/bin/python "$@"; esac'
    gpus.everywhere(python3=f'{either}; exec /usr/bin/python3 "$@"')
    assert gpus.verdicts("gpu.compute") == BOTH_PASS


def test_a_full_run_that_loaded_no_gpu_fails_and_says_so(gpus):
    gpus.declare(environments=None)
    document = gpus.json("validate", "--only", "gpu", "--level", "full", code=1)
    assert checks(document, "fail") == {}
    assert problem(document, "no-gpu-loaded")


def test_hosts_that_are_all_far_slower_than_their_rails_fail(gpus):
    gpus.declare(fabrics=[{}])
    gpus.everywhere(ibv_devinfo=rails())
    assert gpus.verdicts("nccl.allreduce.cluster") == BOTH_PASS
    gpus.measures(across=45)
    assert gpus.verdicts("nccl.allreduce.cluster") == BOTH_FAIL


def test_a_gpu_that_goes_wrong_under_load_is_in_the_report_with_its_serial(gpus, tmp_path):
    gpus.measures(["gpu2"], burned={"bad_words": 3})
    assert gpus.verdicts("gpu.burn", *BURN_IN, "--html", tmp_path / "report") == SECOND_FAILS
    assert "GPU 7" in gpus.messages
    assert "0000:07:00.0<td>107" in (tmp_path / "report").read_text()


def test_an_xid_that_comes_meanwhile_fails(gpus):
    xid = "echo 'NVRM: Xid (PCI:0000:07:00): 79, GPU has fallen off the bus.'"
    gpus.install_programs("gpu2", dmesg=from_the_second_call("true", xid))
    assert gpus.verdicts("gpu.counters", *BURN_IN) == SECOND_FAILS


def test_a_port_that_flaps_meanwhile_fails(gpus):
    gpus.everywhere(
        ibstat="echo mlx5_0", ibv_devinfo=rails(), perfquery="echo LinkDownedCounter:.0"
    )
    flaps = from_the_second_call("echo LinkDownedCounter:.0", "echo LinkDownedCounter:.1")
    gpus.install_programs("gpu2", perfquery=flaps)
    assert gpus.verdicts("net.rdma.counters", *BURN_IN) == SECOND_FAILS


def test_a_rail_that_is_slow_only_from_gpu_memory_fails(gpus):
    gpus.declare(hosts="gpu[1-3]")
    gpus.everywhere(ibv_devinfo=rails(), ib_write_bw=WRITE_BW)
    assert gpus.verdicts("net.rdma.gpudirect", *BURN_IN) == SECOND_FAILS | {"gpu3": "pass"}
    assert "mlx5_3" in gpus.messages


def test_swapped_cables_fail(gpus):
    gpus.declare(hosts="gpu[1-3]")
    switch = 'echo "Guid:...0x${2#mlx5_}"'
    gpus.everywhere(ibv_devinfo=rails(), smpquery=switch)
    gpus.install_programs("gpu2", smpquery=f"{switch} | tr 12 21")
    assert gpus.verdicts("net.cabling", *BURN_IN) == SECOND_FAILS | {"gpu3": "pass"}


def test_a_stopped_run_has_shown_its_progress_and_keeps_its_rounds(gpus):
    flags = ("--only", "host.burn", "--level", "burn-in", "--for", "20s")
    with gpus.started("validate", *flags) as run:
        run.until("round 2 of 4")
        run.process.send_signal(signal.SIGINT)
        assert checks(run.end(130), "pass")["host.burn"] == HOSTS[:2]


def test_port_errors_fail_a_quick_run(gpus):
    gpus.everywhere(ibstat="echo mlx5_0", perfquery="echo SymbolErrorCounter:...0")
    gpus.install_programs("gpu2", perfquery="echo SymbolErrorCounter:...60000")
    failed = checks(gpus.json("validate", "--only", "net", code=1), "fail")
    assert failed.get("net.rdma.errors") == ["gpu2"]


def test_slow_storage_is_found_by_a_full_run(gpus):
    gpus.declare(hosts="gpu[1-3]", group={"scratch": "/opt/scratch"})
    for host, rate in zip(HOSTS, (2e9, 1e8, 2e9), strict=True):
        jobs = [{"jobname": way, way: {"bw_bytes": rate}} for way in ("write", "read")]
        gpus.sh(host, "install -d -m 1777 /opt/scratch")
        gpus.install_programs(host, fio=printing(json.dumps({"jobs": jobs})))
    document = gpus.json("validate", "--only", "storage", "--level", "full")
    assert checks(document, "warn").get("storage.speed") == ["gpu2"]
