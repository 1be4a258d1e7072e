"""A question for a host, and the loop that answers a list of them."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import threading
import time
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


def serve(questions: list[Question[Any]]) -> None:
    """Print an answer or an error for each question, even if some hang in the kernel, as on a dead
    mount.
    """
    replies: list[dict[str, Any]] = [
        {"error": f"no answer in {q.time_limit():.0f} s"} for q in questions
    ]
    deadlines: dict[threading.Thread, float] = {}

    def work(index: int) -> None:
        started = time.monotonic()
        try:
            reply = {"value": questions[index].answer()}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        replies[index] = {**reply, "seconds": round(time.monotonic() - started, 2)}

    def wait_until_fewer_than(count: int) -> None:
        while len(deadlines) >= count:
            next(iter(deadlines)).join(0.005)
            for thread, deadline in list(deadlines.items()):
                if not thread.is_alive() or time.monotonic() > deadline:
                    del deadlines[thread]

    for index, question in enumerate(questions):
        wait_until_fewer_than(AT_ONCE)
        thread = threading.Thread(target=work, args=(index,), daemon=True)
        deadlines[thread] = time.monotonic() + question.time_limit()
        thread.start()
    wait_until_fewer_than(1)
    texts = "\t".join(json.dumps(reply, default=dataclasses.asdict) for reply in replies)
    sys.stdout.write(f"\n{MARKER}{texts}\n")
    sys.stdout.flush()
    os._exit(0)
