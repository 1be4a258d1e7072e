import re

from hpcdeploy.agent.changes import rdma
from hpcdeploy.agent.changes.links import Device

RAILS = [f"mlx5_{number}" for number in range(8)]


def adapter(root, name, interface, layer="InfiniBand", model="0x1021", state="LinkUp"):
    folder = root / "sys/class/infiniband" / name
    (folder / "device/net" / interface).mkdir(parents=True)
    (folder / "ports/1").mkdir(parents=True)
    (folder / "device/device").write_text(f"{model}\n")
    (folder / "ports/1/link_layer").write_text(f"{layer}\n")
    (folder / "ports/1/phys_state").write_text(f"5: {state}\n")


def chosen(root, addresses, rails):
    present = {
        name: Device(name, "", name.startswith("ib"), 1500, True, (f"{address}/24",), False)
        for name, address in addresses.items()
    }
    nccl, _ = rdma.choices(rails[0].subnet, rails, present, str(root))
    return re.findall(r"(mlx5_\d+):1", nccl.what)


def test_all_infiniband_rails_are_used_though_one_has_an_address_and_one_is_down(tmp_path):
    for number, name in enumerate(RAILS):
        adapter(tmp_path, name, f"ib{number}", state="Polling" if number == 5 else "LinkUp")
    adapter(tmp_path, "mlx5_8", "ib8", model="0x101b")
    adapter(tmp_path, "mlx5_9", "eno1", layer="Ethernet")
    assert chosen(tmp_path, {"ib0": "10.1.0.1"}, [rdma.Rail("10.1.0.0/24")]) == RAILS
    listed = [rdma.Rail("10.1.0.0/24", ("mlx5_0", "mlx5_1"))]
    assert chosen(tmp_path, {"ib0": "10.1.0.1"}, listed) == RAILS[:2]


def test_the_nvswitches_own_ports_are_not_given_to_nccl(tmp_path):
    for number in range(12):
        adapter(tmp_path, f"mlx5_{number}", f"ib{number}")
        vpd = b"\x82\xffSMDL=SW_MNG" if number >= 8 else b"\x82\xffConnectX-7"
        (tmp_path / f"sys/class/infiniband/mlx5_{number}/device/vpd").write_bytes(vpd)
    assert chosen(tmp_path, {"ib0": "10.1.0.1"}, [rdma.Rail("10.1.0.0/24")]) == RAILS


def test_an_adapter_is_left_out_where_the_rails_are_declared_one_by_one(tmp_path):
    for number, name in enumerate(RAILS[:3]):
        adapter(tmp_path, name, f"ib{number}")
    rails = [rdma.Rail("10.1.0.0/24"), rdma.Rail("10.2.0.0/24")]
    assert chosen(tmp_path, {"ib0": "10.1.0.1", "ib1": "10.2.0.1"}, rails) == RAILS[:2]


def test_all_roce_rails_in_one_subnet_are_used(tmp_path):
    for number, name in enumerate(RAILS[:3]):
        adapter(tmp_path, name, f"eth{number}", layer="Ethernet")
    addresses = {"eth0": "10.1.0.1", "eth1": "10.1.0.2", "eth2": "10.0.0.1"}
    assert chosen(tmp_path, addresses, [rdma.Rail("10.1.0.0/24")]) == RAILS[:2]
