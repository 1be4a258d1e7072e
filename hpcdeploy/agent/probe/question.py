"""A question for a host, and the loop that answers a list of them."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

MARKER = "hpcdeploy-answers "
AT_ONCE = 16
A = TypeVar("A")


class Question(Generic[A]):
    """Subclasses are frozen dataclasses: their repr is what travels to the host."""

    def answer(self) -> A:
        raise NotImplementedError

    def time_limit(self) -> float:
        return 20.0

    def modules(self) -> set[str]:
        """Those that a host needs for it."""
        return {type(self).__module__}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bundle(Question[list[dict[str, Any]]]):
    """Many quick questions, such as one for each user. Hosts share it, and mostly its answer."""

    questions: tuple[Question[Any], ...]

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        return f"Bundle({self.questions!r})"

    @functools.cached_property
    def places(self) -> dict[Question[Any], int]:
        return {question: place for place, question in enumerate(self.questions)}

    @functools.cached_property
    def _modules(self) -> set[str]:
        return {kind.__module__ for kind in set(map(type, self.questions))}

    def modules(self) -> set[str]:
        return self._modules

    @property
    def _seconds(self) -> float:
        return 60 + len(self.questions) / 50

    def time_limit(self) -> float:
        return self._seconds + 10

    def answer(self) -> list[dict[str, Any]]:
        return _Answering(self.questions).until(time.monotonic() + self._seconds).replies


class _Answering:
    """A question may hang in the kernel, as on a dead mount. Its thread is then left behind."""

    def __init__(self, questions: Sequence[Question[Any]]) -> None:
        self.replies: list[dict[str, Any]] = [{"error": "no time was left"}] * len(questions)
        self.seconds = [0.0] * len(questions)
        self._questions = questions
        self._waiting = iter(range(len(questions)))
        self._left = len(questions)
        self._deadlines: dict[int, float] = {}
        self._lock = threading.Lock()
        self._done = threading.Event()

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        for index in self._waiting:
            question = self._questions[index]
            started = time.monotonic()
            self._deadlines[index] = started + question.time_limit()
            try:
                reply = {"value": question.answer()}
            except Exception as error:
                reply = {"error": str(error) or type(error).__name__}
            if not self._settle(index, reply, time.monotonic() - started):
                return

    def _settle(self, index: int, reply: dict[str, Any], seconds: float) -> bool:
        """False if it is settled already."""
        with self._lock:
            if self._deadlines.pop(index, None) is None:
                return False
            self.replies[index] = reply
            self.seconds[index] = round(seconds, 2)
            self._left -= 1
            if not self._left:
                self._done.set()
            return True

    def until(self, end: float) -> _Answering:
        for _ in self._questions[:AT_ONCE]:
            self._start_thread()
        while self._left and not self._done.wait(0.05) and time.monotonic() < end:
            for index, deadline in self._deadlines.copy().items():
                limit = self._questions[index].time_limit()
                late = {"error": f"no answer in {limit:.0f} s"}
                if time.monotonic() > deadline and self._settle(index, late, limit):
                    self._start_thread()
        return self


def _fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def serve(questions: list[Question[Any]]) -> None:
    """Prints how long each question took, and then an answer or an error for each."""
    answered = _Answering(questions).until(float("inf"))
    texts = (json.dumps(one, default=_fields) for one in (answered.seconds, *answered.replies))
    sys.stdout.write(f"\n{MARKER}" + "\t".join(texts) + "\n")
    sys.stdout.flush()
    os._exit(0)
