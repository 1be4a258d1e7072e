"""A lab for jobs that run long: with spare nodes, a partition that preempts, and an image."""

from tests.support import hpcdeploy

FILE = """\
version: 1
name: night
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute:
    hosts: node[1-4]
    addresses: {cluster: 10.77.0.10 + n}
    cpus: 2
    memory: 4GiB
    gpus: {model: h100-sxm, count: 2}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
software: {prefix: /apps/hpcdeploy}
users: {ada: {uid: 2001}}
scheduler:
  health_check: 30s
  partitions:
    batch: {default: true, preempt: requeue}
    urgent: {priority: 5}
environments:
  torch: {recipe: pytorch, cuda: none}
  plain: {packages: [python=3.13], cuda: none}
images: {build: {plain: {environment: plain, base: base}}}
"""
# It goes on from its checkpoint, and gives the same loss however often it does. The files `slow`,
# `hang` and `crash` make it so. The last stands in for the error that a failed GPU gives.
TRAIN = """
import os, signal, sys, threading, time
import torch, torch.distributed as dist

asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
dist.init_process_group("gloo")
rank, steps = dist.get_rank(), int(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)
if rank == 1 and os.path.exists("crash"):
    # The health check was quicker, and has ended the run that it was meant for.
    os.remove("crash")
first = 0
if os.path.exists("checkpoint"):
    first, weights, moments = torch.load("checkpoint")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(first + 1, steps + 1):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(2 * step + rank))
    if rank == 1 and os.path.exists("hang"):
        os.remove("hang")
        threading.Event().wait()
    if rank == 1 and os.path.exists("crash"):
        os.remove("crash")
        raise RuntimeError("CUDA error: unspecified launch failure")
    if os.path.exists("slow"):
        time.sleep(0.5)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    stop = torch.tensor([len(asked)])
    dist.all_reduce(stop)
    if rank == 0:
        print(f"step {step} loss {loss.item()!r} at {time.time():.1f}", flush=True)
        if step % 10 == 0 or stop:
            torch.save((step, model.state_dict(), optimizer.state_dict()), "new")
            os.replace("new", "checkpoint")
    if stop:
        break
dist.barrier()
"""


def back_in_service(lab, host):
    """With its strikes forgotten, or its third fault would keep it out."""
    lab.wait_until("head1", f"! sinfo -h -n {host} -o %T | grep -q '[*]'", seconds=300)
    hpcdeploy("node", "resume", lab.file, host, "--force", code=None)
    lab.wait_until("head1", f"! sinfo -h -n {host} -o %T | grep -qE 'down|drain'")


def repair(lab, kind, host):
    hpcdeploy("lab", "fault", lab.file, kind, host, "--clear")
    back_in_service(lab, host)
