"""Writes any text as one word of bash."""

from __future__ import annotations

import os
import shlex


def quoted(word: str) -> str:
    """Always on one line, in printable text: Grid Engine reads `#$` on any line, and sbatch refuses
    a CRLF.
    """
    if word.isprintable():
        return shlex.quote(word)
    escaped = (c if c.isprintable() and c not in "\\'" else _escape(c) for c in word)
    return f"$'{''.join(escaped)}'"


def _escape(character: str) -> str:
    named = {"\n": "\\n", "\t": "\\t", "\\": "\\\\", "'": "\\'"}
    return named.get(character) or "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
