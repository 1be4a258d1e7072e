"""What one check's findings say of one host, whichever runner made them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.traits import Cure, Harm

State = Literal["pass", "fail", "unjudged"]
# What a host had when it last passed, by the id of the check. Only that check reads the text.
Had = Mapping[str, str]

_STATES: dict[str, State] = {"fail": "fail", "skip": "unjudged", "warn": "pass", "pass": "pass"}


@dataclass(frozen=True)
class Verdict:
    check: str
    state: State
    message: str
    # Of a failure.
    harm: Harm | None = None
    cure: Cure | None = None
    # What the host has now, if the check compares that with the host's past.
    has: str | None = None


def verdicts_of(results: Iterable[Result], host: str, has: Had | None = None) -> dict[str, Verdict]:
    """The worst finding of each check. A check that is absent has not judged the host."""
    verdicts: dict[str, Verdict] = {}
    for result in sorted((one for one in results if host in one.hosts), key=_worst_first):
        # A fault between hosts blames none of them, and clears none.
        is_vague = result.status == "fail" and not result.pinned
        state: State = "unjudged" if is_vague else _STATES[result.status]
        verdict = Verdict(
            result.id,
            state,
            result.message,
            harm=result.harm if state == "fail" else None,
            cure=result.cure if state == "fail" else None,
            has=(has or {}).get(result.id),
        )
        verdicts.setdefault(result.id, verdict)
    return verdicts


def _worst_first(result: Result) -> tuple[int, bool, int]:
    harm = list(Harm).index(result.harm or Harm.UNSURE)
    return list(_STATES).index(result.status), not result.pinned, harm


def remembered(had: Had, verdicts: Mapping[str, Verdict], accept: bool = False) -> dict[str, str]:
    """What to keep for the next run. With `accept`, an admin takes the host as it is now."""
    kept = dict(had)
    for check, verdict in verdicts.items():
        if verdict.has is None:
            continue
        if verdict.state == "pass" or accept:
            kept[check] = verdict.has
        elif verdict.state == "fail":
            # The check can then tell a host that has never passed from one that it has never seen.
            kept.setdefault(check, "")
    return kept
