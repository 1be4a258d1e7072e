"""Tells equal warnings once."""

from collections.abc import Iterable, Mapping

from hpcdeploy.base.problems import Problem
from hpcdeploy.importers.site import NOT_CARRIED

_MOST_NAMED = 10
_MOST_ALIKE = 10


def folded(problems: Iterable[Problem], subjects: Mapping[Problem, str]) -> list[Problem]:
    """Those that differ only in their place or their subject become one, which names the others."""
    equal: dict[tuple[object, ...], list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        subject = subjects.get(problem)
        form = problem.message.replace(subject, "", 1) if subject else problem.message
        equal.setdefault((problem.code, form, problem.remedy, problem.file), []).append(problem)
    return _abridged([_as_one(same, subjects) for same in equal.values()])


def _as_one(same: list[Problem], subjects: Mapping[Problem, str]) -> Problem:
    first, *others = same
    names = []
    for problem in others:
        subject = subjects.get(problem, "")
        if not subject or subject == subjects.get(first):
            names.append(problem.path or f"line {problem.line}")
        elif problem.line and problem.line != first.line:
            names.append(f"{subject} (line {problem.line})")
        else:
            names.append(subject)
    if not names:
        return first
    # All that is left behind is named.
    if first.code != NOT_CARRIED and len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED:,} more"]
    return first._replace(message=f"{first.message} The same goes for {', '.join(names)}.")


def _abridged(problems: list[Problem]) -> list[Problem]:
    """A kind of slip that stands on a thousand lines, with other figures each time, is cut short."""
    alike: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        apart = problem.code == NOT_CARRIED or problem.file is None
        kind = problem.message if apart else problem.code
        alike.setdefault((kind, problem.remedy), []).append(problem)
    for same in alike.values():
        if more := len(same[_MOST_ALIKE:]):
            last = same[_MOST_ALIKE - 1]
            message = f"{last.message} There are {more:,} more like it."
            same[_MOST_ALIKE - 1 :] = [last._replace(message=message)]
    return [problem for same in alike.values() for problem in same]
