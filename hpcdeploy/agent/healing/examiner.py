"""Runs the node's checks and its load test. Around a job, slow answers are shared."""

from __future__ import annotations

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hpcdeploy.agent.healing.machine import ThisHost
from hpcdeploy.agent.healing.reasons import one_line
from hpcdeploy.agent.healing.record import Load
from hpcdeploy.agent.health import local
from hpcdeploy.agent.health.expected import Expected
from hpcdeploy.agent.health.verdict import Had, Verdict
from hpcdeploy.agent.probe.command import Output, Run

ANSWERS = "/run/hpcdeploy-answers.json"
# A command that has ever answered within this many seconds is always run anew.
_QUICK = 1.0
_GPU_WORK = Run("nvidia-smi --query-compute-apps=pid --format=csv,noheader", seconds=40)


class LoadTest(NamedTuple):
    command: Run
    gpus: int
    # Empty where the node's GPUs differ, and so can only be compared with their own past.
    family: str


class Seen(NamedTuple):
    verdicts: dict[str, Verdict]
    # Of the oldest answer, in seconds. At 0 all are new.
    age: float = 0


class _Kept(NamedTuple):
    at: float
    fastest: float
    output: Output | None


class Examiner:
    def __init__(
        self, expected: Expected, load_test: LoadTest | None = None, answers: str = ANSWERS
    ) -> None:
        self._expected = expected
        self._load_test = load_test
        self._answers = answers

    def examine(self, had: Had, max_age: float = 0) -> Seen:
        """A slow command's last answer serves if it is younger than `max_age` seconds."""
        questions = local.questions_for(self._expected)
        kept = self._read()
        began = time.monotonic()
        shared = {
            run: last
            for run in questions.values()
            if (last := kept.get(run.script))
            and last.output
            and last.fastest > _QUICK
            and began - last.at < max_age
        }
        asked = list({run for run in questions.values() if run not in shared})
        # All at once, since Slurm ends a health check after 60 s.
        with ThreadPoolExecutor(len(asked) or 1) as pool:
            timed = dict(zip(asked, pool.map(_timed, asked)))
        outputs = {run: last.output for run, last in shared.items() if last.output}
        answers = {**outputs, **{run: answer for run, (answer, _) in timed.items()}}
        if not shared:
            self._write(began, timed, kept)
        by_name = {name: answers[run] for name, run in questions.items()}
        age = max((began - last.at for last in shared.values()), default=0)
        return Seen(local.judge(self._expected, by_name, had).verdicts, age)

    def _read(self) -> dict[str, _Kept]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = json.loads(ThisHost().read(self._answers) or "{}")
            return {
                script: _Kept(at, fastest, output and Output(**output))
                for script, (at, fastest, output) in stored.items()
            }
        return {}

    def _write(
        self, at: float, timed: dict[Run, tuple[Output | Exception, float]], kept: dict[str, _Kept]
    ) -> None:
        new = {}
        for run, (answer, seconds) in timed.items():
            fastest = min(seconds, kept[run.script].fastest) if run.script in kept else seconds
            output = answer if isinstance(answer, Output) and fastest > _QUICK else None
            new[run.script] = _Kept(at, fastest, output)
        with contextlib.suppress(OSError):
            ThisHost().write(self._answers, json.dumps(new, default=vars), durable=False)

    def load(self) -> Load | None:
        """None where there is nothing to test, or the GPUs are at work and would seem slow."""
        work, _ = _timed(_GPU_WORK)
        is_busy = isinstance(work, Output) and any(map(str.isdigit, work.out.splitlines()))
        if not self._load_test or is_busy:
            return None
        answer, _ = _timed(self._load_test.command)
        return read_load(self._load_test, answer, time.time())


def read_load(test: LoadTest, answer: Output | Exception, now: float) -> Load:
    if not isinstance(answer, Output):
        return Load(now, test.family, untested=str(answer))
    gpus = [json.loads(line) for line in answer.out.splitlines() if line.startswith('{"index"')]
    figures = {name: [round(gpu[name], 1) for gpu in gpus] for name in ("compute", "memory")}
    wrong = [gpu["index"] for gpu in gpus if not (gpu["multiplies"] and gpu["copies"])]
    untested = ""
    if len(gpus) < test.gpus:
        cause = answer.gist() if answer.code else "PyTorch does not see it"
        untested = one_line(f"at GPU {len(gpus)}, {cause}" if gpus or not answer.code else cause)
    return Load(now, test.family, figures if gpus else {}, wrong, untested)


def _timed(question: Run) -> tuple[Output | Exception, float]:
    began = time.monotonic()
    try:
        return question.answer(), time.monotonic() - began
    except (OSError, LookupError) as error:
        return error, time.monotonic() - began
