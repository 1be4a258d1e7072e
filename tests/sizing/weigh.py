"""Trains and runs real models in PyTorch, and prints the sizes of their tensors.

Runs in a deployed environment.
"""

import json
import sys

import torch
import transformers

BATCH, CONTEXT = 2, 128


def build(config, dtype, attention="sdpa"):
    config = transformers.AutoConfig.for_model(**config)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attention
    )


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


def weigh(config):
    torch.manual_seed(0)
    model = build(config, torch.bfloat16)
    with torch.no_grad():
        cache = model.eval()(
            torch.randint(0, 1000, (BATCH, CONTEXT)), use_cache=True
        ).past_key_values
    return {
        "parameters": sum(p.numel() for p in model.parameters()),
        "kv_cache": size(tensor for layer in cache.layers for tensor in (layer.keys, layer.values)),
        "--precision mixed": train(model, master_copy=True),
        "--precision fp32": train(build(config, torch.float32)),
        "--precision bf16 --recompute none": train(build(config, torch.bfloat16, "eager")),
    }


print(json.dumps({name: weigh(config) for name, config in json.load(sys.stdin).items()}))
