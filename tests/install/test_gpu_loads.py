"""The GPU programs' own logic, with the real PyTorch on the CPU.

LOADS_PYTHON may name a Python that has PyTorch and transformers. Otherwise `apply` installs one.
"""

import json
import os
import subprocess

import pytest

from tests.loads import TINY_MODEL
from tests.simulated_gpus import SimulatedGpus
from tests.support import ROOT, hpcdeploy, run

pytestmark = pytest.mark.slow

FILE = """\
version: 1
name: here
connection: local
become: false
nodes: {here: {hosts: localhost}}
software: {prefix: software}
environments: {llm: {recipe: pytorch, pip: [transformers]}}
"""
# The driver's four calls, for two GPUs.
CUDA = """
class Cuda:
    def cuInit(self, flags): return 0
    def cuDeviceGetCount(self, count): count._obj.value = 2
    def cuDeviceGet(self, device, index): device._obj.value = index
    def cuDeviceGetPCIBusId(self, bus, size, device): bus.value = b"0000:1%d:00.0" % device.value
ctypes.CDLL = lambda name: Cuda()
on_cpu = load
def load(kind, index, bus): on_cpu("cpu", index, bus)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if named := os.environ.get("LOADS_PYTHON"):
        return named
    file = tmp_path_factory.mktemp("llm") / "cluster.yaml"
    file.write_text(FILE)
    hpcdeploy("apply", file, "--no-validate")
    script = f". {file.parent}/software/activate/llm; command -v python"
    return run("sh", "-ec", script).stdout.strip()


def source(module, ending):
    """The program, with `ending` in place of its own."""
    return (ROOT / f"hpcdeploy/{module}.py").read_text().partition("if __name__ ==")[0] + ending


def records(python, module, ending, code=0, **variables):
    done = run(python, "-c", source(module, ending), code=code, env=os.environ | variables)
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_each_gpu_is_measured_by_a_process_that_was_bound_to_its_cpus_first(python, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    for bus, cpu in (("0000:10:00.0", cpus[0]), ("0000:11:00.0", cpus[-1])):
        (tmp_path / bus).mkdir()
        (tmp_path / bus / "local_cpus").write_text(f"00000000,{1 << cpu:08x}\n")
    ending = f"""{CUDA}
PCI_DEVICES, measured = {str(tmp_path)!r}, measure
def measure(device, bus):
    return {{"cpus": sorted(os.sched_getaffinity(0)), "pid": os.getpid(), **measured(device, bus)}}
main("cuda")
"""
    simulated = SimulatedGpus(tmp_path / "gpus", count=2)
    simulated.fault("gpu-hot")
    first, second = records(python, "agent/loads/gpu", ending, **simulated.variables)
    assert (first["cpus"], second["cpus"]) == (cpus[:1], cpus[-1:])
    assert first["pid"] != second["pid"]
    assert (first["under_load"][-2:], second["under_load"][-2:]) == ("01", "49")
    assert (second["index"], second["multiplies"], second["copies"]) == (1, True, True)
    assert min(second[figure] for figure in ("compute", "memory", "transfer")) > 0


def test_a_gpu_that_crashes_costs_no_other_its_figures_and_a_wrong_product_shows(python, tmp_path):
    ending = f"""{CUDA}
good = torch.Tensor.cpu
torch.Tensor.cpu = lambda tensor: good(tensor).triu(-250)
def bind(bus): assert bus != "0000:10:00.0"
main("cuda")
"""
    variables = SimulatedGpus(tmp_path, count=2).variables
    (record,) = records(python, "agent/loads/gpu", ending, code=1, **variables)
    assert (record["index"], record["multiplies"]) == (1, False)


def test_the_burn_in_counts_flipped_words_and_changed_products(python):
    ending = """
main("cpu", 0.2)
xor, multiply = torch.bitwise_xor, torch.matmul
torch.bitwise_xor = lambda *operands, out: xor(*operands, out=out)[7].add_(1)
main("cpu", 0.2)
torch.bitwise_xor = xor
torch.matmul = lambda *operands, out: multiply(*operands, out=out)[3, 3].add_(1)
main("cpu", 0.2)
"""
    found = records(python, "agent/loads/burn_gpu", ending, LOCAL_RANK="5")
    wrong = [(bool(one["bad_words"]), bool(one["bad_products"])) for one in found]
    assert wrong == [(False, False), (True, False), (False, True)]
    assert found[0]["index"] == 5
    assert min(found[0]["first"], found[0]["last"]) > 0


def test_the_all_reduce_counts_a_wrong_sum(python, tmp_path):
    ending = f"""
import functools
rank, good = int(os.environ["RANK"]), dist.all_reduce
dist.init_process_group = functools.partial(
    dist.init_process_group, init_method="file://{tmp_path}/meeting", rank=rank, world_size=2
)
def faulty(data, *operation):
    good(data, *operation)
    if rank and len(data) == 2**12: data[5] += 1
dist.all_reduce = faulty
main("gloo", 60, [2**12, 2**14])
"""
    command = [python, "-c", source("agent/loads/allreduce", ending)]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(command, stdout=subprocess.PIPE, env=variables | {"RANK": rank})
        for rank in "01"
    ]
    printed = [rank.communicate()[0].splitlines() for rank in ranks]
    wrong = [[json.loads(x)["wrong"] for x in lines if x.startswith(b"{")] for lines in printed]
    assert wrong == [[0, 0], [0, 1]]


def test_the_sweep_steps_on_a_cache_that_stays_in_place_and_falls_back_from_a_graph(
    python, tmp_path
):
    ending = f"""
sys.argv[1:] = [{str(tmp_path)!r}]
{TINY_MODEL}
import contextlib, types
torch.set_grad_enabled(False)
processor_peaks = dict
request = dict(model=sys.argv[1], context=4, batches=[1, 4], text="the a b", tasks=[], device="cpu")
print(json.dumps(main(request)["steps"]))
model, tokens = transformers.LlamaForCausalLM(config), torch.ones(2, 1, dtype=torch.long)
step = decoding_step(model, tokens, 64)
keys = [step().past_key_values.layers[0].keys for _ in range(2)]
print(json.dumps([keys[0].data_ptr() == keys[1].data_ptr(), keys[0].shape[2]]))

replays = []
torch.cuda.current_stream = torch.cuda.set_stream = lambda *_: None
torch.cuda.CUDAGraph = lambda: types.SimpleNamespace(replay=lambda: replays.append(1))
torch.cuda.graph = contextlib.nullcontext
print(json.dumps([step_seconds(model, tokens, 4, "cpu", True)[1], len(replays)]))
def refusing(graph): raise RuntimeError("operation not permitted when stream is capturing")
torch.cuda.graph = refusing
print(json.dumps(step_seconds(model, tokens, 4, "cpu", True)[1]))
"""
    steps, cache, captured, refused = records(python, "sizing/sweep", ending)
    assert steps.keys() == {"1", "4"}
    assert (cache, captured, refused) == ([True, 64], [True, 6], False)
