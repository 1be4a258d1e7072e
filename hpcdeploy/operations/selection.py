"""Flags that choose hosts, sections, groups of checks or a time limit."""

import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from hpcdeploy.base import hostlist
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import sentences, suggest
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster, Host


def choices(flag: str, given: Sequence[str], allowed: tuple[str, ...]) -> list[str]:
    words = [word.strip() for value in given for word in value.split(",")]
    if unknown := [word for word in words if word not in allowed]:
        raise BadInput(
            *(
                Problem("usage", f"{flag} has no {word!r}.", suggest(word, allowed))
                for word in unknown
            )
        )
    return words


def duration(flag: str, given: str | None, default: float) -> float:
    """In seconds."""
    try:
        return values.duration(given) if given else default
    except ValueError as error:
        raise BadInput(Problem("usage", *sentences(error), path=flag)) from None


def moment(flag: str, given: str) -> float:
    """A date, by default in UTC, or so long ago. In seconds since 1970."""
    if not re.match(r"\d{4}-\d\d-\d\d", given):
        return max(time.time() - duration(flag, given, 0), 0)
    try:
        when = datetime.fromisoformat(given)
    except ValueError:
        remedy = "Write it as 2030-06-01, or as 30d."
        raise BadInput(Problem("usage", f"{given!r} is no date.", remedy, path=flag)) from None
    return max(when.replace(tzinfo=when.tzinfo or UTC).timestamp(), 0)


def selected_hosts(cluster: Cluster, limit: str | None, flag: str = "--limit") -> list[Host]:
    if not cluster.hosts:
        raise BadInput(
            cluster.document.problem(
                ("nodes",), "missing", "The file has no hosts.", "Add `nodes`."
            )
        )
    try:
        hosts = cluster.select(["all"] if limit is None else hostlist.terms(limit))
    except ValueError as error:
        raise BadInput(Problem("usage", *sentences(error), path=flag)) from None
    if not hosts:
        raise BadInput(
            Problem("usage", "It selects no host.", "Name groups, sets or hosts.", path=flag)
        )
    return hosts
