"""Builds the root file system that lab hosts start from."""

import contextlib
import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from hpcdeploy import catalog
from hpcdeploy.catalog import System
from hpcdeploy.lab import machine, systems
from hpcdeploy.spec.lab import REPOSITORY

IMAGES = Path("/var/cache/hpcdeploy-lab")
# What a minimal server install has. Nothing that `apply` is meant to install.
_BARE = "systemd,systemd-sysv,libpam-systemd,dbus,openssh-server,python3,iproute2,iputils-ping,procps,sudo"
_KERNEL = "udev,kmod,e2fsprogs,zstd,initramfs-tools,linux-image-amd64"
# Only what finds a virtio disk, which makes the initrd quick to unpack.
_SMALL_INITRD = """\
mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"
echo MODULES=list > "$1/etc/initramfs-tools/conf.d/lab"
printf '%s\\n' virtio_pci virtio_blk ext4 crc32c > "$1/usr/share/initramfs-tools/modules.d/lab"
"""


@contextlib.contextmanager
def exclusive(system: System) -> Iterator[None]:
    IMAGES.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (IMAGES / f"{system.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def image(system: System, vm: bool, say: Callable[[str], None]) -> Path:
    suite = catalog.systems()[system.lab_base].codename
    script = systems.script(system, vm)
    options = [
        f"--include={_BARE}",
        *([f"--include={_KERNEL}", f"--setup-hook={_SMALL_INITRD}"] if vm else []),
    ]
    if script:
        options.append(f"--include={','.join(systems.preinstalled(system))}")
    digest = hashlib.sha256(f"{[*options, REPOSITORY]}{script}".encode()).hexdigest()[:12]
    tree = IMAGES / f"{system.name}{'-vm' if vm else ''}-{digest}"
    if not tree.exists():
        with exclusive(system):
            if not tree.exists():
                say(f"Building a {system.name} image in {tree}. This takes a minute or two, once.")
                _build(suite, options, script, tree)
    return tree


def _build(suite: str, options: list[str], script: str, tree: Path) -> None:
    partial = tree.with_name(f"{tree.name}.partial")
    if partial.exists():
        shutil.rmtree(partial)
    # In namespaces of its own, so that a killed build leaves no mount and no process.
    apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*apart, "mmdebstrap", "--mode=root", "--variant=apt", *options]
    command += ["--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/doc/*"]
    machine.run([*command, suite, str(partial), *debian_mirror()], f"build a Debian {suite} tree")
    if script:
        inside = [*apart, f"--root={partial}", "sh", "-ec", script]
        machine.run(inside, f"make the tree a stand-in for {tree.name}")
    # mmdebstrap's sources stay, aside, for fetching what the hosts want.
    sources = [
        *partial.glob("etc/apt/sources.list"),
        *partial.glob("etc/apt/sources.list.d/*.list"),
    ]
    (partial / "etc/apt/sources.built").write_text("".join(path.read_text() for path in sources))
    for inherited in ("etc/apt/sources.list.d/*", "etc/ssh/ssh_host_*"):
        for path in partial.glob(inherited):
            path.unlink()
    (partial / "etc/apt/sources.list").write_text(f"deb [trusted=yes] file:{REPOSITORY} ./\n")
    (partial / REPOSITORY[1:]).mkdir()
    (partial / "etc/machine-id").write_text("")
    (partial / "etc/resolv.conf").write_text("")
    partial.rename(tree)


def debian_mirror() -> list[str]:
    """This machine's own Debian mirror. Where it has none, mmdebstrap chooses."""
    listed = machine.run(
        ["apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)"], "read apt's sources"
    )
    return [line.split()[1] for line in listed.splitlines() if line.startswith("Debian http")][:1]
