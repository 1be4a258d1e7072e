"""Writes the history's entries to syslog, from where a site can send them out of root's reach."""

from __future__ import annotations

import json
import syslog
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.probe.chunks import write_file
from hpcdeploy.agent.probe.question import Question

_LOGGED = ("id", "by", "command", "status", "hosts", "restores", "commit", "summary")


def log(entry: bytes) -> None:
    """As one line of JSON, so that no text in an entry can pass for another entry."""
    fields = json.loads(entry)
    line = json.dumps({key: fields[key] for key in _LOGGED if fields.get(key)})
    syslog.openlog("hpcdeploy", 0, syslog.LOG_AUTHPRIV)
    syslog.syslog(syslog.LOG_NOTICE, line)


@dataclass(frozen=True)
class WriteEntry(Question[None]):
    path: str
    text: str

    def answer(self) -> None:
        # First, since a full disk does not stop it.
        log(self.text.encode())
        write_file(Path(self.path), self.text.encode())
