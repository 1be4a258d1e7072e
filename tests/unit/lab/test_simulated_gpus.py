"""The lab's nvidia-smi and kernel log, run in a folder and held to recordings of the real ones."""

import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from hpcdeploy.agent.changes import mig
from hpcdeploy.agent.health import smi
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.lab import gpus
from tests.simulated_gpus import SimulatedGpus
from tests.support import SAMPLES

PACKAGE = Path(gpus.__file__).parents[1]


@pytest.fixture
def h100(tmp_path):
    return SimulatedGpus(tmp_path)


def paths(element, above=""):
    own = f"{above}/{element.tag}"
    return {own}.union(*(paths(child, own) for child in element))


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the recordings")
def test_its_xml_has_every_field_of_a_real_one_and_no_other(tmp_path):
    real = ElementTree.parse(SAMPLES / "recorded/nvidia-smi-xml/rtx-pro-6000-blackwell_590.xml")
    simulated = SimulatedGpus(tmp_path)
    simulated.change(7, pid=4242, used=100)
    assert paths(ElementTree.fromstring(simulated.sh("nvidia-smi -q -x"))) == paths(real.getroot())


def test_it_knows_every_field_that_the_package_queries(h100):
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    queries = set(re.findall(r"--query-(?:gpu|compute-apps)=[a-z][\w.,]*\w", sources))
    assert len(queries) > 3
    for query in queries:
        h100.sh(f"nvidia-smi {query} --format=csv,noheader")
    with pytest.raises(subprocess.CalledProcessError):
        h100.sh("nvidia-smi --query-gpu=colour --format=csv")


def test_a_query_takes_an_id_a_header_and_units(h100):
    query = "nvidia-smi --query-gpu=index,memory.total --format=csv"
    assert h100.sh(f"{query} -i 3") == "index, memory.total [MiB]\n3, 81559 MiB\n"
    assert h100.sh(f"{query},noheader,nounits --id=0000:11:00.0") == "1, 81559\n"


def test_a_fault_is_on_the_last_gpu_and_a_slow_one_reports_nothing(h100):
    def state():
        return smi.read_state(Output(0, h100.sh("nvidia-smi -q -x"), ""))

    healthy = state()
    h100.fault("gpu-slow")
    assert state() == healthy
    *others, last = (json.loads(line)["compute"] for line in h100.sh("lab-gpu-load").splitlines())
    assert last < 0.65 * min(others)
    h100.fault("gpu-ecc")
    assert [gpu.uncorrected for gpu in state().gpus] == [0] * 7 + [2]


def test_the_steps_for_mig_converge_on_it(tmp_path, monkeypatch):
    simulated = SimulatedGpus(tmp_path, count=2)
    for name, value in simulated.variables.items():
        monkeypatch.setenv(name, value)
    for layouts in ([["3g.40gb", "4g.40gb"], []], [[], ["1g.10gb"] * 7]):
        steps = list(mig.layout_steps(layouts))
        assert steps
        for step in steps:
            simulated.sh(f"systemctl() {{ false; }}\n{step.script}")
        assert not list(mig.layout_steps(layouts))


def test_the_kernel_log_has_a_clock_of_its_own(h100):
    h100.sh("dmesg --write 'NVRM: Xid (PCI:0000:17:00): 79'")
    stamp = re.search(r"\[ *([\d.]+)\] NVRM: Xid", h100.sh("dmesg"))[1]
    assert float(stamp) < 0.95 * float(Path("/proc/uptime").read_text().split()[0])
