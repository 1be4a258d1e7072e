"""A stand-in for NVIDIA's repository: empty packages with the names, versions and dependencies of
the real ones.
"""

import shutil
import tempfile
from pathlib import Path

from tests.support import run

URL = "file:/srv/nvidia"
# Fabric Manager has gone on to a version for which there is no driver.
DRIVERS, MANAGERS = ("570.86.15", "580.65.06", "580.95.05", "590.48.01"), ("580.105.08",)


def _packages():
    yield "linux-headers-amd64", "99", ""
    for version in (*DRIVERS, *MANAGERS):
        own, old = f"{version}-1", version < "580"
        yield (
            f"nvidia-fabricmanager{f'-{version[:3]}' * old}",
            own,
            "Provides: fabric\nConflicts: fabric\n",
        )
        if version in DRIVERS:
            yield "libnvidia-ml1", own, ""
            yield "libnvidia-encode1", own, ""
            yield "nvidia-driver-cuda", own, f"Depends: libnvidia-ml1 (>= {own})\n"
            yield "nvidia-kernel-open-dkms", own, "Conflicts: nvidia-kernel-dkms\n"
            yield "nvidia-kernel-dkms", own, ""


def archive():
    """The signed repository, as base64 of a tar file."""
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        folder, tree = top / "nvidia/debian12/x86_64", top / "tree"
        folder.mkdir(parents=True)
        for name, version, more in _packages():
            (tree / "DEBIAN").mkdir(parents=True)
            fields = (
                f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: none\n"
                "Description: none\n"
            )
            (tree / "DEBIAN/control").write_text(fields + more)
            run("dpkg-deb", "--build", tree, folder)
            shutil.rmtree(tree)
        script = """
            export GNUPGHOME=$1; trap 'gpgconf --kill all' EXIT
            dpkg-scanpackages -m . > Packages
            gpg -q --batch --passphrase '' --quick-generate-key stand-in ed25519
            gpg --armor --export > 3bf863cc.pub
            printf 'Origin: NVIDIA\\nDate: %s\\nSHA256:\\n %s %s Packages\\n' "$(date -Ru -d yesterday)" \\
              "$(sha256sum < Packages | cut -d' ' -f1)" "$(stat -c %s Packages)" | gpg -q --clearsign > InRelease
            tar -C "$1" -cz nvidia | base64
        """
        return run("sh", "-ec", script, "sh", top, cwd=folder).stdout


def serve(lab, *hosts):
    content = archive()
    for host in hosts:
        lab.sh(host, "base64 -d | tar -C /srv -xz", input=content)


def family(lab, host):
    """Each installed package of the driver, with its state and version."""
    listed = lab.sh(
        host,
        "dpkg-query -Wf '${Package} ${db:Status-Abbrev}${Version}\\n' '*nvidia*' libcuda1 "
        "2>&- || true",
    )
    return {
        name: f"{state} {rest[0]}"
        for name, state, *rest in map(str.split, listed.splitlines())
        if state[1] == "i"
    }
