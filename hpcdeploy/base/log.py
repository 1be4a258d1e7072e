"""Logs what is run where. A command's input and output are never logged, as they may be secret."""

from __future__ import annotations

import contextlib
import logging
import re
import shlex
import time
from collections.abc import Iterable, Iterator

LOG = logging.getLogger("hpcdeploy")
FORMATTER = logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
HERE = "(here)"
_LONGEST = 300
# Where a variable's value ends is only plain without quotes. Otherwise the rest of the line goes.
_VALUE = re.compile(
    r"""((?<!['"])\b[A-Z][A-Z0-9_]*=)[^\s'"\\]*(?=\s|$)|(\b[A-Z][A-Z0-9_]*(?:=|['"]:)).*"""
)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)[^\s'\"]*=[^\s'\"]*|(?<=/t/)[^/\s]+")


def show_on_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATTER)
    LOG.addHandler(handler)
    LOG.setLevel(logging.DEBUG)


def line(host: str, command: str, seconds: float, ending: str) -> str:
    """It has neither the values of variables nor the credentials in a URL."""
    hidden = _VALUE.sub(lambda found: f"{found[1] or found[2]}***", command)
    text = " ".join(_URL_SECRETS.sub("***", hidden).split())
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST]}..."
    return f"{host} {seconds:.2f}s {ending}: {text}"


@contextlib.contextmanager
def running(command: Iterable[object]) -> Iterator[None]:
    """For a command of this machine."""
    started = time.monotonic()
    try:
        yield
    finally:
        text = shlex.join(map(str, command))
        LOG.debug("%s", line(HERE, text, time.monotonic() - started, "ran"))
