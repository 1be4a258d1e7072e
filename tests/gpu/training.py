"""One rank of a training on NCCL. Its argument is what befalls rank 1 at the third step."""

import itertools
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

fault = sys.argv[1]
torch.cuda.set_device(0)
dist.init_process_group("nccl", timeout=timedelta(seconds=10 if fault == "timeout" else 120))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def evaluate():
    square = torch.randn(4096, 4096, device="cuda")
    while True:
        (square @ square).sum().item()


def befall():
    if fault in ("hang", "hang-at-any-line", "timeout"):
        time.sleep(600)  # stuck here
    elif fault == "evaluation":
        evaluate()
    elif fault == "gpu-memory":
        torch.empty(2**40, dtype=torch.uint8, device="cuda")
    elif fault == "bad-index":
        torch.zeros(4, device="cuda")[torch.tensor([7], device="cuda")].item()
    elif fault == "killed":
        os.kill(os.getpid(), 9)


for step in itertools.count():
    if step == 2:
        print("ready", flush=True)
        if dist.get_rank() == 1:
            befall()
    if fault == "slow" and dist.get_rank() == 1:
        time.sleep(0.3)
    batch = torch.randn(64, 256).cuda()
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if fault != "hang-at-any-line":
        loss.item()
