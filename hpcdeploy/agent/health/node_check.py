"""Declares a check that needs only the node, and judges one node by it."""

from __future__ import annotations

import hashlib
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar, Union

from hpcdeploy.agent.health.expected import Expected
from hpcdeploy.agent.health.result import Result, broken, completed, not_judged, unanswered
from hpcdeploy.agent.health.traits import Cure, Harm, Needs, Traits
from hpcdeploy.agent.health.verdict import Had
from hpcdeploy.agent.probe.command import Output, Run

T = TypeVar("T")
_LASTING = ":"
_PACKAGE = "hpcdeploy.agent.health.checks"


class NoAnswer(Exception):
    """A command hung, or could not be started."""


class NotRecorded(Exception):
    """Saved evidence is of a run that did not ask this."""


class AnswerLost(Exception):
    """Saved evidence has other hosts' answers to a question, and lacks this host's."""


def for_want_of_an_answer(error: Exception) -> Result:
    """The finding of a check that was ended by `error`."""
    if isinstance(error, NoAnswer):
        return unanswered(error)
    if isinstance(error, NotRecorded):
        return not_judged("The evidence does not hold what this needs.")
    if isinstance(error, AnswerLost):
        remedy = "Give the evidence as `validate` saved it, with that run's cluster file."
        lost = not_judged("Not judged: the evidence lacks the host's answer.", remedy=remedy)
        return replace(lost, incomplete=True)
    return broken(error)


@dataclass
class Subject:
    """The node that is being checked."""

    expected: Expected
    # Gives the answer to a question by its name, or why there is none.
    answer: Callable[[str], Output | Exception]
    # What `to_remember` gave when it last passed.
    remembered: Had = field(default_factory=dict)
    # What it has now. A check uses its own id as the key.
    has: dict[str, str] = field(default_factory=dict)
    # The checks whose `has` holds whatever the cluster file says.
    lasting: set[str] = field(default_factory=set)
    # Why a test job would hang there, if a check has found that.
    unfit: str = ""
    _read: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def _stamp(self) -> str:
        return f"{hashlib.sha256(repr(self.expected).encode()).hexdigest()[:6]}:"

    @cached_property
    def had(self) -> Had:
        """Its `has` of when it last passed, unless the cluster file has since expected otherwise."""
        return {
            check: text.partition(":")[2]
            for check, text in self.remembered.items()
            if not text or text.startswith((self._stamp, _LASTING))
        }

    def to_remember(self) -> Had:
        return {
            check: (_LASTING if check in self.lasting else self._stamp) + text
            for check, text in self.has.items()
        }

    def output(self, question: str) -> Output:
        answer = self.answer(question)
        if isinstance(answer, Exception):
            raise NoAnswer(answer)
        return answer

    def read(self, reader: Callable[[Subject], T]) -> T:
        """Several checks use what `reader` makes of the answers, and it is made once."""
        if reader not in self._read:
            self._read[reader] = reader(self)
        value: T = self._read[reader]
        return value


# None says that the check does not apply.
NodeJudge = Callable[[Subject], Union[Result, Iterable[Result], None]]
Questions = Callable[[Expected], Mapping[str, Run]]


@dataclass(frozen=True)
class NodeCheck:
    id: str
    passes_when: str
    traits: Traits
    asks: Questions
    judge: NodeJudge

    def findings(self, node: Subject) -> list[Result]:
        """It does not raise."""
        results: list[Result] = []
        try:
            found = self.judge(node) if self.asks(node.expected) else None
            for result in [found] if isinstance(found, Result) else found or ():
                results.append(result)
        except Exception as error:
            results.append(for_want_of_an_answer(error))
        results = [completed(result, self.id, self.traits) for result in results]
        return [result for result in results if result.id not in node.expected.skip]


_declared: dict[str, NodeCheck] = {}


def node_check(
    check_id: str, passes_when: str, *, asks: Questions, harm: Harm, cure: Cure = Cure.PERSON
) -> Callable[[NodeJudge], NodeJudge]:
    """`passes_when` is its line in the manual.

    `asks` gives the commands for a node, and none where the check does not apply. Each has a name,
    under which its answer is kept as evidence. They load nothing, and end within 40 s.
    """

    def declare(judge: NodeJudge) -> NodeJudge:
        assert check_id not in _declared, f"two checks are named {check_id}"
        traits = Traits(Needs.NODE, harm, cure)
        _declared[check_id] = NodeCheck(check_id, passes_when, traits, asks, judge)
        return judge

    return declare


def modules() -> list[str]:
    """Those that declare node checks. A program for a node must import them all."""
    package = importlib.import_module(_PACKAGE)
    return [module.name for module in pkgutil.iter_modules(package.__path__, f"{_PACKAGE}.")]


def node_checks() -> list[NodeCheck]:
    for module in modules():
        importlib.import_module(module)
    return sorted(_declared.values(), key=lambda check: check.judge.__module__)
