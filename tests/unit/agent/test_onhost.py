"""The programs that run on hosts, for hardware that no lab has: IPoIB, several rails, bridges and
MIG.
"""

import os
import re

import pytest

from hpcdeploy.agent.changes import back_ends, driver, mig, rdma
from hpcdeploy.agent.changes.links import Device, Goal, Wanted, goals, live_steps
from hpcdeploy.agent.changes.steps import Refused, text_of, writing
from hpcdeploy.agent.probe.command import Evaluate
from hpcdeploy.components.program import program
from tests.support import SAMPLES, run


def device(name, *addresses, kind="", mtu=1500, below=(), **more):
    return Device(name, kind, "mode" in more, mtu, True, addresses, False, below, **more)


def host(*devices):
    return {own.name: own for own in devices}


STACK = host(
    device("eno1"),
    device("eno2"),
    device("bond0", "10.0.0.1/24", kind="bond", below=("eno1", "eno2")),
    device("bond0.7", kind="vlan", below=("bond0",)),
    device("tap0", kind="tun"),
    device("br7", "10.7.0.1/24", kind="bridge", below=("bond0.7", "tap0")),
)


def sizes(*networks, present=STACK):
    return [(goal.device.name, goal.mtu) for goal in goals(networks, "n1", present)[0]]


def test_what_lies_below_is_raised_first_and_a_guests_port_is_left():
    names = ["eno1", "eno2", "bond0", "bond0.7", "br7"]
    assert sizes(Wanted("a", "10.7.0.0/24", 9000)) == [(name, 9000) for name in names]


def test_a_small_vlan_does_not_lower_its_parent_whatever_the_order():
    networks = [Wanted("a", "10.7.0.0/24", 1400), Wanted("b", "10.0.0.0/24", 9000)]
    expected = {"eno1": 9000, "eno2": 9000, "bond0": 9000, "bond0.7": 1500, "br7": 1400}
    assert dict(sizes(*networks)) == dict(sizes(*reversed(networks))) == expected


def test_a_vlan_that_needs_more_than_its_parent_is_to_have_is_refused():
    with pytest.raises(
        Refused, match=r"bond0\.7 needs MTU 9000, and bond0 below it is to have less"
    ):
        sizes(Wanted("a", "10.7.0.0/24", 9000), Wanted("b", "10.0.0.0/24", 1500))


def test_ipoib_changes_its_mode_before_its_mtu_and_numbers_its_address_by_the_name(tmp_path):
    present = host(device("ib0", mtu=2044, mode="datagram"))
    wanted, _ = goals(
        [Wanted("f", "10.1.0.0/16", 65520, "ib0", "10.1.0.250+", "connected")],
        "gpu010.site",
        present,
    )
    assert [
        step.what for step in live_steps(wanted, present, str(tmp_path / "record")) if step.what
    ] == [
        "ib0: datagram -> connected mode",
        "ib0: MTU 2044 -> 65520",
        "ib0: up, with 10.1.1.4/16",
    ]


@pytest.mark.parametrize(
    ("back_end", "expected"),
    [
        ("netplan", ['"infiniband-mode": "datagram"', '"mtu": 4092']),
        ("networkd", ["[IPoIB]\nMode=datagram", "MTUBytes=4092"]),
        ("NetworkManager", ["type=infiniband", "[infiniband]\nmtu=4092\ntransport-mode=datagram"]),
    ],
)
def test_each_back_end_is_told_of_ipoib(back_end, expected):
    goal = Goal(device("ibs99", mode="connected"), 4092, "10.1.0.4/16", "datagram")
    (setting,) = back_ends._BACK_ENDS[back_end](goal, "")
    assert [text for text in [*expected, "10.1.0.4/16"] if text not in setting.script] == []


