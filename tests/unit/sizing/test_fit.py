import json
import random
import sys

import pytest

from hpcdeploy.spec import loader
from hpcdeploy.state import measured
from tests.support import BIN, NO_ROUTE, SAMPLES, hpcdeploy, run
from tests.unit.sizing.configs import SMALL

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "vocab_size": 32000,
}
CLUSTER = """\
version: 1
name: site
manage: []
networks: {fabric: {kind: infiniband, subnet: 10.9.0.0/24, speed: 200Gb/s, adapters: "mlx5_[0-3]"}}
nodes:
  big: {hosts: "g[1-4]", gpus: {model: h100-sxm, count: 8}, memory: 256GiB, addresses: {fabric: 10.9.0.0 + n}}
  old: {hosts: t1, gpus: {model: t4, count: 2}}
scheduler: {partitions: {train: {nodes: big, default: true}, any: {nodes: all}}}
"""
# Table 1 of the ZeRO paper (arXiv 1910.02054), in GB for stages 1, 2 and 3.
ZERO = {
    "7.5B": (
        "120 120 120, 52.5 41.3 30, 35.6 21.6 7.5, 31.4 16.6 1.88, 30.4 15.4 0.47, 30.1 15.1 0.12"
    ),
    "128B": "2048 2048 2048, 896 704 512, 608 368 128, 536 284 32, 518 263 8, 513 257 2",
    "1T": (
        "16000 16000 16000, 7000 5500 4000, 4750 2875 1000, 4187 2218 250, 4046 2054 62.5, "
        "4011 2013 15.6"
    ),
}


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "site.yaml").write_text(CLUSTER)
    return tmp_path / "site.yaml"


@pytest.mark.skipif(
    not SAMPLES.exists(), reason="the real configurations are not part of the project"
)
def test_real_configurations_are_counted_exactly(fit):
    expected = json.loads((SAMPLES / "models/expected.json").read_text())
    assert {
        name: fit(SAMPLES / "models" / f"{name}.json")["parameters"] for name in expected
    } == expected


@pytest.mark.parametrize("size", ZERO)
def test_table_1_of_the_zero_paper(fit, size):
    for gpus, row in zip((1, 4, 16, 64, 256, 1024), ZERO[size].split(", "), strict=True):
        for stage, cell in enumerate(row.split(), 1):
            held = fit(size, f"--train --gpus {gpus} --zero {stage}")["bytes_per_gpu"]
            last_digit = 10 ** -len(cell.partition(".")[2])
            total = (held["weights"] + held["gradients"] + held["optimizer"]) / 1e9
            assert total == pytest.approx(float(cell), abs=last_digit)


def test_training_takes_16_bytes_a_parameter_with_the_master_copy_under_optimizer(fit):
    held = fit("1B", "--train")["bytes_per_gpu"]
    assert (held["weights"], held["gradients"], held["optimizer"], held["kv_cache"]) == (
        2e9,
        2e9,
        12e9,
        0,
    )


def test_the_cache_under_each_kind_of_attention(fit):
    opt_13b = {
        **SMALL["opt"],
        "num_hidden_layers": 40,
        "hidden_size": 5120,
        "num_attention_heads": 40,
    }
    assert fit(opt_13b)["kv_bytes_per_token"] == 800 * 1024
    assert fit(LLAMA_70B)["kv_bytes_per_token"] == 327_680
    assert fit(SMALL["falcon"])["kv_bytes_per_token"] == 4 * 2 * 32 * 2
    assert fit(SMALL["deepseek"])["kv_bytes_per_token"] == 4 * (64 + 16) * 2
    assert [fit(LLAMA_70B, f"--kv-bits {bits}")["kv_bytes_per_token"] for bits in (8, 4)] == [
        163_840,
        92_160,
    ]


def test_the_cache_is_split_only_as_far_as_there_are_kv_heads(fit):
    caches = [fit(SMALL["llama"], f"--tp {tp}")["bytes_per_gpu"]["kv_cache"] for tp in (1, 2, 8)]
    assert caches == [4096 * 1024, 2048 * 1024, 2048 * 1024]


def test_quantised_weights_leave_embeddings_and_norms_alone(fit):
    tables = 2 * 32000 * 8192
    tables += 161 * 8192
    body = 68_976_648_192 - tables
    weights = [
        fit(LLAMA_70B, f"--weight-bits {bits}")["bytes_per_gpu"]["weights"] for bits in (8, 4)
    ]
    assert weights == [body + 2 * tables, body * 4.125 / 8 + 2 * tables]


def test_the_roofline_turns_from_memory_to_compute(fit):
    (found,) = fit("7B", "--gpu a100-sxm-80gb --context 1 --price 3.6")["hardware"]
    first, last = found["curve"][0], found["curve"][-1]
    assert (first["batch"], first["limit"], last["batch"], last["limit"]) == (
        1,
        "memory",
        256,
        "compute",
    )
    assert first["seconds_per_token"] == pytest.approx(14e9 / 2039e9, rel=1e-3)
    assert last["tokens_per_second"] == pytest.approx(312e12 / 14e9, rel=1e-3)
    assert last["cost_per_million_tokens"] == pytest.approx(1000 / last["tokens_per_second"])


