"""How the latest checks from this machine went. It is a cache, beside the cluster file."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.health.result import Result
from hpcdeploy.checks.store.evidence import StoredEvidence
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


def save(cluster: Cluster, record: StoredEvidence, results: Sequence[Result]) -> None:
    """A run of only some checks or hosts amends the last whole run, and does not replace it."""
    all_hosts = set(record.hosts) >= cluster.hosts.keys()
    # Only a run on every host can tell that a check fails nowhere.
    settled = {result.id for result in results if result.status != "skip" and all_hosts}

    def ids(status: str, earlier: Sequence[str] = ()) -> list[str]:
        found = (result.id for result in results if result.status == status)
        return list(dict.fromkeys([*(own for own in earlier if own not in settled), *found]))

    if (record.only or not all_hosts) and (whole := read(cluster)):
        last = replace(whole, failed=ids("fail", whole.failed), warned=ids("warn", whole.warned))
    else:
        passed = sum(result.status == "pass" for result in results)
        last = LastChecks(timestamp(), record.level, passed, ids("fail"), ids("warn"))
    with contextlib.suppress(OSError):
        measured.cache_file(cluster, "checks").write_text(json.dumps(asdict(last)))


def read(cluster: Cluster) -> LastChecks | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return LastChecks(**json.loads(measured.cache_path(cluster, "checks").read_bytes()))
    return None
