"""A node group's `Weight`: one for all its hosts, or one for each, as `1,2,10(x6)`."""

import itertools
import re
from collections.abc import Iterable

from hpcdeploy.base.hostlist import MAX_HOSTS

_RUN = re.compile(r"\s*(\w+)(?:\(x([1-9][0-9]{0,5})\))?\s*", re.ASCII)


def expand(text: str) -> list[str]:
    """Empty if the text is no such list."""
    found: list[str] = []
    for part in text.split(","):
        if not (run := _RUN.fullmatch(part)) or len(found) > MAX_HOSTS:
            return []
        found.extend(itertools.repeat(run[1], int(run[2] or 1)))
    return found


def fold(weights: Iterable[str]) -> str:
    runs = [(weight, len(list(same))) for weight, same in itertools.groupby(weights)]
    if len(runs) == 1:
        return runs[0][0]
    return ",".join(weight if count == 1 else f"{weight}(x{count})" for weight, count in runs)
