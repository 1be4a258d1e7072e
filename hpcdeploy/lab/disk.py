"""What an installer would write on a lab host's disk, over the image."""

import stat
from collections.abc import Mapping
from pathlib import Path

from hpcdeploy.lab import machine
from hpcdeploy.lab.wiring import Wiring
from hpcdeploy.spec.cluster import Cluster, Host


def prepare(
    folder: Path, host: Host, wiring: Wiring, authorized_key: str, more: Mapping[str, str]
) -> str:
    """Does nothing if the host has a disk already. Returns the host's public key."""
    disk = folder / "disk"
    key = disk / "etc/ssh/ssh_host_ed25519_key"
    if not (folder / "work").exists():
        names = [f"{address} {name}" for name, address in wiring.unaddressed.items()]
        # As Debian's installer does, where the host has no name server to find it by.
        names += [f"127.0.1.1 {host.name}"] if host.name not in wiring.unaddressed else []
        devices = ["c /dev/fuse 0666 - - - 10:229"]
        # Stand-ins, with the numbers of /dev/null's family, so that the scheduler has GPUs to hand
        # out.
        devices += [
            f"c /dev/nvidia{n} 0666 - - - 1:{100 + n}"
            for n in range(min(host.group.spec.gpu_count, 128))
        ]
        files = {
            "etc/hostname": host.name,
            "etc/hosts": "\n".join(["127.0.0.1 localhost", "::1 localhost ip6-localhost", *names]),
            "etc/tmpfiles.d/lab.conf": "\n".join(devices),
            "root/.ssh/authorized_keys": authorized_key.strip(),
        }
        for name, text in {**files, **more}.items():
            (disk / name).parent.mkdir(parents=True, exist_ok=True)
            (disk / name).write_text(f"{text}\n")
            if name.startswith(("etc/NetworkManager/", "etc/netplan/")):
                (disk / name).chmod(0o600)
        (disk / "root").chmod(stat.S_IRWXU)
        make_key(key)
        (folder / "root").mkdir(exist_ok=True)
        (folder / "work").mkdir()
    return Path(f"{key}.pub").read_text().strip()


def make_key(path: Path) -> None:
    if not Path(f"{path}.pub").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        machine.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", str(path)],
            "make an SSH key",
        )


def mount_script(folder: Path, image: Path) -> str:
    options = f"lowerdir={image},upperdir={folder}/disk,workdir={folder}/work"
    return f"mountpoint -q {folder}/root || mount -t overlay overlay -o {options} {folder}/root"


def shares(cluster: Cluster, host: Host, lab: Path, kinds: tuple[str, ...]) -> dict[str, Path]:
    """The folders of this machine that stand in for storage of these kinds, by their path on the
    host.
    """
    found = {}
    for name, store in sorted(cluster.spec.storage.items(), key=lambda item: item[1].path):
        serves = store.server == host.name and store.export in (None, store.path)
        if store.kind in kinds and (serves or host in cluster.select(store.nodes)):
            found[store.path] = lab / "storage" / name
            found[store.path].mkdir(parents=True, exist_ok=True)
    return found