def test_nccl_and_ucx_get_the_cabled_port_of_each_rail_and_not_the_management_adapter(tmp_path):
    for adapter, interface, states in (
        ("mlx5_1", "ib0", "Polling LinkUp"),
        ("mlx5_10", "eno1", "LinkUp"),
    ):
        (tmp_path / f"sys/class/infiniband/{adapter}/device/net/{interface}").mkdir(parents=True)
        for port, state in enumerate(states.split(), 1):
            (folder := tmp_path / f"sys/class/infiniband/{adapter}/ports/{port}").mkdir(
                parents=True
            )
            (folder / "phys_state").write_text(f"5: {state}\n")
    present = host(device("eno1", "10.0.0.1/24"), device("ib0", "10.1.0.1/24"))
    rails = [rdma.Rail("10.1.0.0/24"), rdma.Rail("10.2.0.0/24", ("mlx5_2",))]
    for step in rdma.choices("10.1.0.0/24", rails, present, str(tmp_path)):
        run("sh", "-ec", step.script)
    assert (tmp_path / "etc/nccl.conf").read_text().splitlines()[1:-1] == [
        "NCCL_SOCKET_IFNAME==ib0",
        "NCCL_IB_HCA==mlx5_1:2,mlx5_2:1",
    ]
    assert "UCX_NET_DEVICES=mlx5_1:2,mlx5_2:1,ib0\n" in (tmp_path / "etc/ucx/ucx.conf").read_text()
    assert list(rdma.choices("10.1.0.0/24", rails, present, str(tmp_path))) == []


@pytest.mark.skipif(not SAMPLES.exists(), reason="the recordings are not here")
def test_mig_instances_are_read_from_a_real_listing():
    text = (SAMPLES / "recorded/nvidia-smi-bundle/h200-mig_590.txt").read_text()
    listing = re.search(r"(?ms)^GPU 0: NVIDIA H200 \(UUID.*?\n\n", text)[0]
    assert mig.instances(listing) == [["1c.3g.71gb", "1g.18gb", "1g.18gb", "2c.3g.71gb", "2g.35gb"]]


SMI = """\
#!/bin/sh
case "$*" in
  -L) printf 'GPU 0: A\\n  MIG 7g.80gb Device 0:\\nGPU 1: A\\nGPU 2: A\\n  MIG 7g.80gb Device 0:\\n' ;;
  --query*) printf 'Enabled\\nDisabled\\nEnabled\\n' ;;
  "-i 1 --query"*) echo Enabled ;;
  *) echo "$*" >> "$0.log" ;;
esac
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def stand_in(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return stand_in


def test_on_el_a_fabric_manager_of_another_version_is_replaced_and_the_family_locked(stand_in):
    rows = (
        "kmod-nvidia-open-dkms 580.95.05 -\\nnvidia-driver-cuda 580.95.05 -\\nnvidia-fabricmanager "
        "590.48.01 -\\n"
    )
    stand_in("rpm", f"#!/bin/sh\nprintf '{rows}libnvidia-container1 1.17.8 -\\n'")
    names = (
        "kmod-nvidia-open-dkms",
        "kmod-nvidia-latest-dkms",
        ("nvidia-driver-cuda",),
        "true",
        "nvidia-fabricmanager",
    )
    manager, hold = driver.driver_steps(driver.Driver("dnf", "580", *names))
    assert manager.script.endswith(" nvidia-fabricmanager-580.95.05")
    assert hold.script.endswith(
        "versionlock add kmod-nvidia-open-dkms nvidia-driver-cuda nvidia-fabricmanager"
    )


def test_only_the_gpus_that_differ_are_split_with_three_slices_first(tmp_path, stand_in):
    stand_in("nvidia-smi", SMI)
    stand_in("systemctl", "#!/bin/sh\nexit 3")
    command = program(
        mig.layout_steps, [("1g.10gb", "3g.40gb"), ("4g.40gb", "3g.40gb"), ("7g.80gb",)], name="MIG"
    )
    guard = Evaluate(command.guard).answer()
    assert (guard.code, guard.out) == (
        1,
        "there first: GPU 0: 7g.80gb -> 1g.10gb, 3g.40gb\nGPU 1: whole -> 3g.40gb, 4g.40gb",
    )
    assert not (tmp_path / "nvidia-smi.log").exists()
    run("python3", "-Ic", command.script)
    assert (tmp_path / "nvidia-smi.log").read_text().splitlines() == [
        *("mig -i 0 -dci", "mig -i 0 -dgi", "mig -i 0 -cgi 3g.40gb,1g.10gb -C"),
        *("-i 1 -mig 1", "mig -i 1 -cgi 3g.40gb,4g.40gb -C"),
    ]


def test_a_file_that_is_rewritten_keeps_its_bytes_that_are_not_utf_8(tmp_path):
    (file := tmp_path / "fstab").write_bytes(b"LABEL=donn\xe9es /data xfs\n")
    run("sh", "-ec", writing(str(file), f"{text_of(file)}more\n"))
    assert file.read_bytes() == b"LABEL=donn\xe9es /data xfs\nmore\n"
