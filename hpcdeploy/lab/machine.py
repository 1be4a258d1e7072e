"""What the lab needs from this machine, and running its programs."""

import os
import shutil
import subprocess
from pathlib import Path

from hpcdeploy.base.log import running
from hpcdeploy.base.problems import Failure, Problem

# Each program or file, with the Debian package that has it.
_NEEDS = {
    "mmdebstrap": "mmdebstrap",
    "apt-get": "apt",
    "dpkg-scanpackages": "dpkg-dev",
    "systemd-nspawn": "systemd-container",
    "ld": "binutils",
    "ip": "iproute2",
    "nsenter": "util-linux",
    "unshare": "util-linux",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "/usr/share/keyrings/debian-archive-keyring.gpg": "debian-archive-keyring",
}
_VM_NEEDS = {"qemu-system-x86_64": "qemu-system-x86", "mkfs.ext4": "e2fsprogs"}
_BMC_NEEDS = {"ipmi_sim": "openipmi"}


def search_path() -> str:
    return f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


def missing_packages(vm: bool = False, bmcs: bool = True) -> list[str]:
    def present(need: str) -> bool:
        return (
            Path(need).exists()
            if need.startswith("/")
            else bool(shutil.which(need, path=search_path()))
        )

    needs = _NEEDS | (_VM_NEEDS if vm else {}) | (_BMC_NEEDS if bmcs else {})
    return sorted({package for need, package in needs.items() if not present(need)})


def require_root() -> None:
    if os.getuid():
        raise Failure(
            Problem(
                "lab", "The lab needs root, to make namespaces and mounts.", "Run it with sudo."
            )
        )


def require_programs(vm: bool = False, bmcs: bool = False) -> None:
    if vm and os.uname().machine != "x86_64":
        raise Failure(Problem("lab", "VM hosts need an x86_64 machine.", "Leave out --vm."))
    if missing := missing_packages(vm, bmcs):
        command = f"apt-get update && apt-get install -y {' '.join(missing)}"
        raise Failure(
            Problem(
                "lab", "The lab needs programs that this machine lacks.", f"As root, run: {command}"
            )
        )


def run(command: list[str], doing: str, script: str | None = None) -> str:
    environment = {**os.environ, "PATH": search_path()}
    with running(command):
        done = subprocess.run(
            command,
            input=script or "",
            env=environment,
            capture_output=True,
            text=True,
            umask=0o022,
        )
    if done.returncode:
        said = "\n".join(f"    {line}" for line in done.stderr.strip().splitlines()[-12:])
        raise Failure(
            Problem(
                "lab", f"Could not {doing}:\n{said}", "Mend the cause, and run the command again."
            )
        )
    return done.stdout
