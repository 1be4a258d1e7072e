"""The one rule for parts that should be alike: the odd one out is named."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hpcdeploy.agent.health.result import Result, failed, warned
from hpcdeploy.agent.health.traits import Harm

# A part's values, by field.
Fields = Mapping[str, str]
_FIGURE = re.compile(r"\d+(?:\.\d+)?(?= |x$|$)")
# Drivers differ a little in how much memory they keep for themselves.
_SAME_SIZE = 0.02


@dataclass(frozen=True)
class Meaning:
    """What it means when parts differ in a field."""

    title: str
    # None for a warning.
    harm: Harm | None = None
    # Whether more is better, so that the part with the most is never the faulty one.
    is_limit: bool = False


# Gives None for a field that is in no table, such as one that a new driver adds.
Meanings = Callable[[str], "Meaning | None"]


@dataclass(frozen=True)
class Difference:
    part: str
    title: str
    value: str
    usual: str
    harm: Harm | None


def _figure(value: str) -> float:
    match = _FIGURE.match(value)
    return float(match[0]) if match else 0


def _differs(value: str, usual: str, meaning: Meaning) -> bool:
    if meaning.is_limit and _figure(usual):
        return abs(_figure(value) / _figure(usual) - 1) > _SAME_SIZE
    return value != usual


def _harm(value: str, usual: str, meaning: Meaning) -> Harm | None:
    return None if meaning.is_limit and _figure(value) > _figure(usual) else meaning.harm


def _votes(parts: Mapping[str, Fields]) -> Iterator[tuple[str, dict[str, str], str, bool]]:
    """Each field, the parts' values, the usual one, and whether two parts in three have that."""
    by_field: dict[str, dict[str, str]] = {}
    for part, fields in parts.items():
        for field, value in fields.items():
            by_field.setdefault(field, {})[part] = value
    for field, values in by_field.items():
        counts = Counter(values.values())
        usual = max(counts, key=lambda value: (counts[value], _figure(value)))
        yield field, values, usual, 3 * counts[usual] >= 2 * len(values)


def agreed(parts: Mapping[str, Fields]) -> dict[str, str]:
    """The values that most parts have."""
    return {field: usual for field, _, usual, is_agreed in _votes(parts) if is_agreed}


def differences(parts: Mapping[str, Fields], meanings: Meanings) -> Iterator[Difference]:
    """Where most parts do not agree, none fails, and a field that no table has is passed over. It
    may be a serial number.
    """
    for field, values, usual, is_agreed in _votes(parts):
        known = meanings(field)
        meaning = known or Meaning(field)
        for part, value in values.items() if known or is_agreed else ():
            if _differs(value, usual, meaning):
                harm = _harm(value, usual, meaning) if is_agreed else None
                yield Difference(part, meaning.title, value, usual, harm)


def changes(part: str, now: Fields, before: Fields, meanings: Meanings) -> Iterator[Difference]:
    """Against a part's own past. An admin may have meant it, so it is never sure to break jobs."""
    for field, value in now.items():
        usual = before.get(field)
        if usual is not None and (meaning := meanings(field)) and _differs(value, usual, meaning):
            harm = _harm(value, usual, meaning)
            harm = Harm.UNSURE if harm == Harm.BREAKS_JOBS else harm
            yield Difference(part, meaning.title, value, usual, harm)


def worst(found: Sequence[Difference], others: str, remedy: str) -> Result | None:
    """One finding for them all. `others` leads to the usual value, as `its siblings have`."""
    if not found:
        return None
    order = [*Harm, None]
    alike: dict[tuple[str, str, str], list[str]] = {}
    for one in sorted(found, key=lambda one: order.index(one.harm)):
        alike.setdefault((one.title, one.value, one.usual), []).append(one.part)
    sentences = [
        f"{', '.join(dict.fromkeys(parts))}: {title} is {value}, and {others} {usual}."
        for (title, value, usual), parts in alike.items()
    ]
    more = [f"{len(sentences) - 3} more fields differ."] if len(sentences) > 3 else []
    message = " ".join([*sentences[:3], *more])
    if not (harmful := [one for one in found if one.harm]):
        return warned(message, remedy=remedy)
    harm = min((one.harm for one in harmful), key=order.index)
    devices = dict.fromkeys(one.part for one in harmful)
    return failed(message, remedy=remedy, harm=harm, devices=devices)
