"""How the latest checks from this machine went. It is a cache, beside the cluster file."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.health.result import Result
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state import measured


@dataclass(frozen=True)
class LastChecks:
    time: str
    level: str
    passed: int
    # Ids of checks.
    failed: list[str]
    warned: list[str]


def save(cluster: Cluster, level: str, results: Sequence[Result]) -> None:
    def ids(status: str) -> list[str]:
        return list(dict.fromkeys(result.id for result in results if result.status == status))

    last = LastChecks(timestamp(), level, len(ids("pass")), ids("fail"), ids("warn"))
    with contextlib.suppress(OSError):
        measured.cache_file(cluster, "checks").write_text(json.dumps(asdict(last)))


def read(cluster: Cluster) -> LastChecks | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return LastChecks(**json.loads(measured.cache_path(cluster, "checks").read_bytes()))
    return None
