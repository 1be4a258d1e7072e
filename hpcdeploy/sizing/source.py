"""Finds a model from what the user typed: a file, a folder, a size, or a name on the hub."""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.sizing import hub, tensors
from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.families import read_model
from hpcdeploy.sizing.model import Model, from_size
from hpcdeploy.sizing.quantisation import Quantisation, UnknownMethod, read_quantisation

_SIDECAR = "hf_quant_config.json"
_SCALES = {"M": 10**6, "B": 10**9, "T": 10**12}
_SIZE = r"([0-9]{1,6}(?:\.[0-9]{1,6})?) ?([MBT])"


def find_model(text: str) -> tuple[Model, list[Problem]]:
    """The model, and warnings about what its count leaves out."""
    if not os.path.exists(text) and (model := _sized(text)):
        return model, []
    path = hub.download(text, ["config.json", _SIDECAR]) if hub.is_name(text) else Path(text)
    if os.path.isdir(path):
        path /= "config.json"
    config = Config.read(path)
    # A file under another name is not the folder's model.
    has_sidecar = path.name == "config.json" and path.with_name(_SIDECAR).exists()
    sidecar = Config.read(path.with_name(_SIDECAR)) if has_sidecar else None
    notes, quantisation = [], None
    try:
        quantisation = read_quantisation(config, sidecar)
    except UnknownMethod as method:
        message = f"The checkpoint's quantisation, {str(method)[:40]!r}, is not known."
        notes.append((message, "Give its size with --weight-bits."))
    model = read_model(config) or _of_unknown_type(text, config, quantisation)
    if model.counted_from != "config":
        message = f"The type {model.family!r} is not known, so cache and activations are estimates."
        notes.append((message, "Leave room, above all for layers that keep a state."))
    kinds = config.names("architectures")
    if kinds and not re.search("ForCausalLM|LMHead|ForConditionalGeneration", str(kinds)):
        message = f"{kinds[0]} is counted as a causal language model."
        notes.append((message, "Allow for its own output layer."))
    warnings = [Problem("model", *note, "warning", file=text) for note in notes]
    return replace(model, quantisation=quantisation), warnings


def _sized(text: str) -> Model | None:
    def refuse(message: str) -> BadInput:
        remedy = "Give the total with M, B or T, as 7.5B, or with the active part, as 30B-A3B."
        return BadInput(Problem("bad-model", message, remedy))

    if size := re.fullmatch(rf"{_SIZE}(?:[-_ ]?A{_SIZE})?", text.strip().upper()):
        total = round(float(size[1]) * _SCALES[size[2]])
        active = round(float(size[3]) * _SCALES[size[4]]) if size[3] else total
        if not total or not active:
            raise refuse("The size is zero.")
        if active > total:
            raise refuse("More parameters are active than there are.")
        return from_size(total, active)
    if re.fullmatch(r"[0-9.,]*([xX][0-9.]+)? ?[A-Za-z]{0,2}(-[Aa][0-9.]*)?", text):
        raise refuse(f"{text!r} is not a size.")
    return None


def _of_unknown_type(text: str, config: Config, quantisation: Quantisation | None) -> Model:
    found = []
    if hub.is_name(text):
        found = hub.headers(text)
    elif config.path.name == "config.json":
        found = tensors.read_headers(config.path.parent)
    if found:
        formats = [stored for _, stored in quantisation.rules] if quantisation else []
        formats += [quantisation.default] if quantisation and quantisation.default else []
        bits = min((stored.bits for stored in formats), default=32)
        return tensors.from_tensors(config, found, "safetensors", bits)
    remedy = "Give the folder with its safetensors files, or for an estimate a size, as 70B."
    if not (find_spec("transformers") and find_spec("torch")):
        remedy += " Or let transformers count it: pip install 'hpcdeploy[models]'."
    elif built := tensors.build(config):
        return tensors.from_tensors(*built, "transformers", 16)
    message = f"The architecture {config.get('model_type')[:60]!r} is not known."
    raise config.error("model_type", message, remedy)
