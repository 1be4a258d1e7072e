"""What the rules have in common."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from hpcdeploy.base.problems import Problem
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath


class Finding(NamedTuple):
    path: KeyPath
    code: str
    message: str
    remedy: str
    severity: Literal["error", "warning"] = "error"


# A Problem is one that lies in another file.
Findings = Iterator[Finding | Problem]


class Rule:
    def __init__(self, run: Callable[[Cluster], Findings], keys: Iterable[str]) -> None:
        self.run = run
        self._patterns = [key.split(".") for key in keys]

    def reads(self, path: KeyPath) -> bool:
        return any(
            all(part in ("*", key) for part, key in zip(pattern, path, strict=False))
            for pattern in self._patterns
        )


def rule(*keys: str) -> Callable[[Callable[[Cluster], Findings]], Rule]:
    """Marks a cross-check. `keys` are those whose absence would make it report something false."""
    return lambda run: Rule(run, keys)


SELECTORS = ("nodes.*.hosts", "nodes.*.roles", "sets")
MANAGE = ("manage", "become", "nodes.*.manage")


def selects(cluster: Cluster, terms: Iterable[str] | None) -> bool:
    try:
        cluster.names(terms or ())
    except ValueError:
        return False
    return True
