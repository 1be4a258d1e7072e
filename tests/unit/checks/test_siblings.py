"""What only a look at several hosts, or at the scheduler, can find."""

import pytest

from tests.standins import devinfo, smi_xml
from tests.unit.checks.runners import ip_address, stored, validated, words

GPUS = "gpus: {model: unknown, count: 8}"
FILE = (
    "networks: {f: {kind: infiniband, subnet: 10.0.0.0/24}}\n"
    f"nodes: {{g: {{hosts: 'g[1-3]', addresses: {{f: 10.0.0.0 + n}}, {GPUS}}}}}"
)


def rails(numbers=range(8), width=16, **keys):
    link = "/sys/class/infiniband/mlx5_{}/device/current_link_width:{}\n"
    return "".join(link.format(n, width) + devinfo(f"mlx5_{n}", **keys) for n in numbers)


def every(**changed):
    return {"gpu.state": smi_xml(every=changed)}


def clique(number):
    return {"gpu.state": smi_xml().replace("<fabric>", f"<fabric><cliqueId>{number}</cliqueId>")}


@pytest.mark.parametrize(
    ("odd", "check", "expected"),
    [
        (clique(2), None, ""),
        (every(busy=100, celsius=80, generation=5), None, ""),
        (every(top_generation=4), "gpu.siblings", "fail (slows-jobs): The GPUs: the highest PCIe"),
        (every(watts=500), "gpu.siblings", "fail (slows-jobs): The GPUs: the power limit is 500"),
        (every(vbios="97"), "gpu.siblings", "warn: The GPUs: the VBIOS is 97, and the other"),
        ({"gpu.state": smi_xml(vbios="97")}, "gpu.alike", "warn: GPU 7"),
        ({"net.rdma": rails(width=8)}, "net.rdma.alike.siblings", "fail (slows-jobs): The adap"),
        ({"net.rdma": rails(mtu=1024)}, "net.rdma.siblings", "fail (slows-jobs): f: mlx5_0 has"),
        ({"net.rdma": rails(speed=50)}, "net.rdma.siblings", "warn: f: its rails run at 200"),
        (
            {"net.rdma": rails(range(4)) + rails(range(4, 8), state="DOWN")},
            "net.rdma.siblings",
            "fail (breaks-jobs): f: 4 ports are active at full rate, and its siblings have 8",
        ),
        ({"net.links": ip_address("10.0.0.3", mtu=1500)}, "net.mtu.link.siblings", "fail (slows"),
        ({"net.links": ip_address("10.0.0.99")}, "net.mtu.link.address", "fail (breaks-jobs)"),
    ],
)
def test_the_odd_host_is_named_under_an_id_that_its_own_retest_cannot_clear(
    load, odd, check, expected
):
    answers = {
        f"g{n}": {"net.links": ip_address(f"10.0.0.{n}"), "net.rdma": rails(), **clique(1)}
        for n in (1, 2, 3)
    }
    answers["g3"] |= odd
    _, results = validated(load(FILE), answers, ["gpu", "net.rdma", "net.mtu.link"])
    alarms = [result for result in results if result.status in ("warn", "fail")]
    assert {result.hosts for result in alarms} == ({("g3",)} if check else set())
    assert words(alarms, check).startswith(expected)
    assert {result.id for result in alarms if result.status == "fail"} <= {check}
    assert not any(result.incomplete for result in results)


def test_a_host_is_not_found_to_be_like_siblings_that_were_not_looked_at(load):
    cluster = load(FILE.replace("nodes: {", "nodes: {h: {hosts: h9, addresses: {f: 10.0.0.9}}, "))
    answers = {"g3": {"net.rdma": rails(range(4))}, "h9": {"net.rdma": rails([0])}}
    survey, results = validated(cluster, answers, ["net.rdma"])
    assert "net.rdma.siblings" not in survey.verdicts(results, "g3")


HELD = "<processes><process_info><used_memory>70000 MiB</used_memory></process_info></processes>"


@pytest.mark.parametrize(
    ("state", "xml", "expected"),
    [
        (None, smi_xml(more=HELD), "warn: GPU 7: a process holds 70000 MiB"),
        (None, smi_xml(more=HELD, busy=90), ""),
        (None, smi_xml(every={"more": HELD}), ""),
        ("idle", smi_xml(every={"more": HELD}), "warn"),
        ("idle", smi_xml(), "pass"),
        ("mixed", smi_xml(more=HELD), ""),
    ],
)
def test_a_process_on_a_gpu_is_left_over_only_where_no_job_runs(load, state, xml, expected):
    file = f"nodes: {{g: {{hosts: g1, roles: [controller, compute], {GPUS}}}}}\n"
    cluster = load(file + ("scheduler: {kind: slurm}" if state else "manage: []"))
    nodes = {"scheduler.nodes": {"": stored(f"g1|a|{state}|9|9|(null)|none\n")}}
    _, results = validated(cluster, {"g1": {"gpu.state": xml}}, ["gpu"], pieces=nodes)
    said = words(results, "gpu.leftovers")
    assert said.startswith(expected) if expected else not said
