"""How a checkpoint stores its matrices: from `quantization_config` or `hf_quant_config.json`."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from hpcdeploy.sizing.config import Config

# A group that is as long as the row.
ROW = -1


class Format(NamedTuple):
    """The few bytes of a scale for a whole matrix are left out."""

    bits: int
    # Each `group` inputs of `rows` outputs share a scale and a zero point of `scale_bytes`.
    group: int = ROW
    scale_bytes: float = 0
    rows: int = 1
    # GPTQ keeps each input's group.
    input_bytes: int = 0

    def size(self, outputs: int, inputs: int) -> float:
        groups = 1 if self.group == ROW else inputs / self.group
        if self.rows > 1:
            groups = math.ceil(groups)
        scales = math.ceil(outputs / self.rows) * groups * self.scale_bytes
        return outputs * inputs * self.bits / 8 + scales + inputs * self.input_bytes


NVFP4, MXFP4 = Format(4, 16, 1), Format(4, 32, 1)
# bitsandbytes with its scales quantised again, as QLoRA has it.
NF4 = Format(4, 64, 1 + 4 / 256)
_UNQUANTISED = Format(16)
# What the names of a language model's modules start with, by family and by version of transformers.
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_ROOT = re.compile(r"^((model|language_model|backbone|transformer|decoder)\.)+")


class Modules:
    """Modules that a file names: in whole or in part, with wildcards, or after `re:`."""

    def __init__(self, config: Config, patterns: Iterable[str]) -> None:
        self._plain: set[str] = set()
        self._expressions = []
        wildcards = []
        for pattern in patterns:
            name = re.sub(r"^h\.", "layers.", _ROOT.sub("", pattern)).removesuffix(".weight")
            if pattern.startswith("re:"):
                try:
                    self._expressions.append(re.compile(pattern[3:]))
                except re.error as error:
                    message = f"{pattern[:60]!r} is not a regular expression: {error}."
                    raise config.error(None, message, "Download the file again.") from None
            elif "*" in name:
                wildcards.append(".*".join(map(re.escape, re.split(r"\*+", name))))
            else:
                self._plain.add(name)
        self._wildcards = wildcards and re.compile(rf"\.({'|'.join(wildcards)})(\.|$)")

    def __contains__(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[a:b]) for b in range(len(parts) + 1) for a in range(b))
        return (
            not self._plain.isdisjoint(runs)
            or bool(self._wildcards and self._wildcards.search(f".model.{name}"))
            or any(each.match(root + name) for each in self._expressions for root in _ROOTS)
        )


@dataclass(frozen=True, eq=False)
class Quantisation:
    name: str
    # Of the matrices in layers that no rule names.
    default: Format | None
    # The first that names a module decides.
    rules: list[tuple[Modules, Format]] = field(default_factory=list)
    kv_bits: int = 16

    @cache  # noqa: B019 - a run has one of these
    def format_of(self, name: str) -> Format | None:
        default = self.default if name.startswith("layers.") else None
        found = next((stored for modules, stored in self.rules if name in modules), default)
        return found if found and found.bits < 16 else None


class UnknownMethod(Exception):
    pass


def read_quantisation(config: Config, sidecar: Config | None) -> Quantisation | None:
    """Raises UnknownMethod, with its name."""
    if sidecar:
        return _model_optimizer(sidecar.section("quantization") or sidecar)
    text = config.section("text_config") or config
    own = (
        config.section("quantization_config")
        or text.section("quantization_config")
        or config.section("compression_config")
    )
    if not own or not own.values:
        return None
    method = str(own.get("quant_method")).lower().replace("_", "-")
    if own.get("quant_algo"):
        return _model_optimizer(own.with_aliases(kv_cache_quant_algo="kv_cache_scheme"))
    if own.get("load_in_4bit") or own.get("load_in_8bit"):
        return _bitsandbytes(own)
    if method not in _METHODS:
        raise UnknownMethod(method)
    return _METHODS[method](own)


def _left_out(own: Config) -> tuple[Modules, Format]:
    names = own.names(
        "modules_to_not_convert",
        "ignored_layers",
        "ignore",
        "exclude_modules",
        "llm_int8_skip_modules",
    )
    return Modules(own, names), _UNQUANTISED


def _block(own: Config, key: str, scale_bytes: int) -> Format:
    shape = own.get(key)
    if not isinstance(shape, list) or len(shape) != 2:
        raise own.not_allowed(key, shape, "Give rows and columns, as [128, 128].")
    rows, columns = (own.with_values(**{key: side}).number(key) for side in shape)
    return Format(8, columns, scale_bytes, rows)


def _fp8(own: Config) -> Quantisation:
    stored = _block(own, "weight_block_size", 4) if own.get("weight_block_size") else Format(8)
    if own.get("quant_method") == "fbgemm_fp8":
        stored = Format(8, ROW, 4)
    return Quantisation("FP8", stored, [_left_out(own)], _kv_bits(own, "kv_cache_scheme"))


def _mxfp4(own: Config) -> Quantisation:
    return Quantisation("MXFP4", None, [_left_out(own), (Modules(own, ["experts"]), MXFP4)])


def _integers(own: Config) -> Format:
    """A 16-bit scale and a packed zero point for each group."""
    own = own.with_aliases(bits="w_bit", group_size="q_group_size")
    bits = own.number("bits", 4, high=32)
    return Format(bits, own.number("group_size", 128, low=ROW) or ROW, 2 + bits / 8)


def _awq(own: Config) -> Quantisation:
    return Quantisation("AWQ", _integers(own), [_left_out(own)])


def _gptq(own: Config) -> Quantisation:
    stored = _integers(own)._replace(input_bytes=4)
    rules = [_left_out(own)]
    # GPTQModel leaves out what follows `-:`, and gives other expressions settings of their own.
    if dynamic := own.section("dynamic"):
        for key in dynamic.values:
            modules = Modules(dynamic, ["re:" + key.removeprefix("-:").removeprefix("+:")])
            if key.startswith("-:"):
                rules.append((modules, _UNQUANTISED))
            else:
                other = dynamic.required_section(key).with_defaults(**own.values)
                rules.append((modules, _integers(other)._replace(input_bytes=4)))
    if own.flag("lm_head", False):
        rules.append((Modules(own, ["lm_head"]), stored))
    if isinstance(groups := own.get("modules_in_block_to_quantize"), list) and groups:
        key = "modules_in_block_to_quantize"
        names = [name for group in groups for name in own.with_values(**{key: group}).names(key)]
        return Quantisation("GPTQ", None, [*rules, (Modules(own, names), stored)])
    return Quantisation("GPTQ", stored, rules)


def _bitsandbytes(own: Config) -> Quantisation:
    if not own.flag("load_in_4bit", False):
        stored = Format(8, ROW, 4)
    else:
        stored = NF4 if own.flag("bnb_4bit_use_double_quant", False) else Format(4, 64, 4)
    return Quantisation("bitsandbytes", stored, [_left_out(own)])


def _compressed_tensors(own: Config) -> Quantisation:
    default, rules = None, [_left_out(own)]
    groups = own.section("config_groups")
    for group in map(groups.required_section, groups.values) if groups else ():
        weights = group.section("weights")
        stored = _compressed_format(weights) if weights else _UNQUANTISED
        rules.append((Modules(group, group.names("targets")), stored))
        if "Linear" in group.names("targets"):
            default = stored
    return Quantisation("compressed-tensors", default, rules, _kv_bits(own, "kv_cache_scheme"))


def _compressed_format(weights: Config) -> Format:
    bits, strategy = weights.number("num_bits", high=32), weights.get("strategy")
    group = weights.number("group_size", ROW, low=ROW) or ROW
    if strategy == "block":
        return _block(weights, "block_structure", 2)._replace(bits=bits)
    if group == ROW and strategy != "channel":
        return Format(bits)
    # NVFP4 and the MX formats have scales of one byte.
    scale = 1 if weights.get("type") == "float" and group in (16, 32) else 2
    zero_point = 0 if weights.flag("symmetric", True) else bits / 8
    order = 4 if weights.get("actorder") in ("group", True) else 0
    return Format(bits, group, scale + zero_point, input_bytes=order)


def _model_optimizer(own: Config) -> Quantisation:
    """NVIDIA's. A mixed checkpoint lists the algorithm of each module."""
    by_format: dict[Format, list[str]] = {}
    if listed := own.section("quantized_layers"):
        for name in listed.values:
            by_format.setdefault(_algorithm(listed.required_section(name)), []).append(name)
    rules = [(Modules(own, names), stored) for stored, names in by_format.items()]
    name = str(own.get("quant_algo") or "16-bit")
    default = None if name == "MIXED_PRECISION" and rules else _algorithm(own)
    kv_bits = _kv_bits(own, "kv_cache_quant_algo")
    return Quantisation(name, default, [_left_out(own), *rules], kv_bits)


