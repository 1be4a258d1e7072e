"""A model of a type that `families` lacks, from the names and shapes of its tensors."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.sizing import blocks
from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.families.parts import depth
from hpcdeploy.sizing.model import Block, Cache, CountedFrom, Experts, Model, Split, Weight, join

# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks|layer)\.(\d+)\.(.+)")
_TOWER = re.compile(r"vis(ion|ual)|audio|image|projector")
_TABLE = re.compile(r"(embed_tokens|embed_in|embed|wte|embeddings)\.weight$")
_HEAD = re.compile(r"(lm_head|embed_out|^head|^output)\.weight$")
# Engines load neither these buffers nor the layers for speculative decoding.
_NOT_LOADED = re.compile(r"(^|\.)mtp[._]|inv_freq$|\.masked_bias$|\.(attn|attention)\.bias$")
_SCALE = re.compile(r"scale(s|_2|_inv)?$|zeros$|zero_point$|g_idx$|_shape$|\.weight\.|SCB$")
_RECURRENT = re.compile(r"A_log|conv|mamba|linear_attn|time_")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # As safetensors names it. None for a tensor that was not read from a checkpoint.
    dtype: str | None = None

    @property
    def bits(self) -> int:
        return int(found[0]) if (found := re.search(r"\d+", self.dtype or "16")) else 8


def read_headers(folder: Path) -> list[Tensor]:
    """Of the checkpoint in a folder, if it has one. No weights are read."""
    files = sorted(folder.glob("model*.safetensors"))
    if (index := folder / "model.safetensors.index.json").exists():
        names = Config.read(index).required_section("weight_map").values.values()
        listed = sorted({folder / str(name) for name in names})
        files = listed if any(file.exists() for file in listed) else []
    elif (
        files
        and (shards := re.search(r"-of-(\d+)\.", files[0].name))
        and len(files) != int(shards[1])
    ):
        message = f"The folder has {len(files)} of {int(shards[1])} safetensors files."
        raise BadInput(Problem("bad-model", message, "Download the rest.", file=str(folder)))
    return [tensor for file in files for tensor in _header(file)]


def _header(file: Path) -> list[Tensor]:
    try:
        with file.open("rb") as stream:
            if (length := int.from_bytes(stream.read(8), "little")) > _MAX_HEADER_BYTES:
                raise ValueError
            return [
                Tensor(name, tuple(map(int, entry["shape"])), str(entry["dtype"]))
                for name, entry in json.loads(stream.read(length)).items()
                if name != "__metadata__"
            ]
    except OSError as error:
        message = f"{error.strerror}."
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        message = "This is not a safetensors file. A clone made without Git LFS has only pointers."
    raise BadInput(Problem("bad-model", message, "Download it again.", file=str(file)))


def build(config: Config) -> tuple[Config, list[Tensor]] | None:
    """On the meta device, with transformers' own code and never the checkpoint's.

    Also gives the configuration with its defaults. None if transformers lacks the type.
    """
    import torch
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    transformers.logging.set_verbosity_error()
    # These keys can name code or kernels to download.
    dropped = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")
    values = json.loads(
        json.dumps(config.values),
        object_hook=lambda own: {k: v for k, v in own.items() if not k.endswith(dropped)},
    )
    try:
        built = transformers.AutoConfig.for_model(**values)
        kind = transformers.AutoModelForImageTextToText
        if type(built) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            kind = transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = kind.from_config(built, trust_remote_code=False)
    except Exception as error:  # Each model's code raises what it likes.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        message = f"transformers cannot build it as a language model: {cause}."
        raise config.error("model_type", message, "For an estimate give a size, as 70B.") from None
    tensors = [Tensor(name, tuple(tensor.shape)) for name, tensor in model.named_parameters()]
    return config.with_values(**built.to_dict()), tensors


def from_tensors(
    whole: Config, tensors: Iterable[Tensor], source: CountedFrom, packed_bits: int
) -> Model:
    """`packed_bits` is the size of a weight in a tensor of integers."""
    config = _usual_keys(whole.section("text_config") or whole.section("llm_config") or whole)
    by_layer: list[list[Weight]] = [[] for _ in depth(config)]
    first, last = [], []
    tied = whole.flag("tie_word_embeddings", config.flag("tie_word_embeddings", False))
    for tensor in tensors:
        if _NOT_LOADED.search(tensor.name):
            continue
        weight = _weight(tensor, packed_bits)
        if _TOWER.search(tensor.name):
            first.append(weight._replace(name="vision", linear=False))
        elif found := _LAYER.search(tensor.name):
            if int(found[1]) < len(by_layer):
                name = found[2].removesuffix(".weight")
                by_layer[int(found[1])].append(weight._replace(name=name))
        elif _HEAD.search(tensor.name):
            last += [] if tied else [weight._replace(name="lm_head")]
        else:
            name = "embed_tokens" if _TABLE.search(tensor.name) else tensor.name
            first.append(weight._replace(name=name, linear=False))
    if not all(by_layer):
        message = f"The checkpoint has no tensors for layer {by_layer.index([])}."
        raise whole.error(None, message, "For an estimate give a size, as 70B.")
    return Model(
        whole.get("model_type"),
        config.number("hidden_size"),
        config.number("vocab_size"),
        tuple(_layer(config, index, weights) for index, weights in enumerate(by_layer)),
        tuple(first),
        tuple(last),
        config.number("max_position_embeddings", 0, low=-1) or None,
        counted_from=source,
    )


def _usual_keys(config: Config) -> Config:
    others = {
        "hidden_size": ("d_model", "n_embd", "n_embed"),
        "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
        "num_attention_heads": ("n_head", "n_heads", "num_heads"),
        "num_key_value_heads": ("num_kv_heads", "multi_query_group_num", "num_attention_groups"),
        "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
        "num_experts_per_tok": ("top_k_experts", "moe_top_k", "moe_k", "num_experts_per_token"),
        "vocab_size": ("padded_vocab_size",),
    }
    found = {key: name for key, names in others.items() for name in names if config.get(name)}
    return config.with_aliases(**found)


def _weight(tensor: Tensor, packed_bits: int) -> Weight:
    values, shape = math.prod(tensor.shape), tensor.shape or (1,)
    stored = values * tensor.bits // 8
    if tensor.dtype and _SCALE.search(tensor.name):
        return Weight(tensor.name, 0, split="outputs", stored=stored)
    if packed := bool(tensor.dtype and tensor.dtype[0] in "IU"):
        values = values * tensor.bits // min(packed_bits, tensor.bits)
    linear = len(shape) > 1 and not re.search(r"conv|router|\.gate\.|bias|norm", tensor.name)
    outputs = max(math.prod(shape[:-1]) if linear else values, 1)
    split: Split | None = "outputs" if len(shape) > 1 else None
    weight = Weight(tensor.name, outputs, values // outputs, linear, split)
    # Wider floats are cast when they are loaded.
    return weight._replace(stored=stored) if packed or tensor.bits < 16 else weight


def _layer(config: Config, index: int, weights: list[Weight]) -> Block:
    hidden = config.number("hidden_size")
    total = config.number("num_experts", 1, low=0) or 1
    used = min(config.number("num_experts_per_tok", total, low=0) or total, total)
    # Whether each expert has a tensor or all share one, they are counted as they come.
    weights = [
        weight._replace(experts=1) if re.search(r"(^|\.)experts\.", weight.name) else weight
        for weight in weights
    ]
    experts = Experts(total, used) if any(weight.experts for weight in weights) else None
    width = sum(w.parameters * (used / total if w.experts else 1) for w in weights) / hidden
    # A layer keeps about as many values as its matrices have outputs, and a third more.
    block = Block(tuple(weights), experts=experts)
    block = block._replace(saved=block.saved._replace(split=4 / 3 * width))
    norms = blocks.rms_norms(hidden)._replace(weights=())
    return join(block, norms, _attention(config, index, weights))


def _attention(config: Config, index: int, weights: list[Weight]) -> Block:
    """The cache, from the widths of keys and values if they show, or else from the usual keys."""
    names = " ".join(weight.name for weight in weights)
    # Packed matrices hide their shape.
    widths = {w.name.rpartition(".")[2]: w.outputs for w in weights if w.linear and w.inputs > 8}
    attends = re.search(r"(?<!linear_)attn|attention\.|q_proj", names)
    is_recurrent = (_RECURRENT.search(names) and "k_proj" not in widths) or "A_log" in names
    does_both = "k_proj" in widths and "mamba" in names
    if (not attends or is_recurrent) and not does_both:
        return Block()
    heads = config.number("num_attention_heads")
    kv_heads = 1 if config.get("multi_query") else config.number("num_key_value_heads", heads)
    size = config.number("head_dim", config.number("hidden_size") // heads)
    values = 2 * kv_heads * size
    if config.get("kv_lora_rank"):
        values, kv_heads = sum(config.numbers("kv_lora_rank", "qk_rope_head_dim")), 1
    elif "k_proj" in widths:
        values = widths["k_proj"] + widths.get("v_proj", widths["k_proj"])
    kinds = config.get("layer_types")
    slides = isinstance(kinds, list) and kinds[index : index + 1] == ["sliding_attention"]
    window = config.number("sliding_window", 0, low=0) if slides else 0
    block = Block(cache=Cache(values, kv_heads, 2 * heads * size, window), heads=(heads,))
    return block._replace(saved=block.saved._replace(scores=heads, wide_scores=heads))
