"""The secrets that a cluster file names. Each is a file on the controller."""

from collections.abc import Iterator, Sequence
from typing import Any

from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath

# A key in this list is backed up, restored, and kept out of what other programs say.
KEYS = (
    "directory.password_file",
    "monitoring.webhook_file",
    "monitoring.mail.password_file",
    "nodes.*.bmc.password_file",
    "scheduler.secret_settings.*",
    "secret_variables.*.file",
)


def files(cluster: Cluster) -> dict[KeyPath, str]:
    """Their paths, by the key that names each."""
    return {at: path for key in KEYS for at, path in _found(cluster.spec, key.split("."), ())}


def _found(value: Any, keys: Sequence[str], at: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """`*` stands for each name of a mapping."""
    if value and not keys:
        yield at, value
    elif value:
        inner = value if keys[0] == "*" else {keys[0]: getattr(value, keys[0])}
        for name, child in inner.items():
            yield from _found(child, keys[1:], (*at, name))