def test_few_experts_are_read_for_one_token_and_all_for_many(fit):
    document = fit(
        {**SMALL["mixtral"], "num_local_experts": 16, "intermediate_size": 8192}, "--context 1"
    )
    curve = document["hardware"][0]["curve"]
    assert curve[0]["seconds_per_token"] * 3350e9 == pytest.approx(
        2 * document["active_parameters"], rel=0.02
    )
    assert curve[127]["seconds_per_token"] * 3350e9 == pytest.approx(
        2 * document["parameters"], rel=0.02
    )


def test_the_best_batch_is_the_last_that_keeps_the_latency_and_gpus_are_compared(fit):
    a100, h100 = fit(LLAMA_70B, "--gpu a100-sxm-80gb --gpu H100-SXM --gpus 4 --latency 20ms")[
        "hardware"
    ]
    for found in (a100, h100):
        batch = found["best"]["batch"]
        assert (
            found["curve"][batch - 1]["seconds_per_token"]
            <= 0.02
            < found["curve"][batch]["seconds_per_token"]
        )
    assert h100["best"]["batch"] > a100["best"]["batch"]
    assert fit(LLAMA_70B, "--gpus 4 --latency 1ms")["hardware"][0]["best"] is None


@pytest.mark.parametrize("seed", range(25))
def test_what_is_proposed_really_fits_and_one_gpu_or_host_fewer_does_not(fit, seed):
    chance = random.Random(seed)
    model = chance.choice([LLAMA_70B, "3B", "13B", "400B"])
    base = (
        f"--gpu {chance.choice(['l4', 'a100-sxm-40gb', 'h200'])} --context 2048 "
        f"{chance.choice(['', '--train'])}"
    )
    gpus = chance.choice([1, 2, 8, 16])
    (found,) = fit(model, f"{base} --gpus {gpus}")["hardware"]
    for remedy in found["remedies"]:
        assert not found["fits"]
        assert fit(model, f"{base} --gpus {gpus} {remedy}")["fits"]
    fewest = found["smallest"]["gpus"]
    assert fit(model, f"{base} --gpus {fewest} {found['smallest']['flags']}")["fits"]
    if 1 < fewest <= 512:
        (fewer,) = fit(model, f"{base} --gpus {fewest - 1 if fewest <= 8 else fewest - 8}")[
            "hardware"
        ]
        assert not fewer["fits"]
        assert all("--offload" in remedy or "--train" not in base for remedy in fewer["remedies"])


def test_recomputation_parallelism_and_offload_each_save_what_they_should(fit):
    def held(flags):
        return fit(LLAMA_70B, f"--train --gpus 8 {flags}")["bytes_per_gpu"]

    plain = held("")
    assert (
        held("--recompute none")["activations"]
        > plain["activations"]
        > 15 * held("--recompute full")["activations"]
    )
    assert held("--tp 8")["weights"] == pytest.approx(plain["weights"] / 8, rel=1e-3)
    assert plain["activations"] / 8 < held("--tp 8")["activations"] < plain["activations"] / 2
    assert held("--pp 8")["weights"] == pytest.approx(plain["weights"] / 8, rel=0.03)
    assert held("--pp 8")["activations"] == plain["activations"]
    assert held("--offload") == {**plain, "optimizer": 0}


def test_a_partition_gives_the_gpus_the_fabric_and_the_ram(fit, cluster):
    (found,) = fit("10B", f"--train --zero 3 --cluster {cluster}")["hardware"]
    assert (found["gpu"], found["gpus"], found["fits"]) == ("h100-sxm", 32, True)
    # Three passes of 20 GB around a ring of 32, through 4 x 25 GB/s.
    assert found["step_seconds"]["data_parallel"] == pytest.approx(3 * 31 / 32 * 20e9 / 100e9)
    # 32 GPUs hold the rest, but a quarter of the optimizer's 1.2 TB is more than a host's RAM.
    flags = "--train --zero 3 --recompute full --offload"
    assert (
        fit("100B", f"{flags} --gpus 32")["fits"],
        fit("100B", f"{flags} --cluster {cluster}")["fits"],
    ) == (
        True,
        False,
    )
    kinds = fit("10B", f"--cluster {cluster} --partition any")["hardware"]
    assert [(kind["gpu"], kind["gpus"]) for kind in kinds] == [("h100-sxm", 8), ("t4", 2)]


def test_gpus_that_mig_splits_are_not_counted_as_whole(fit, cluster):
    cluster.write_text(CLUSTER.replace("count: 8", "count: 8, mig: [3g.40gb, 3g.40gb]"))
    assert [
        kind["gpu"] for kind in fit("10B", f"--cluster {cluster} --partition any")["hardware"]
    ] == ["t4"]
    assert "MIG" in fit("10B", f"--cluster {cluster}", code=2)["problems"][-1]["message"]


