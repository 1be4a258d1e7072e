"""The parameters of vision towers, each with its projection into the language model."""

from collections.abc import Callable
from typing import NamedTuple

from hpcdeploy.sizing.config import Config


class Vision(NamedTuple):
    # The language model's family.
    text: str
    # Of the tower's section, the whole file and the language model's width.
    parameters: Callable[[Config, Config, int], int]
    tied: bool = False


def _biased(outputs: int, inputs: int) -> int:
    return outputs * (inputs + 1)


def _vit_layer(width: int, inner: int) -> int:
    """Two LayerNorms, attention and an ungated network, all with biases."""
    return 4 * width + 4 * _biased(width, width) + _biased(inner, width) + _biased(width, inner)


def _shape(tower: Config) -> tuple[int, ...]:
    """Width, the feed-forward network's width, layers, and the values in one patch."""
    tower = tower.with_aliases(num_hidden_layers="depth", num_channels="in_channels")
    patch = tower.number("patch_size") ** 2 * tower.number("num_channels", 3)
    shape = tower.numbers("hidden_size", "intermediate_size", "num_hidden_layers")
    return *shape, patch * tower.number("temporal_patch_size", 1)


def _patches(tower: Config) -> int:
    return (tower.number("image_size") // tower.number("patch_size")) ** 2


def _siglip(tower: Config, _: Config, hidden: int) -> int:
    width, inner, layers, patch = _shape(tower)
    # The pooling head has a probe in place of one LayerNorm.
    head = _vit_layer(width, inner) - width if tower.flag("vision_use_head", True) else 0
    body = _biased(width, patch) + layers * _vit_layer(width, inner) + head
    return body + (_patches(tower) + 3 + hidden) * width


def _pixtral(tower: Config, whole: Config, hidden: int) -> int:
    width, inner, layers, patch = _shape(tower)
    body = width * (patch + 1 + layers * (2 + 4 * width + 3 * inner))
    merger = width + (width * whole.number("spatial_merge_size", 2)) ** 2
    biases = 2 if whole.flag("multimodal_projector_bias", False) else 0
    return body + merger + hidden * (width + hidden + biases)


def _llama4(tower: Config, _: Config, hidden: int) -> int:
    width, inner, layers, patch = _shape(tower)
    body = width * (patch + _patches(tower) + 6) + layers * _vit_layer(width, inner)
    into, out = (tower.number(f"projector_{end}_dim", 4096) for end in ("input", "output"))
    return body + into * inner + out * out + hidden * tower.number("vision_output_dim", 7680)


def _qwen(tower: Config) -> Config:
    return tower.with_defaults(patch_size=14, temporal_patch_size=2, spatial_merge_size=2)


def _qwen2_5(tower: Config, _: Config, hidden: int) -> int:
    width, inner, layers, patch = _shape(_qwen(tower))
    merged = width * tower.number("spatial_merge_size", 2) ** 2
    layer = _vit_layer(width, inner) - 2 * width + _biased(inner, width)
    return width * (patch + 1) + layers * layer + _biased(merged + hidden, merged)


def _qwen3(tower: Config, whole: Config, hidden: int) -> int:
    width, inner, layers, patch = _shape(_qwen(tower.with_defaults(patch_size=16)))
    merged = width * tower.number("spatial_merge_size", 2) ** 2
    merger = _biased(merged + hidden, merged)
    positions = tower.number("num_position_embeddings", 2304)
    body = _biased(width, patch) + (positions + 2) * width + layers * _vit_layer(width, inner)
    # Qwen3-VL also feeds some of the tower's layers into the language model.
    taps = tower.indexes("deepstack_visual_indexes") if "_vl" in whole.get("model_type") else None
    return body + merger + len(taps or ()) * (merger + 2 * merged)


def _glm(tower: Config, _: Config, hidden: int) -> int:
    tower = _qwen(tower.with_defaults(image_size=336))
    width, inner, layers, patch = _shape(tower)
    bias = 3 if tower.flag("attention_bias", False) else 0
    body = width * (patch + _patches(tower) + 3 + layers * (2 + bias + 4 * width + 3 * hidden))
    merged = width * tower.number("spatial_merge_size") ** 2
    return body + _biased(hidden, merged) + hidden * (hidden + 2 + 3 * inner)


def _moonvit(tower: Config, _: Config, hidden: int) -> int:
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers")
    width, inner, layers, patch = _shape(tower.with_aliases(**{key: f"vt_{key}" for key in keys}))
    positions = tower.number("pos_emb_height", 64) * tower.number("pos_emb_width", 64)
    body = _biased(width, patch) + (positions + 4) * width + layers * _vit_layer(width, inner)
    return body + _biased(4 * width + hidden, 4 * width)


VISION = {
    "gemma3": Vision("gemma3_text", _siglip, tied=True),
    "mistral3": Vision("mistral", _pixtral),
    "llama4": Vision("llama4_text", _llama4),
    "qwen2_5_vl": Vision("qwen2", _qwen2_5),
    "qwen3_vl": Vision("qwen3", _qwen3),
    "qwen3_vl_moe": Vision("qwen3_moe", _qwen3),
    "qwen3_5": Vision("qwen3_5_text", _qwen3),
    "qwen3_5_moe": Vision("qwen3_5_moe_text", _qwen3),
    "glm4v": Vision("glm4", _glm),
    "glm4v_moe": Vision("glm4_moe", _glm),
    "kimi_k25": Vision("kimi_k2", _moonvit),
}
