"""Turns the bytes of a file into text."""

import json

# What stands in the text for a byte that is no part of a character.
UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def decode(raw: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    return raw.decode(json.detect_encoding(raw), "replace")
