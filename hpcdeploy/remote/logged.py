"""A host's round of questions, as the log shows it."""

from dataclasses import dataclass
from typing import Any

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.base.log import line
from hpcdeploy.remote.transport import Query, Reply


@dataclass(frozen=True)
class LoggedRound:
    """It is put into words only if the log is read, which a run that succeeds does not pay for."""

    query: Query
    reply: Reply | str

    def __str__(self) -> str:
        host = self.query.host
        if isinstance(self.reply, str):
            return f"{host} was not reached: {self.reply}"
        lines = [line(host, "one round", self.reply.received - self.reply.sent, "answered")]
        answered = zip(self.query.questions, self.reply.answers, self.reply.seconds, strict=False)
        for question, answer, seconds in answered:
            lines.append(line(host, _command(question), seconds, _ending(question, answer)))
        return "\n         ".join(lines)


def _command(question: Question[Any]) -> str:
    if isinstance(question, Run):
        return question.script
    subject = (getattr(question, name, None) for name in ("path", "pattern", "name"))
    return " ".join([type(question).__name__, *filter(None, subject)])


def _ending(question: Question[Any], answer: dict[str, Any]) -> str:
    if "error" in answer:
        return "failed"
    return f"exit {answer['value']['code']}" if isinstance(question, Run) else "read"
