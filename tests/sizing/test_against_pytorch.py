"""Predictions against real tensors, and `--measure`, in an environment that `apply` installed."""

import json
from pathlib import Path

import pytest

from tests.sizing.configs import SMALL
from tests.support import hpcdeploy, run

pytestmark = pytest.mark.slow

FILE = """\
version: 1
name: here
connection: local
become: false
nodes: {here: {hosts: localhost}}
software: {prefix: software}
environments: {llm: {recipe: pytorch, packages: transformers}}
"""
# transformers caches keys and values for every head in these, where serving engines keep the
# compact form.
EXPANDED = {
    "falcon-new": 8 / 2,
    "deepseek": 8 * (48 + 48) / 80,
    "deepseek-full-queries": 8 * (48 + 48) / 80,
}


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
    return json.loads(run("sh", "-ec", script, input=json.dumps(SMALL)).stdout)


@pytest.mark.parametrize("name", SMALL)
def test_predictions_match_the_tensors(fit, real, name):
    weighed = dict(real[name])
    served = fit(SMALL[name], "--batch 2 --context 128")
    assert served["parameters"] == weighed.pop("parameters")
    assert served["bytes_per_gpu"]["kv_cache"] * EXPANDED.get(name, 1) == pytest.approx(
        weighed.pop("kv_cache"), rel=0.02
    )
    for flags, sizes in weighed.items():
        predicted = fit(SMALL[name], f"--train --batch 2 --context 128 {flags}")["bytes_per_gpu"]
        for key, size in sizes.items():
            assert predicted[key] == pytest.approx(
                size, rel=0.2 if key == "activations" else 0.02
            ), (flags, key)


def test_measure_sweeps_distilgpt2_on_the_cpu(fit, cluster, tmp_path):
    document = fit(
        "distilbert/distilgpt2",
        f"--measure --cluster {cluster} --context 64 --plot {tmp_path}/a.svg",
    )
    rows = document["measured"]["batches"]
    assert [row["batch"] for row in rows] == [1, 2, 4, 8, 16, 32, 64, 128, 256]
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
