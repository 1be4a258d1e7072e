"""The judges of GPU state, each shown the faults that it exists for."""

import pytest

from hpcdeploy.agent.health import smi
from hpcdeploy.checks.suites import pci
from hpcdeploy.checks.suites.gpus import judge_model
from tests.standins import printed, smi_xml


def state(*args, **kwargs):
    return smi.read_state(printed(smi_xml(*args, **kwargs)))


def test_output_that_is_cut_anywhere_is_never_healthy():
    whole = smi_xml(2).strip()
    assert all(isinstance(smi.read_state(printed(whole[:end])), str) for end in range(len(whole)))


@pytest.mark.parametrize(
    ("name", "status"), [("NVIDIA A10", "pass"), ("A10", "pass"), ("NVIDIA A100-PCIE-40GB", "fail")]
)
def test_a_model_is_not_matched_by_its_start(load, name, status):
    group = load("nodes: {g: {hosts: g1, gpus: {model: a10}}}").spec.nodes["g"]
    assert judge_model(group, state(1, name=name).gpus).status == status


def test_a_model_that_an_import_could_not_tell_is_named_and_not_judged(load):
    result = judge_model(
        load("nodes: {g: {hosts: g1, gpus: {model: unknown}}}").spec.nodes["g"], state(1).gpus
    )
    assert (result.status, result.measured) == ("skip", "h100-sxm")


BRIDGES = """\
16:00.0 PCI bridge: A switch
\tBus: primary=16, secondary=17, subordinate=19, sec-latency=0
\t\tACSCtl:\tSrcValid{0} TransBlk- ReqRedir{0} CmpltRedir- UpstreamFwd- EgressCtrl- DirectTrans-
19:00.0 3D controller: NVIDIA Corporation Device 2330
82:00.0 PCI bridge: Above no GPU
\tBus: primary=82, secondary=83, subordinate=83, sec-latency=0
\t\tACSCtl:\tSrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl- DirectTrans-
83:00.0 Bridge: NVIDIA Corporation Device 22a3
"""


def test_acs_matters_only_above_a_gpu():
    assert pci.judge_acs(printed(BRIDGES.format("-"))).status == "pass"
    assert "(16:00.0)" in pci.judge_acs(printed(BRIDGES.format("+"))).message
    assert pci.judge_acs(printed("\tCapabilities: <access denied>\n")).status == "skip"


@pytest.mark.parametrize(
    ("modes", "status"), [("off\noff", "pass"), ("identity", "pass"), ("DMA-FQ\nDMA-FQ", "warn")]
)
def test_iommu(modes, status):
    assert pci.judge_iommu(printed(modes)).status == status
