"""Reads the values of flags, and says what is wrong with one."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import Any


def explained(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would replace the reason with one of its own."""

    def reading(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return reading


def matching(pattern: str, what: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII) or not text.isprintable():
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        return text

    return read


def whole(least: int) -> Callable[[str], int]:
    check = matching(
        r"0*[1-9]\d{0,5}" if least else r"\d{1,9}", f"a whole number of {least} or more"
    )
    return lambda text: int(check(text))


NAME = matching(r"\w[\w.-]{0,63}", "a name of letters, digits and . _ -")
JOB_ID = matching(r"\d[\w.\[\]-]*", "a job id")
JOB_NAME = matching(
    r"[A-Za-z0-9][\w.-]{0,63}",
    "a name of up to 64 letters, digits and . _ - that starts with a letter or digit",
)
