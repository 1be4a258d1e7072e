"""Predictions against real tensors, and `--measure`, in an environment that `apply` installed."""

import json
from pathlib import Path

import pytest

from tests.support import hpcdeploy, run
from tests.unit.sizing.configs import SMALL, WITH_VISION

pytestmark = pytest.mark.slow

FILE = """\
version: 1
name: here
connection: local
become: false
nodes: {here: {hosts: localhost}}
software: {prefix: software}
environments: {llm: {recipe: pytorch, pip: [transformers, accelerate, lm-eval]}}
"""
ALL = SMALL | WITH_VISION
TRAINED = ["llama", "mixtral", "gemma3_text", "falcon", "gpt2", "opt", "deepseek", "qwen3", "phi3"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    file = tmp_path_factory.mktemp("llm") / "cluster.yaml"
    file.write_text(FILE)
    hpcdeploy("apply", file, "--no-validate")
    return file


@pytest.fixture(scope="module")
def real(cluster):
    script = (
        f". {cluster.parent}/software/activate/llm; python {Path(__file__).with_name('weigh.py')}"
    )
    return json.loads(
        run("sh", "-ec", script, input=json.dumps([ALL, TRAINED])).stdout.splitlines()[-1]
    )


@pytest.mark.parametrize("name", ALL)
def test_predictions_match_the_tensors(fit, real, name):
    weighed = dict(real[name])
    assert "error" not in weighed, weighed
    served = fit(ALL[name], "--batch 2 --context 128")
    assert served["parameters"] == weighed.pop("parameters")
    if name in SMALL:
        cache = served["bytes_per_gpu"]["kv_cache"] - 2 * served["state_bytes_per_sequence"]
        assert cache == pytest.approx(weighed.pop("kv_cache"), rel=0.01)
    for flags, sizes in weighed.items():
        predicted = fit(SMALL[name], f"--train --batch 2 --context 128 {flags}")["bytes_per_gpu"]
        for key, size in sizes.items():
            assert predicted[key] == pytest.approx(
                size, rel=0.2 if key == "activations" else 0.02
            ), (flags, key)


def test_measure_sweeps_distilgpt2_on_the_cpu(fit, cluster, tmp_path):
    document = fit(
        "distilbert/distilgpt2",
        f"--measure --cluster {cluster} --context 64 --batch 8 --plot {tmp_path}/a.svg --quality "
        "basics",
    )
    rows = document["measured"]["batches"]
    assert [row["batch"] for row in rows] == [1, 2, 4, 8]
    bandwidth = document["hardware"][0]["memory_bandwidth"]["bytes_per_second"]
    # At batch 1: every 32-bit weight but the position table, and the cache.
    read = 4 * (81_912_576 - 1024 * 768) + 64 * document["kv_bytes_per_token"]
    assert rows[0]["bandwidth_utilisation"] == pytest.approx(
        read / rows[0]["seconds_per_token"] / bandwidth
    )
    whole, eight, four = (entry["value"] for entry in document["measured"]["perplexity"])
    assert 20 < whole < 100
    assert 0 < abs(eight - whole) < 0.03 * whole < four - whole
    assert "measured" in (tmp_path / "a.svg").read_text()
    quality = document["measured"]["quality"]
    print(quality)
    assert [score["weight_bits"] for score in quality] == [16, 8, 4]
    assert quality[0]["score"] - 2 * quality[0]["error"] > 1 / 3
    assert quality[0]["weight_bytes"] > quality[1]["weight_bytes"] > quality[2]["weight_bytes"]