def _algorithm(own: Config) -> Format:
    name = str(own.get("quant_algo") or "UNQUANTIZED").upper()
    # By the first word that its name has.
    formats = {
        "UNQUANTIZED": _UNQUANTISED,
        "NVFP4": NVFP4._replace(group=own.number("group_size", 16, low=ROW) or 16),
        "MXFP4": MXFP4,
        "MXFP8": Format(8, 32, 1),
        "AWQ": Format(4, own.number("group_size", 128, low=ROW) or ROW, 4),
        "FP8_PB": Format(8, 128, 4, 128),
        "FP8_BLOCK": Format(8, 128, 4, 128),
        "PER_CHANNEL": Format(8, ROW, 4),
        "FP8": Format(8),
        "INT8": Format(8, ROW, 4),
        "W8A": Format(8, ROW, 4),
    }
    if not (found := [stored for word, stored in formats.items() if word in name]):
        raise UnknownMethod(name)
    return found[0]


def _kv_bits(own: Config, key: str) -> int:
    scheme = own.get(key)
    name = str(scheme.get("num_bits") if isinstance(scheme, dict) else scheme).upper()
    if name == "4" or "FP4" in name:
        return 4
    return 8 if name in ("8", "STATIC") or name.startswith(("FP8", "INT8")) else 16


_METHODS: dict[str, Callable[[Config], Quantisation]] = {
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
}
