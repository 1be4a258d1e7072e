"""What `job why` and `job stats` make of ranks that really use CUDA and NCCL.

Two ranks share the first GPU. Each has an NCCL_HOSTID of its own, so NCCL takes them for two hosts
and joins them by sockets on loopback. No Slurm is needed: the ranks get a job's variables.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpcdeploy.agent.jobs import errors
from hpcdeploy.agent.watch import channel, hangs
from hpcdeploy.agent.watch.meter import Meter
from hpcdeploy.agent.watch.processes import Family
from hpcdeploy.checks.readers.nccl import read_routes
from tests.gpu.recording import OUTPUT, PYTHON
from tests.support import BIN, ROOT

pytestmark = pytest.mark.gpu

TRAINING = Path(__file__).with_name("training.py")
LOOK = "from hpcdeploy.agent.watch import looking; looking.main('')"


@contextlib.contextmanager
def job(name, *arguments, **variables):
    """Gives its id, its ranks and its log."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {
        "PATH": f"{os.environ['PATH']}:{BIN}",
        "SLURM_JOB_ID": port,
        "SLURM_STEP_ID": "0",
        "CUDA_VISIBLE_DEVICES": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    OUTPUT.mkdir(parents=True, exist_ok=True)
    log = OUTPUT / f"{name}.log"
    ranks = []
    with log.open("w") as output:
        try:
            for rank in "01":
                own = {"RANK": rank, "SLURM_PROCID": rank, "NCCL_HOSTID": f"host{rank}"}
                ranks.append(
                    subprocess.Popen(
                        [PYTHON, *map(str, arguments)],
                        env=os.environ | shared | own | variables,
                        cwd=TRAINING.parent,
                        stdout=output,
                        stderr=output,
                    )
                )
            yield port, ranks, log
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def looked_at(fault):
    with job(fault, TRAINING.name, fault) as (number, _, log):
        wait_for(lambda: log.read_text().count("ready") == 2, 30)
        time.sleep(2)
        variables = os.environ | {"SLURM_JOB_ID": number}
        with subprocess.Popen(
            [sys.executable, "-c", LOOK], env=variables, cwd=ROOT, stdout=subprocess.PIPE
        ) as look:
            receiver = channel.Receiver(look.stdout)
            messages = []
            while not receiver.closed:
                messages += receiver.receive(1)
    [(host, message)] = messages
    (OUTPUT / f"{fault}.ranks.json").write_text(json.dumps(message["ranks"], indent=1))
    return hangs.judge([hangs.Seen(**seen) for seen in message["ranks"]], [host], 600, None)


@pytest.mark.parametrize("fault", ["hang", "hang-at-any-line"])
def test_the_rank_that_nccl_waits_for_is_named(fault):
    lines = TRAINING.read_text().splitlines()
    [line] = [number for number, text in enumerate(lines, 1) if "# stuck here" in text]
    found = looked_at(fault)
    assert (found.cause, found.rank, found.where) == ("hang", 1, f"training.py:{line}")


@pytest.mark.parametrize("phase", ["none", "evaluation"])
def test_a_silent_job_that_works_is_left_alone(phase):
    assert looked_at(phase).cause == "running"


def test_a_slow_rank_is_named():
    found = looked_at("slow")
    assert (found.cause, found.rank) == ("slow-rank", 1)


@pytest.mark.parametrize(
    ("fault", "cause", "rank"),
    [
        ("gpu-memory", "cuda-memory", 1),
        ("bad-index", "rank", 1),
        ("killed", "rank", 1),
        ("timeout", "nccl-timeout", 0),
    ],
)
def test_the_cause_is_read_from_the_log(fault, cause, rank):
    with job(fault, TRAINING.name, fault) as (_, ranks, log):
        wait_for(lambda: any(process.poll() is not None for process in ranks), 110)
        first = next(number for number, process in enumerate(ranks) if process.poll() is not None)
        code = ranks[first].returncode
        code = 128 - code if code < 0 else code
        with log.open("a") as output:
            print(f"hpcdeploy: rank {first} on here ended with exit code {code}", file=output)
    found = errors.in_log(code, log.read_text())
    assert (found.cause, found.rank) == (cause, rank)


def test_the_use_of_a_busy_gpu_is_measured(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with job("busy", TRAINING.name, "evaluation") as (number, _, log):
        wait_for(lambda: log.read_text().count("ready") == 2, 30)
        time.sleep(2)
        [(use, memory)] = Meter().read(Family(number))["gpus"]
    assert use > 0.5
    assert memory > 2**27


def test_the_all_reduce_is_right_between_two_ranks_and_its_route_is_read():
    source = (ROOT / "hpcdeploy/agent/loads/allreduce.py").read_text()
    logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,NET"}
    with job("two-ranks", "-c", source, "nccl", 15, 2**20, 2**24, **logging) as (_, ranks, log):
        assert [process.wait(40) for process in ranks] == [0, 0]
    text = log.read_text()
    records = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    assert {(record["world"], record["wrong"]) for record in records} == {(2, 0)}
    routes = read_routes(text)
    assert set(routes.channels) == {("Socket", False)}
    assert routes.bootstrap == routes.sockets == {"lo"}
