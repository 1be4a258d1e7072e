import random

import pytest

from hpcdeploy.checks import gpus, hosts, mpi, network, scheduler
from hpcdeploy.probe.command import Output
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.schedulers import slurm
from tests.support import SAMPLES

GIB = 2**30


def printed(text, code=0):
    return Output(code, text, "")


def test_less_hardware_than_declared_fails_and_the_kernels_share_does_not():
    assert [hosts.judge_cpus(64, found).status for found in (32, 64, 128)] == ["fail", "pass", "pass"]
    assert [hosts.judge_memory(512 * GIB, found * GIB).status for found in (480, 503)] == ["fail", "pass"]


@pytest.mark.parametrize(
    ("answer", "status"),
    [(printed("/home\n"), "pass"), (printed("/\n"), "warn"), (printed("", 2), "fail"), (Unknown("no answer"), "fail")],
)
def test_mounts(answer, status):
    assert hosts.judge_mount("/home", answer).status == status


@pytest.mark.parametrize(
    ("state", "status"),
    [("idle", "pass"), ("mixed-", "pass"), ("idle*", "fail"), ("inval", "fail"), ("down", "fail"), ("drained", "warn")],
)
def test_node_states(state, status):
    node = slurm.read_nodes(f"n1|a|{state}|none\nn1|b|{state}|none\n")["n1"]
    assert scheduler.judge_node(node).status == status


def test_a_job_must_run_on_the_host_and_as_the_user():
    answers = [printed("ran n1 ada\n"), printed("ran n1 root\n"), printed("ran n2 ada\n"), printed("ran n1 ada\n", 1)]
    assert [scheduler.judge_job("p", "ada", "n1", a).status for a in answers] == ["pass", "fail", "fail", "fail"]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("rank 1 of 2 sum 3 3\nrank 0 of 2 sum 3 3\n", "sum to 3"),
        ("rank 0 of 1 sum 1 1\nrank 0 of 1 sum 1 1\n", "world size 1"),
        ("rank 0 of 2 sum 3 3\n", "1 of 2 ranks"),
        ("rank 1 of 2 sum 3 4\nrank 0 of 2 sum 3 3\n", "the sum is 4, not 3"),
    ],
)
def test_an_all_reduce_needs_every_rank_the_world_size_and_the_sum(output, words):
    result = mpi.judge_allreduce("e", ("a", "b"), 2, printed(output))
    assert words in result.message
    assert (result.status == "pass") == (words == "sum to 3")


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_hosts_with_a_bad_port_are_blamed(seed):
    chance = random.Random(seed)
    names = [f"n{number}" for number in range(chance.randint(3, 40))]
    bad = chance.sample(names, chance.randint(0, min(len(names) - 2, 6)))
    ports = dict.fromkeys(names, 9000) | {name: chance.choice([0, 1500]) for name in bad}
    assert network.locate(names, 9000, lambda pairs: {(a, b): min(ports[a], ports[b]) for a, b in pairs}) == ports


LISTING = "<nvidia_smi_log>" + "<gpu><product_name>NVIDIA H100 80GB HBM3</product_name></gpu>" * 7 + "</nvidia_smi_log>"


@pytest.mark.parametrize(
    ("declared", "output", "statuses"),
    [
        ("h100-sxm, count: 7", printed(LISTING), ("pass", "pass")),
        ("h100-sxm, count: 8", printed(LISTING), ("fail", "pass")),
        ("h100-pcie, count: 7", printed(LISTING), ("pass", "fail")),
        ("h100-sxm, count: 7", printed(LISTING[:-9]), ("fail", "skip")),
        ("h100-sxm, count: 7", printed("", 127), ("fail", "skip")),
    ],
)
def test_gpus(load, declared, output, statuses):
    group = load(f"nodes: {{g: {{hosts: g1, gpus: {{model: {declared}}}}}}}").spec.nodes["g"]
    models = gpus.read_models(output)
    assert (gpus.judge_count(group, models).status, gpus.judge_model(group, models).status) == statuses


@pytest.mark.skipif(not SAMPLES.exists(), reason="the recordings are not part of the project")
@pytest.mark.parametrize(
    ("name", "declared"),
    [("2xrtx-a5000_590", "RTX A5000, count: 2"), ("t4_515", "t4"), ("a100-sxm4-80gb-mig_535", "a100-sxm-80gb")],
)
def test_recorded_gpus_match_their_description(load, name, declared):
    group = load(f"nodes: {{g: {{hosts: g1, gpus: {{model: {declared}}}}}}}").spec.nodes["g"]
    models = gpus.read_models(printed((SAMPLES / "recorded/nvidia-smi-xml" / f"{name}.xml").read_text()))
    assert gpus.judge_model(group, models).status == "pass"
    assert gpus.judge_count(group, models).measured >= group.gpu_count
