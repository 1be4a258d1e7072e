"""Today's families, quantised checkpoints, the layouts that engines run, and adapters."""

import json
import struct
from pathlib import Path

import pytest

import hpcdeploy
from hpcdeploy.sizing.measure import questions
from tests.support import NO_ROUTE, hpcdeploy_json
from tests.unit.sizing.configs import SMALL
from tests.unit.sizing.test_fit import LLAMA_70B

MODELS = Path(__file__).with_name("models")


@pytest.mark.parametrize(
    ("name", "parameters", "cache"),
    [
        ("qwen3", 671_328, 98_304),
        ("qwen3_moe", 841_824, 98_304),
        ("gemma3_text", 623_328, 36_864),
        ("gemma3", 662_560, 36_864),
        ("llama4_text", 480_864, 28_672),
        ("phi3", 523_488, 49_152),
        ("gpt_oss", 1_297_140, 61_440),
        ("glm4_moe", 861_408, 98_304),
        ("kimi_k2", 748_992, 30_720),
        ("mistral3", 726_816, 98_304),
        ("qwen3_5_text", 428_776, 16_384),
    ],
)
def test_families(fit, name, parameters, cache):
    found = fit(MODELS / f"{name}.json", "--context 64")
    held = found["bytes_per_gpu"]["kv_cache"] - found["state_bytes_per_sequence"]
    assert (found["parameters"], held) == (parameters, cache)


@pytest.mark.parametrize(
    ("name", "weights", "cache"),
    [
        ("sidecar-fp8", 2_757_120, 512),
        ("sidecar-nvfp4", 1_782_272, 1024),
        ("awq.json", 1_686_528, 1024),
    ],
)
def test_a_checkpoint_is_sized_as_it_is_stored(fit, name, weights, cache):
    found = fit(MODELS / name)
    assert (found["bytes_per_gpu"]["weights"], found["kv_bytes_per_token"]) == (weights, cache)
    assert fit(MODELS / name, "--weight-bits 16")["bytes_per_gpu"]["weights"] == 4_985_344


@pytest.mark.parametrize(
    ("stored", "bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 4.16),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mlp"]}, 14.6),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {
                    "a": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
                },
            },
            4.5,
        ),
    ],
)
def test_bits_a_weight_of_each_method(fit, stored, bits):
    tables = 2 * 32000 * 8192
    found = fit({**LLAMA_70B, "quantization_config": stored})
    body = found["bytes_per_gpu"]["weights"] - 2 * tables
    assert 8 * body / (found["parameters"] - tables) == pytest.approx(bits, rel=0.01)


def test_only_layouts_that_vllm_takes_are_proposed_and_their_flags_are_given(fit):
    (found,) = fit(MODELS / "kv-heads-and-tp.json", "--gpus 5")["hardware"]
    assert "--tensor-parallel-size 1 --pipeline-parallel-size 5" in found["command"]
    assert (
        "KV heads"
        in fit(MODELS / "kv-heads-and-tp.json", "--tp 5", code=2)["problems"][0]["message"]
    )
    (found,) = fit("7B", "--train --zero 3 --gpus 8")["hardware"]
    assert "--fsdp_sharding_strategy FULL_SHARD" in found["command"]


def test_experts_stay_whole_where_cutting_them_would_cut_their_blocks(fit):
    shape = {
        "hidden_size": 1024,
        "head_dim": 128,
        "moe_intermediate_size": 384,
        "mlp_only_layers": [],
    }
    stored = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (found,) = fit({**SMALL["qwen3_moe"], **shape, "quantization_config": stored}, "--gpus 2")[
        "hardware"
    ]
    assert (found["layout"]["tensor"], found["layout"]["expert"]) == (2, 2)


def test_expert_parallelism_deals_out_the_experts_alone(fit):
    whole = fit("30B-A3B")
    assert (whole["parameters"], whole["active_parameters"]) == (30e9, pytest.approx(3e9, rel=0.02))
    (found,) = fit("30B-A3B", "--ep 8")["hardware"]
    assert 60e9 / 8 < found["bytes_per_gpu"]["weights"] < 60e9 / 8 + 6e9
    assert "--data-parallel-size 8 --enable-expert-parallel" in found["command"]


def test_lora_trains_adapters_and_qlora_fits_70b_on_one_gpu(fit):
    flags = "--train --recompute full --context 1024"
    lora, qlora = (fit(LLAMA_70B, f"{flags} --{kind} 16") for kind in ("lora", "qlora"))
    # Inputs and outputs of q and o, of k and v, and of the network's three.
    adapters = 80 * 16 * (2 * 16384 + 2 * 9216 + 3 * 36864)
    assert lora["bytes_per_gpu"]["optimizer"] == qlora["bytes_per_gpu"]["optimizer"] == 8 * adapters
    assert lora["bytes_per_gpu"]["weights"] == 2 * lora["parameters"] + 4 * adapters
    assert (lora["fits"], qlora["fits"]) == (False, True)


def test_an_unknown_type_is_counted_from_its_headers(fit, tmp_path):
    shapes = {"model.embed_tokens.weight": [1000, 256]}
    shapes |= {f"model.layers.{n}.self_attn.k_proj.weight": [64, 256] for n in range(4)}
    header = json.dumps({name: {"shape": shape, "dtype": "BF16"} for name, shape in shapes.items()})
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    found = fit({**SMALL["llama"], "model_type": "next_year"})
    assert (found["counted_from"], found["parameters"]) == ("safetensors", 256_000 + 4 * 64 * 256)
    assert found["kv_bytes_per_token"] == 4 * 128 * 2


def test_with_no_network_a_name_on_the_hub_is_tried_once():
    found = hpcdeploy_json("fit", "nobody/nothing", prefix=NO_ROUTE, code=1)
    assert found["problems"][0]["code"] == "hub"


def test_the_api_gives_what_the_command_does(fit):
    assert (
        hpcdeploy.fit("70B", gpu="h200", weight_bits=8).hardware
        == fit("70B", "--gpu h200 --weight-bits 8")["hardware"]
    )


def test_no_place_of_the_right_ending_is_favoured():
    places = [question["right"] for question in questions()]
    assert max(map(places.count, range(3))) - min(map(places.count, range(3))) <= 1
