"""Trains and runs real models in PyTorch, and prints the sizes of their tensors.

Runs in a deployed environment.
"""

import json
import sys

import torch
import transformers

BATCH, CONTEXT = 2, 128


def build(config, dtype, attention=None):
    config = transformers.AutoConfig.for_model(**config)
    kind = transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(
        config, "vision_config"
    ):
        kind = transformers.AutoModelForImageTextToText
    return kind.from_config(config, dtype=dtype, attn_implementation=attention)


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def train(model, master_copy=False):
    tokens = torch.randint(0, 1000, (BATCH, CONTEXT))
    weights, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
    activations = sum(storage.nbytes() for storage in saved.values())
    loss.backward()

    updated = list(model.parameters())
    if master_copy:
        updated = [p.detach().float() for p in model.parameters()]
        for master, parameter in zip(updated, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
    adam = torch.optim.AdamW(updated)
    adam.step()
    return {
        "weights": size(model.parameters()),
        "gradients": size(p.grad for p in model.parameters()),
        "optimizer": size(v for state in adam.state.values() for v in state.values())
        + size(updated) * master_copy,
        "activations": activations,
    }


def cached(layer):
    tensors = [getattr(layer, name, None) for name in ("keys", "values")]
    tensors += getattr(layer, "compressed_states", {}).values()
    return size(tensor for tensor in tensors if tensor is not None)


def weigh(config, trains):
    torch.manual_seed(0)
    model = build(config, torch.float32)
    found = {"parameters": sum(p.numel() for p in model.parameters())}
    if "vision_config" in config:
        return found
    with torch.no_grad():
        cache = model.eval()(
            torch.randint(0, 1000, (BATCH, CONTEXT)), use_cache=True
        ).past_key_values
    # As it would be at 16 bits, which a CPU is slow at.
    found["kv_cache"] = sum(map(cached, cache.layers)) // 2
    if trains:
        found["--precision mixed"] = train(build(config, torch.bfloat16), master_copy=True)
        found["--precision fp32"] = train(model)
        found["--precision bf16 --recompute none"] = train(build(config, torch.bfloat16, "eager"))
    return found


def attempt(config, trains):
    try:
        return weigh(config, trains)
    except Exception as error:
        return {"error": repr(error)[:500]}


configs, trained = json.load(sys.stdin)
print(json.dumps({name: attempt(config, name in trained) for name, config in configs.items()}))
