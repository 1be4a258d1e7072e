"""Messages between the lead and the hosts. They travel on srun's input and output, so no port is
opened, and no file has to be shared.
"""

from __future__ import annotations

import json
import os
import select
import sys
from typing import IO, Any

Message = dict[str, Any]
# srun keeps a task's line whole only up to 1,024 bytes.
_PIECE = 700
_MARK = "hpcdeploy"


def this_host() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def lines_of(sender: str, message: Message) -> bytes:
    text = json.dumps(message)
    pieces = [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]
    lines = [f"{_MARK} {sender} + {piece}\n" for piece in pieces[:-1]]
    return "".join([*lines, f"{_MARK} {sender} . {pieces[-1]}\n"]).encode()


def send(message: Message) -> None:
    sys.stdout.buffer.write(lines_of(this_host(), message))
    sys.stdout.buffer.flush()


class Receiver:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._rest = b""
        self._begun: dict[str, str] = {}
        self.closed = False

    def receive(self, seconds: float) -> list[tuple[str, Message]]:
        """The senders and their messages. It returns as soon as anything has come."""
        if not select.select([] if self.closed else [self._stream], [], [], seconds)[0]:
            return []
        block = os.read(self._stream.fileno(), 2**20)
        self.closed = not block
        *lines, self._rest = (self._rest + block).split(b"\n")
        found = []
        for words in (line.decode(errors="replace").split(" ", 3) for line in lines):
            # A site's task prolog may print too.
            if len(words) == 4 and words[0] == _MARK:
                _, sender, ending, piece = words
                self._begun[sender] = self._begun.get(sender, "") + piece
                if ending == ".":
                    found.append((sender, json.loads(self._begun.pop(sender))))
        return found
