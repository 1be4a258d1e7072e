"""Reads the controller's history there, so that only its gist has to travel."""

from __future__ import annotations

import base64
import contextlib
import glob
import gzip
import hashlib
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.agent.probe.chunks import read_state
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import ReadBytes


@dataclass(frozen=True)
class ReadState(ReadBytes):
    """A whole state, compressed."""

    def answer(self) -> str:
        return base64.b64encode(gzip.compress(read_state(Path(self.path)), 1)).decode()


@dataclass(frozen=True)
class StateGist:
    # The cluster file as it was typed.
    file: str
    # The SHA-256 of each file and block that the state puts on hosts.
    digests: list[str]


@dataclass(frozen=True)
class ReadStateGists(Question[dict[str, StateGist]]):
    """Of the last `count` states that match the pattern, by path. A damaged one is left out."""

    pattern: str
    count: int

    def answer(self) -> dict[str, StateGist]:
        gists = {}
        for path in sorted(glob.glob(self.pattern))[-self.count :]:
            with contextlib.suppress(
                OSError, EOFError, zlib.error, ValueError, LookupError, TypeError
            ):
                gists[path] = gist(read_state(Path(path)))
        return gists


def _bytes(stored: dict[str, str]) -> bytes:
    if "base64" in stored:
        return base64.b64decode(stored["base64"])
    return stored["bytes"].encode(errors="surrogateescape")


def gist(text: bytes) -> StateGist:
    state = json.loads(text)
    contents = []
    for resource in state["resources"]:
        if resource["kind"] == "file" and resource["content"]:
            contents.append(_bytes(resource["content"]))
        elif resource["kind"] == "block":
            contents.append(f"{resource['text']}\n".encode())
    return StateGist(state["file"], [hashlib.sha256(content).hexdigest() for content in contents])
