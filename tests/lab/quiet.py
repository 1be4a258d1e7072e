"""A training on Gloo in which rank 1 goes quiet at step 3, in the way that the argument names.

The line that `job why` has to name ends with that name. Healthy work goes on until there is a
file `go`.
"""

import io
import os
import signal
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist

KIND = sys.argv[1]


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # deadlock


def mismatch():
    dist.barrier()  # mismatch


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)  # stopped


def spin():
    while not os.path.exists("never"):  # spin
        pass


def checkpoint():
    with open("weights", "wb") as file:
        while not os.path.exists("go"):
            part = io.BytesIO()
            torch.save(torch.zeros(1000), part)
            file.write(part.getvalue())
            time.sleep(2)


def build():
    work = "import os\nwhile not os.path.exists('go'): pass"
    subprocess.run([sys.executable, "-c", work], check=True)


def score():
    with torch.no_grad():
        while not os.path.exists("go"):
            model.module(torch.randn(4096, 16)).square().mean()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if (KIND, rank, index) == ("loader", 1, 3):
            os.read(os.pipe()[0], 1)  # loader
        if (KIND, rank) == ("slow", 1):
            time.sleep(0.5)  # slow
        return torch.randn(16)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
for step, batch in enumerate(
    torch.utils.data.DataLoader(Samples(), num_workers=int(KIND == "loader"))
):
    if (rank, step) == (1, 3) and KIND not in ("loader", "slow"):
        globals()[KIND]()
    model(batch).sum().backward()
    if rank == 0:
        print("step", step, flush=True)
    if step == 5 and KIND != "slow":
        break
dist.barrier()
