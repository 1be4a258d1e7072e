"""Nothing on the PCIe bus sends traffic between GPUs and adapters the long way round.

Virtual machines need both ACS and the IOMMU, and a host with one GPU and no RDMA has no such
traffic.
"""

from collections.abc import Callable, Iterator

from hpcdeploy.agent.health.result import Result, not_judged, passed, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Fact, Survey
from hpcdeploy.checks.readers.pci import read_devices
from hpcdeploy.spec.cluster import Host


def _has_peers(host: Host) -> bool:
    return host.group.spec.gpu_count > (0 if len(host.addresses) > 1 else 1)


_UNLESS_VIRTUAL = "if systemd-detect-virt -q --vm; then echo virtual; exit; fi\n"
ACS = Fact(
    "gpu.acs",
    Run(
        _UNLESS_VIRTUAL
        + """all=$(lspci -vvv); printf '%s\\n' "$all" | grep -E '^[0-9a-f]|Bus:|ACSCtl|access denied' || true"""
    ),
    _has_peers,
)
IOMMU = Fact(
    "gpu.iommu",
    Run(
        _UNLESS_VIRTUAL
        + (
            'for gpu in /sys/bus/pci/drivers/nvidia/*:*; do [ -e "$gpu" ]; '
            'cat "$gpu/iommu_group/type" || echo off; done'
        )
    ),
    _has_peers,
)
_REDIRECTING = {"SrcValid", "ReqRedir", "CmpltRedir"}


def _on_metal(
    survey: Survey, fact: Fact[Output], judge: Callable[[Host, Output], Result | None]
) -> Iterator[Result]:
    return survey.judge(
        survey.fact(fact), lambda h, out: None if out.out == "virtual\n" else judge(h, out)
    )


@check(
    "gpu.acs",
    "ACS is off on the bridges above the GPUs. A warning; not asked of virtual machines",
    needs=Needs.CLUSTER,
    harm=Harm.SLOWS_JOBS,
    facts=[ACS],
)
def acs(survey: Survey) -> Iterator[Result]:
    return _on_metal(survey, ACS, lambda _, output: judge_acs(output))


def judge_acs(output: Output) -> Result:
    if output.code:
        return not_judged(f"lspci fails: {output.gist()}.", remedy="Install pciutils.")
    if "access denied" in output.out:
        return not_judged("Only root can read the bridges' settings.")
    devices = read_devices(output.out)
    if not (gpus := [device for device in devices if device.is_gpu]):
        return not_judged("lspci shows no GPU.")
    if bridges := [
        d.address for d in devices if d.acs & _REDIRECTING and any(d.leads_to(gpu) for gpu in gpus)
    ]:
        message = (
            f"ACS is on at {len(bridges)} of the bridges above the GPUs ({', '.join(bridges[:4])})."
        )
        remedy = "Turn ACS off in the firmware: it sends GPUDirect traffic through the CPU."
        return warned(message, measured=len(bridges), expected=0, unit="bridges", remedy=remedy)
    return passed(
        "ACS is off on every bridge above the GPUs.", measured=0, expected=0, unit="bridges"
    )


@check(
    "gpu.iommu",
    "The IOMMU is off or passes GPUs through. A warning; not asked of virtual machines or Arm",
    needs=Needs.CLUSTER,
    harm=Harm.SLOWS_JOBS,
    facts=[IOMMU],
)
def iommu(survey: Survey) -> Iterator[Result]:
    # NVIDIA's Arm systems are built to run with it on.
    return _on_metal(
        survey,
        IOMMU,
        lambda host, output: judge_iommu(output) if host.group.arch == "x86_64" else None,
    )


def judge_iommu(output: Output) -> Result:
    if output.code:
        return not_judged("No GPU is bound to the NVIDIA driver.")
    if any(mode.startswith("DMA") for mode in output.out.split()):
        message = (
            "The IOMMU translates the GPUs' addresses, "
            "which can slow or hang transfers between them."
        )
        return warned(message, remedy="Boot with `iommu=pt`, or turn it off in the firmware.")
    return passed("The IOMMU is off, or passes the GPUs through.")
