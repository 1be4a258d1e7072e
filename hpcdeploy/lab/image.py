"""Builds the root file system that lab hosts start from, and the package repository that they install from."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from hpcdeploy.catalog import System
from hpcdeploy.lab import machine

IMAGES = Path("/var/cache/hpcdeploy-lab")
# What a minimal server install has. Nothing that `apply` is meant to install.
_BARE = "systemd,systemd-sysv,libpam-systemd,dbus,openssh-server,python3,iproute2,iputils-ping,procps,sudo"
# Hosts have no route out, so the packages that they may want are fetched here, against the tree's own dpkg status.
_REPOSITORY = """
repository="$1/var/local/packages"
mkdir -p "$repository/partial"
APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install -y -q --download-only -o Dir::Cache::archives="$repository" {packages}
cd "$repository"
rm -r partial lock
for file in *%3a*; do [ ! -e "$file" ] || mv "$file" "$(echo "$file" | sed 's/%3a/-/')"; done
dpkg-scanpackages . > Packages
"""


def image(system: System, say: Callable[[str], None]) -> Path:
    assert system.lab_suite
    packages = sorted({"python3-apt", *(name for names in system.packages.values() for name in names)})
    hook = "set -e" + _REPOSITORY.format(packages=" ".join(packages))
    tree = IMAGES / f"{system.name}-{hashlib.sha256((_BARE + hook).encode()).hexdigest()[:12]}"
    IMAGES.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (IMAGES / f"{system.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            say(f"Building a {system.name} image in {tree}. This takes a minute or two, once.")
            _build(system.lab_suite, hook, tree)
    return tree


def _build(suite: str, hook: str, tree: Path) -> None:
    partial = tree.with_name(f"{tree.name}.partial")
    if partial.exists():
        shutil.rmtree(partial)
    # In namespaces of its own, so that a killed build leaves no mount and no process.
    command = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command += ["mmdebstrap", "--mode=root", "--variant=apt", f"--include={_BARE}", f"--customize-hook={hook}"]
    command += ["--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/doc/*"]
    machine.run([*command, suite, str(partial), *debian_mirror()], f"build a Debian {suite} tree")
    for inherited in ("etc/apt/sources.list.d/*", "etc/ssh/ssh_host_*"):
        for path in partial.glob(inherited):
            path.unlink()
    (partial / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/var/local/packages ./\n")
    (partial / "etc/machine-id").write_text("")
    (partial / "etc/resolv.conf").write_text("")
    partial.rename(tree)


def debian_mirror() -> list[str]:
    """This machine's own Debian mirror. Where it has none, mmdebstrap chooses."""
    listed = machine.run(["apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)"], "read apt's sources")
    return [line.split()[1] for line in listed.splitlines() if line.startswith("Debian http")][:1]
