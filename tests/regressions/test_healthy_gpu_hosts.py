"""Healthy GPU hosts that look faulty, and the PyTorch that they have already."""

import pytest

from tests.regressions.gpu_hosts import HOSTS, printing, rails, smi
from tests.standins import DRIVER, devinfo
from tests.support import checks, needs_root

pytestmark = [needs_root, pytest.mark.regressions]

BOTH_PASS = {"gpu1": "pass", "gpu2": "pass"}
GUEST = {"virtual": "Pass-Through"}
SWITCHES = "mount -t tmpfs tmpfs /proc/driver; mkdir -p /proc/driver/nvidia-nvswitch/devices/0"
# A queue pair carries 200 Gb/s, and the port 780.
WRITE_BW = """
pairs=$(echo "$*" | sed -n 's/.*--qp=\\([0-9]*\\).*/\\1/p'); rate=$((${pairs:-1} * 200))
echo " #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]"
echo " 65536 1000 0.00 $((rate > 780 ? 780 : rate)) 0.7"
"""


def nccl_log(via, adapters="[0]mlx5_0:1/IB"):
    lines = [f"NET/IB : Using {adapters} ; OOB eth0:10.77.0.1<0>"]
    lines.append(f"Channel 00/0 : 0[0] -> 8[0] [send] via {via}")
    return "\n".join(f"gpu:1:1 [0] NCCL INFO {line}" for line in lines)


@pytest.mark.parametrize("name", ["PATH", "LD_LIBRARY_PATH"])
def test_a_load_has_the_paths_that_a_login_gets(gpus, name):
    for host in HOSTS:
        gpus.sh(host, f"echo {name}=/opt/cuda:/usr/local/bin:/usr/bin > /etc/environment")
    gpus.measures(needs={name: "/opt/cuda"})
    assert gpus.verdicts("gpu.compute") == BOTH_PASS


def test_a_load_has_the_groups_variables(gpus):
    gpus.declare(group={"variables": {"FI_PROVIDER": "efa"}})
    gpus.measures(needs={"FI_PROVIDER": "efa"})
    assert gpus.verdicts("gpu.compute") == BOTH_PASS


def test_a_virtual_machines_l40s_may_have_eight_lanes(gpus):
    gpus.declare("l40s", 1)
    gpus.everywhere(nvidia__smi=smi(1, name="NVIDIA L40S", lanes=8, **GUEST))
    assert gpus.verdicts("gpu.pcie") == BOTH_PASS


def test_a_virtual_machines_h100s_may_share_a_narrow_link(gpus):
    gpus.everywhere(nvidia__smi=smi(every=GUEST))
    gpus.measures(transfer=14)
    assert gpus.verdicts("gpu.transfer") == BOTH_PASS


def test_efa_is_not_given_to_perftest(gpus):
    adapters = (devinfo(f"rdmap{n}s0", layer="Unspecified", speed=25) for n in range(8))
    failing = "echo Unable to create QP.; exit 1"
    gpus.everywhere(ibv_devinfo=printing("".join(adapters)), ib_write_bw=failing)
    assert gpus.verdicts("net.rdma", "--level", "full") == BOTH_PASS
    assert "EFA" in gpus.messages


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


def test_an_ordinary_card_that_speaks_rdma_is_no_rail(gpus):
    gpus.everywhere(ibv_devinfo=printing(devinfo("irdma0", layer="Ethernet", speed=6, mtu=1024)))
    document = gpus.run("validate", "--only", "net.rdma", "--level", "full")
    assert (checks(document, "fail"), checks(document, "warn")) == ({}, {})


def test_a_rail_of_800_gigabits_gets_enough_queue_pairs(gpus):
    gpus.declare(fabrics=[{"adapters": "mlx5_0"}])
    gpus.everywhere(ibv_devinfo=printing(devinfo(speed=200)), ib_write_bw=WRITE_BW)
    assert gpus.verdicts("net.rdma", "--level", "full") == BOTH_PASS
    assert "97.5 GB/s" in gpus.messages


def test_a_control_character_in_a_name_hides_no_gpu(gpus):
    gpus.install_programs("gpu2", nvidia__smi=smi(process="a\x01b"))
    assert gpus.verdicts("gpu.count") == BOTH_PASS


@pytest.mark.parametrize(
    ("model", "count", "log"),
    [
        ("a100-sxm-80gb", 4, nccl_log("NET/IB/0")),
        ("h100-sxm", 8, nccl_log("NET/IB/0/GDRDMA", "[0]mlx5_0_dma:1/IB")),
        ("h100-sxm", 8, nccl_log("P2P/MNNVL")),
    ],
    ids=["four A100s", "dma", "multi-node NVLink"],
)
def test_a_healthy_transport_passes(gpus, model, count, log):
    gpus.declare(model, count, fabrics=[{"adapters": "mlx5_[0-7]"}])
    gpus.everywhere(nvidia__smi=smi(count), ibv_devinfo=rails())
    gpus.measures(count=count, log=log)
    assert gpus.verdicts("nccl.transport") == BOTH_PASS


def test_a_crash_shows_nccls_own_cause(gpus):
    log = "gpu:1:1 [0] ib.cc:9 NCCL WARN Call to ibv_reg_mr failed"
    gpus.measures(log=log, crash="DistBackendError: NCCL error, unhandled system error")
    assert set(gpus.verdicts("nccl.allreduce.node").values()) == {"fail"}
    assert "ibv_reg_mr failed" in gpus.messages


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
    document = gpus.run("validate", "--only", "gpu", "--level", "full")
    assert (document["code"], checks(document, "fail")) == (1, {})
    assert "No GPU was loaded" in document["problems"][-1]["message"]
