"""One model, trained in four parallel forms. Each must give the losses of a single process.

    hpcdeploy submit --env torch --nodes 2 --gpus 4 --wait -- python torch_parallel.py --form hybrid

data     Every rank has the whole model and a part of each batch.
fsdp     The same, with the weights, the gradients and the optimizer's state sharded.
model    Every rank has a part of each layer and the whole batch.
hybrid   `model` within a host, and `fsdp` between hosts.
"""

import argparse
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

FORMS = ("data", "fsdp", "model", "hybrid")
# Relative, at every step. Only the order of float32 sums differs.
TOLERANCE = 1e-4
WIDTH = 16

WORLD = int(os.environ.get("WORLD_SIZE", 1))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 16 * WORLD), nn.Linear(16 * WORLD, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()).to(DEVICE)


def batches(steps):
    """The same on every rank. The target is a fixed, random function of the input."""
    source = torch.Generator().manual_seed(1)
    teacher = torch.randn(WIDTH, WIDTH, generator=source) / WIDTH**0.5
    for _ in range(steps):
        x = torch.randn(32 * WORLD, WIDTH, generator=source)
        yield x.to(DEVICE), torch.tanh(x @ teacher).to(DEVICE)


def train(model, options, data_mesh=None):
    """Gives the loss at each step. The ranks along `data_mesh` share each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr, momentum=0.9, foreach=False)
    losses = []
    for x, y in batches(options.steps):
        if data_mesh:
            x, y = (whole.chunk(data_mesh.size())[data_mesh.get_local_rank()] for whole in (x, y))
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    losses = torch.stack(losses)
    if data_mesh:
        dist.all_reduce(losses, group=data_mesh.get_group())
        losses /= data_mesh.size()
    return losses


def parallel(form):
    """The model in that form, and the ranks that share each batch."""
    on_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # With one host, or one rank on each, a hybrid pairs the ranks.
    split = {"model": WORLD, "hybrid": on_host if 1 < on_host < WORLD else 2 - WORLD % 2}.get(
        form, 1
    )
    mesh = init_device_mesh(DEVICE.type, (WORLD // split, split), mesh_dim_names=("data", "model"))
    model = new_model()
    if form == "data":
        return DistributedDataParallel(model), mesh["data"]
    for block in model:
        if form in ("model", "hybrid"):
            parallelize_module(
                block, mesh["model"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
        if form in ("fsdp", "hybrid"):
            fully_shard(block, mesh=mesh["data"])
    return model if form == "model" else fully_shard(model, mesh=mesh["data"]), mesh["data"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--form", choices=FORMS, action="append", help="By default, all in turn.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=0.2)
    options = parser.parse_args()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    # A single process is given no place to meet.
    meeting = (
        {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    )
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", **meeting)
    alone = train(new_model(), options)
    for form in options.form or FORMS:
        model, data_mesh = parallel(form)
        losses = train(model, options, data_mesh)
        deviation = ((losses - alone).abs() / alone).max().item()
        if dist.get_rank() == 0:
            result = {
                "form": form,
                "ranks": WORLD,
                "first": losses[0].item(),
                "loss": losses[-1].item(),
            }
            print(json.dumps({**result, "deviation": deviation}), flush=True)
        if not deviation <= TOLERANCE:
            sys.exit(
                f"{form} failed: its loss is {deviation:.1e} away from that of a single process"
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
