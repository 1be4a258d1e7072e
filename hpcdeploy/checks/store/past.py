"""What the hosts that do not check themselves had when they last passed `validate`.

It lies beside the cluster file. Without it, each host is taken as seen for the first time.
"""

import contextlib
import json
from collections.abc import Mapping

from pydantic import TypeAdapter

from hpcdeploy.agent.health.verdict import Had
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import measured


def read(cluster: Cluster) -> dict[str, Had]:
    with contextlib.suppress(OSError, ValueError):
        stored = measured.cache_path(cluster, "past").read_bytes()
        return dict(TypeAdapter(dict[str, dict[str, str]]).validate_json(stored))
    return {}


def save(cluster: Cluster, hosts: Mapping[str, Had]) -> None:
    """Other hosts keep theirs."""
    with contextlib.suppress(OSError):
        kept = {name: had for name, had in (read(cluster) | dict(hosts)).items() if had}
        measured.cache_file(cluster, "past").write_text(json.dumps(kept))
