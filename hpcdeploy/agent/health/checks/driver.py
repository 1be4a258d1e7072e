"""The NVIDIA driver is one version throughout, is the declared one, and starts CUDA."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.expected import ExpectedGpus
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, failed, passed, warned
from hpcdeploy.agent.health.smi import State, labels, named
from hpcdeploy.agent.health.traits import Cure, Harm
from hpcdeploy.agent.probe.command import Output, Run

# cuInit makes no context, so it takes nothing from a job that is running.
_CUDA = shlex.quote("import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))")
FACTS = Run(
    rf"""set +e; exec 2>/dev/null
echo "loaded $(cat /sys/module/nvidia/version)"
echo "module $(for name in nvidia nvidia-current nvidia-current-open; do modinfo -F version $name && break; done)"
echo "bus $(grep -ls 0x10de /sys/bus/pci/devices/*/vendor | wc -l)"
library=$(readlink -f "$(ldconfig -p | awk '/libnvidia-ml.so.1 .*64[,)]/ {{print $NF; exit}}')")
echo "library ${{library##*.so.}}"
echo "switches $(ls /proc/driver/nvidia-nvswitch/devices | wc -l)"
echo "manager $(nv-fabricmanager --version | sed -n 's/.*version is *: *//p')"
echo "service $(grep -qsx nv-fabricmanage /proc/[0-9]*/comm && echo active || systemctl is-active nvidia-fabricmanager)"
if command -v unattended-upgrade >/dev/null && apt-config dump APT::Periodic::Unattended-Upgrade | grep -q '"[1-9a]' &&
  package=$(dpkg -S "$library") && ! apt-mark showhold | grep -qxF "${{package%%:*}}" &&
  ! apt-config dump Unattended-Upgrade::Package-Blacklist | grep -q nvidia
then echo "unheld ${{package%%:*}}"; fi
echo "cuda $(timeout 30 python3 -c {_CUDA} || echo none)"
""",
    seconds=40,
)
_CUDA_ERRORS = {
    "none": "libcuda.so.1 is missing, or the call hangs",
    "100": "error 100, no device",
    "802": "error 802, the NVSwitch fabric is not ready",
    "803": "error 803, the library and the module differ",
}


@node_check(
    "gpu.driver",
    "Loaded module, installed module, library and `nvidia.driver` agree, and `cuInit` works. With "
    "NVSwitches, Fabric Manager runs at the driver's version. Packages that unattended upgrades "
    "may move are a warning. Another driver than the declared one is unsure",
    asks=smi.asking({"gpu.driver": FACTS}),
    harm=Harm.BREAKS_JOBS,
    cure=Cure.REBOOT,
)
def driver(node: Subject) -> Result:
    assert node.expected.gpus
    return judge_driver(node.expected.gpus, node.read(smi.state_of), node.output("gpu.driver"))


def judge_driver(declared: ExpectedGpus, state: State | str, output: Output) -> Result:
    facts = {
        name: value.strip()
        for name, _, value in (line.partition(" ") for line in output.out.splitlines())
    }
    gpus = () if isinstance(state, str) else state.gpus
    loaded = facts.get("loaded") or ("" if isinstance(state, str) else state.driver)

    def failure(
        message: str, remedy: str, gpus: Sequence[int] = (), harm: Harm | None = None
    ) -> Result:
        return failed(
            message,
            measured=loaded or None,
            expected=declared.driver,
            remedy=remedy,
            harm=harm,
            devices=labels(gpus),
        )

    if not loaded and facts.get("bus") == "0":
        installed = (
            f"Driver {facts['library']} is installed, but"
            if "." in facts.get("library", "")
            else "There is no driver, and"
        )
        remedy = (
            "Check that the GPUs are seated and powered, or passed through to this host; "
            "or correct `gpus`."
        )
        return failure(f"{installed} no NVIDIA GPU is on the PCI bus.", remedy)
    if not loaded:
        installed = f", though {facts['module']} is installed" if facts.get("module") else ""
        return failure(
            f"No NVIDIA driver is loaded{installed}.",
            "Install it, or look in `dmesg` for why it fails.",
        )
    for part in ("library", "module"):
        if "." in (version := facts.get(part, "")) and version != loaded:
            message = f"Driver {loaded} is loaded, and the installed {part} is {version}."
            return failure(
                message, "Reboot. Then hold the driver's packages, so that no upgrade moves them."
            )
    if lost := [gpu.index for gpu in gpus if gpu.lost]:
        return failure(f"{named(lost)}: lost.", "Reboot. If it comes back, replace the GPU.", lost)

    remedy = f"Install Fabric Manager {loaded}, and look at `journalctl -u nvidia-fabricmanager`."
    has_switches = facts.get("switches", "0") != "0"
    manager = facts.get("manager")
    # A virtual machine has a fabric, and may leave the switches and their manager to its host.
    is_running = facts.get("service") == "active"
    if (has_switches or is_running) and manager and manager != loaded:
        return failure(f"Fabric Manager is {manager}, and the driver {loaded}.", remedy)
    # A container sees the switches too, and CUDA starts only once some manager has set them up.
    is_elsewhere = not manager and facts.get("cuda") == "0"
    if has_switches and not is_running and not is_elsewhere:
        return failure("The host has NVSwitches, and Fabric Manager is not running.", remedy)
    if outside := [
        gpu for gpu in gpus if gpu.fabric not in ("", "Completed, Success", "Not Supported")
    ]:
        return failure(
            f"{named(gpu.index for gpu in outside)}: "
            f"not on the NVSwitch fabric ({outside[0].fabric}).",
            remedy,
            [gpu.index for gpu in outside],
        )

    if stuck := [gpu.index for gpu in gpus if gpu.needs_reset]:
        return failure(
            f"{named(stuck)}: the driver asks for a reset.",
            "Drain the host and run `nvidia-smi -r`, or reboot.",
            stuck,
        )
    # With MIG on and no instance made there is nothing for CUDA to start on.
    if (code := facts.get("cuda", "none")) != "0" and not (
        gpus and all(gpu.mig == 0 for gpu in gpus)
    ):
        message = f"CUDA does not start: {_CUDA_ERRORS.get(code, f'error {code}')}."
        return failure(
            message,
            remedy if code == "802" else "Look in `dmesg`, and check that nvidia_uvm is loaded.",
        )

    # Last of the failures, since jobs do run on another version.
    if declared.driver and not f"{loaded}.".startswith(f"{declared.driver}."):
        remedy = "Install that one, or correct `nvidia.driver`."
        return failure(f"The driver is {loaded}, not {declared.driver}.", remedy, harm=Harm.UNSURE)

    if odd := [gpu for gpu in gpus if gpu.unreadable]:
        message = (
            f"{named(gpu.index for gpu in odd)}: "
            f"nvidia-smi gives Unknown Error for {odd[0].unreadable[0]}."
        )
        return warned(message, measured=loaded, expected=declared.driver, remedy="Look in `dmesg`.")
    if package := facts.get("unheld"):
        message = f"Unattended upgrades may replace {package} under running jobs."
        remedy = "Hold the driver's packages with `apt-mark hold`."
        return warned(message, measured=loaded, expected=declared.driver, remedy=remedy)
    return passed(f"Driver {loaded} starts CUDA.", measured=loaded, expected=declared.driver)
