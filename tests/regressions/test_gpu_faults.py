"""Faults of GPU hosts that look like health."""

import pytest

from tests.regressions.gpu_hosts import cluster_file, printing, rails, smi
from tests.support import checks, hpcdeploy, hpcdeploy_json, needs_root

pytestmark = [needs_root, pytest.mark.regressions]

SECOND_FAILS = {"gpu1": "pass", "gpu2": "fail"}
BOTH_FAIL = {"gpu1": "fail", "gpu2": "fail"}
BOTH_PASS = {"gpu1": "pass", "gpu2": "pass"}
BOTH_WARN = {"gpu1": "warn", "gpu2": "warn"}
XID = "NVRM: Xid (PCI:0000:17:00): "


@pytest.mark.parametrize("fault", [{"state": "DOWN"}, {"speed": 50}], ids=["dead", "slow"])
def test_a_bad_rail_fails_where_the_file_names_no_adapters(gpus, fault):
    gpus.declare(hosts="gpu1", fabrics=[{}])
    gpus.everywhere(ibv_devinfo=rails(**fault))
    assert gpus.verdicts("net.rdma") == {"gpu1": "fail"}
    assert "mlx5_7" in gpus.messages


@pytest.mark.parametrize("fabrics", [[{"speed": "400Gb/s"}] * 8, [{}]], ids=["eight", "no speed"])
def test_hosts_that_are_all_far_slower_than_their_rails_fail(gpus, fabrics):
    gpus.declare(fabrics=fabrics)
    # Declared rates have to do without the ports' own.
    gpus.everywhere(ibv_devinfo=rails() if len(fabrics) == 1 else "exit 1")
    assert gpus.verdicts("nccl.allreduce.cluster") == BOTH_PASS
    gpus.measures(across=45)
    assert gpus.verdicts("nccl.allreduce.cluster") == BOTH_FAIL


def test_a_gpu_with_no_nvlink_on_a_board_of_four_fails(gpus):
    gpus.declare(count=4)
    gpus.everywhere(nvidia__smi=smi(4))
    gpus.install_programs("gpu2", nvidia__smi=smi(4, [18, 18, 18, 0]))
    assert gpus.verdicts("gpu.nvlink") == SECOND_FAILS


def test_an_unhealthy_nvlink_fabric_fails(gpus):
    gpus.install_programs("gpu2", nvidia__smi=smi(health="Unhealthy"))
    assert gpus.verdicts("gpu.nvlink") == SECOND_FAILS


@pytest.mark.parametrize(
    "line",
    [
        "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
        *(f"{XID}{code}, SAW Fatal XC0" for code in range(144, 151)),
        f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
        f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)",
        *(f"{XID}{code}, pid=1" for code in (46, 109, 110, 136, 155, 156, 157, 158)),
    ],
    ids=lambda line: line.partition("): ")[2][-30:],
)
def test_a_serious_xid_fails(gpus, line):
    gpus.install_programs("gpu2", dmesg=printing(line))
    assert gpus.verdicts("gpu.xid") == SECOND_FAILS


@pytest.mark.parametrize(
    ("check", "fault"), [("gpu.power", {"watts": 500}), ("gpu.pcie", {"replays": 60000})]
)
def test_a_gpu_that_differs_from_its_siblings_fails(gpus, check, fault):
    gpus.install_programs("gpu2", nvidia__smi=smi(**fault))
    assert gpus.verdicts(check) == SECOND_FAILS
    assert "GPU 7" in gpus.messages


@pytest.mark.parametrize(
    "name",
    [
        *("GB200", "GB300", "B300 SXM6 AC", "H200 NVL", "H800", "H20", "A800-SXM4-80GB", "A40"),
        *("L40", "A30", "RTX A6000", "GeForce RTX 3090", "GeForce RTX 5090"),
        "RTX PRO 6000 Blackwell Server Edition",
    ],
)
def test_todays_gpus_have_a_floor(gpus, name):
    gpus.declare(name, 1, "gpu1", environments={"torch": {"packages": ["pytorch"], "cuda": "13.0"}})
    gpus.install_programs("gpu1", nvidia__smi=smi(1, name=f"NVIDIA {name}"))
    gpus.measures(["gpu1"], count=1, memory=100)
    assert gpus.verdicts("gpu.memory.bandwidth") == {"gpu1": "fail"}


def test_an_unknown_gpu_is_judged_by_its_siblings_and_said_to_have_no_floor(gpus):
    gpus.declare("X900", hosts="gpu[1-3]")
    gpus.everywhere(nvidia__smi=smi(every={"name": "NVIDIA X900"}))
    gpus.measures(["gpu3"], compute=300)
    assert gpus.verdicts("gpu.compute") == BOTH_PASS | {"gpu3": "warn"}
    assert "no floor" in gpus.messages


def test_hosts_that_are_all_well_below_the_published_figure_are_a_warning(gpus):
    assert gpus.verdicts("nccl.allreduce.node") == BOTH_PASS
    gpus.measures(within=300)
    assert gpus.verdicts("nccl.allreduce.node") == BOTH_WARN


def test_nccl_must_not_meet_over_a_link_local_address(gpus):
    for number, host in enumerate(BOTH_FAIL, 1):
        add = f"ip address add 169.254.3.{number}/24 dev usb0"
        gpus.sh(host, f"ip link add usb0 type bridge; {add}; ip link set usb0 up")
    gpus.declare(variables={"NCCL_SOCKET_IFNAME": "usb"})
    assert gpus.verdicts("nccl.interface") == BOTH_FAIL


def test_a_gh200_is_held_to_its_link_to_the_cpu(gpus):
    gpus.declare("gh200-96gb", 1)
    gpus.everywhere(nvidia__smi=smi(1, name="NVIDIA GH200 480GB", lanes=1))
    gpus.measures(count=1, transfer=380)
    gpus.measures(["gpu2"], count=1, transfer=20)
    assert gpus.verdicts("gpu.transfer") == SECOND_FAILS


def test_the_labs_own_gpus_and_fabric_pass_until_a_fault_is_made(tmp_path, variables):
    file = tmp_path / "lab.yaml"
    file.write_text(cluster_file(fabrics=[{}], environments=None))
    validate = ("validate", file, "--only", "gpu,net.rdma")
    try:
        hpcdeploy("lab", "up", file, env=variables)
        hpcdeploy("apply", file, "--no-validate", env=variables)
        healthy = hpcdeploy_json(*validate, code=None, env=variables)
        assert (checks(healthy, "fail"), checks(healthy, "warn")) == ({}, {})
        for kind, host in (("gpu-ecc", "gpu1"), ("rail-down", "gpu2")):
            hpcdeploy("lab", "fault", file, kind, host, env=variables)
        broken = hpcdeploy_json(*validate, code=1, env=variables)
        assert checks(broken, "fail") == {"gpu.ecc": ["gpu1"], "net.rdma": ["gpu2"]}
    finally:
        hpcdeploy("lab", "down", file)
