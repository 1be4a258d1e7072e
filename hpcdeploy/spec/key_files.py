"""A user's `ssh_keys`, each of which is a key or the path of a file with keys."""

from collections.abc import Iterator

from hpcdeploy.base.problems import BadInput
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.text import Place, read_text

_REMEDY = "Name a .pub file of OpenSSH's. `ssh-keygen -i -f FILE` converts PuTTY's."


def keys_of(cluster: Cluster, user: str) -> list[str]:
    """Raises BadInput for a file that is missing, or holds something else."""
    keys: list[str] = []
    for entry in cluster.spec.users[user].ssh_keys:
        keys += _read(cluster, entry) if isinstance(entry, values.KeyFile) else [entry]
    return keys


def _read(cluster: Cluster, given: str) -> Iterator[str]:
    path = cluster.local_path(given)
    text = read_text(path, "Give its path from the cluster file's folder.")
    lines = [
        (number, line)
        for number, line in enumerate(map(str.strip, text.splitlines()), 1)
        if line and not line.startswith("#")
    ]
    for number, line in lines or [(1, "")]:
        try:
            yield values.public_key(line)
        except ValueError:
            place = Place(str(path), number)
            problem = place.problem("invalid", "This is not an SSH public key.", _REMEDY)
            raise BadInput(problem) from None