def test_a_training_token_costs_at_least_six_operations_a_parameter(fit):
    (found,) = fit("1B", "--train --context 2 --price 3.6")["hardware"]
    assert found["cost_per_million_tokens"] == pytest.approx(
        1e6 * 6e9 / 989e12 * 3.6 / 3600, rel=1e-3
    )


def test_without_a_fabric_the_time_across_hosts_is_unknown(fit):
    times = [
        fit("1B", f"--train --gpus {n}")["hardware"][0]["step_seconds"]["data_parallel"]
        for n in (8, 16)
    ]
    assert times == [pytest.approx(2 * 7 / 8 * 2e9 / 450e9), None]


def test_the_slowest_measured_bandwidth_replaces_the_peak(fit, cluster):
    (before,) = fit("10B", f"--cluster {cluster}")["hardware"]
    measured.save(
        loader.load(cluster)[0],
        [("gpu.memory.bandwidth", {"g1": 2500, "g2": 2500, "g3": 1675}, "GB/s")],
    )
    measured.save(loader.load(cluster)[0], [("host.cpus", {"g1": 2}, "CPUs")])
    (after,) = fit("10B", f"--cluster {cluster}")["hardware"]
    assert before["memory_bandwidth"]["source"] == "catalogue peak"
    assert after["memory_bandwidth"]["source"].startswith("measured on g3")
    assert after["curve"][0]["seconds_per_token"] == pytest.approx(
        2 * before["curve"][0]["seconds_per_token"]
    )


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ({**LLAMA_70B, "hidden_size": None}, "", "hidden_size The key is missing"),
        ({**LLAMA_70B, "num_attention_heads": 60}, "", "60 does not divide the hidden size"),
        (
            {**LLAMA_70B, "num_key_value_heads": 7},
            "",
            "7 does not divide the number of attention heads",
        ),
        ({**LLAMA_70B, "num_hidden_layers": 0}, "", "num_hidden_layers 0 is not allowed"),
        ({**LLAMA_70B, "vocab_size": float("nan")}, "", "NaN is not allowed"),
        ({**LLAMA_70B, "tie_word_embeddings": "false"}, "", "without quotes"),
        ({**LLAMA_70B, "model_type": "mamba"}, "", "'mamba' is not known"),
        ({**SMALL["mixtral"], "num_experts_per_tok": 9}, "", "9 of 4 experts"),
        ("missing/config.json", "", "No such file"),
        ("8x7B", "", "not a size"),
        ("70", "", "not a size"),
        ("7B", "--gpus 0", "--gpus 0 is not allowed"),
        ("7B", "--gpu h100", "h100-nvl, h100-pcie, h100-sxm"),
        ("7B", "--zero 2", "only with --train"),
        ("7B", "--train --zero 4", "0 to 3"),
        ("7B", "--train --latency 5ms", "no meaning with --train"),
        ("7B", "--latency 50", "with a unit"),
        ("7B", "--price nan", "not a price"),
        ("7B", "--gpu t4 --gpu l4 --price 1", "t4, l4"),
        (LLAMA_70B, "--tp 3", "do not divide 64 heads"),
        (LLAMA_70B, "--tp 4 --gpus 6", "do not divide 6"),
    ],
)
def test_bad_input_exits_2_with_its_cause(fit, model, flags, cause):
    (found,) = fit(model, flags, code=2)["problems"]
    assert cause in f"{found['path']} {found['message']} {found['remedy']}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows_reads_the_same(fit, tmp_path, encoding):
    (tmp_path / "saved.json").write_bytes(
        json.dumps(LLAMA_70B, indent=1).replace("\n", "\r\n").encode(encoding)
    )
    assert fit(tmp_path / "saved.json")["bytes_per_gpu"] == fit(LLAMA_70B)["bytes_per_gpu"]


def test_the_report_marks_estimates_and_bounds_and_draws_the_curve(tmp_path):
    text = hpcdeploy("fit", "70B", "--plot", tmp_path / "curve.svg", prefix=NO_ROUTE).stdout
    for words in (
        "ESTIMATE",
        "DOES NOT FIT",
        "It fits there with --weight-bits 8",
        "--gpus 2",
        "Roofline bounds",
    ):
        assert words in text
    assert "1 x h100-sxm" in (tmp_path / "curve.svg").read_text()


def test_it_imports_no_framework():
    imported = run(sys.executable, "-X", "importtime", BIN / "hpcdeploy", "fit", "7B").stderr
    names = {line.rpartition("|")[2].strip().partition(".")[0] for line in imported.splitlines()}
    assert "hpcdeploy" in names
    assert not names & {
        "torch",
        "transformers",
        "numpy",
        "matplotlib",
        "huggingface_hub",
        "ansible_runner",
        "rattler",
    }


@pytest.mark.slow
def test_a_name_on_the_hub_is_downloaded_and_counted(fit):
    assert fit("distilbert/distilgpt2")["parameters"] == 81_912_576
