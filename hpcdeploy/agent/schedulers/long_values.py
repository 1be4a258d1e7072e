"""Takes a user's variables through a scheduler that would lose or change them, packed into short
and plain ones.
"""

from __future__ import annotations

import base64
import json
import os
import zlib
from collections.abc import Mapping
from itertools import count, takewhile

# Grid Engine cuts a variable, with its name, at 10,000 bytes.
SAFE_BYTES = 9000
_NAME = "HPCDEPLOY_PARCEL_"


def packed(variables: Mapping[str, str]) -> dict[str, str]:
    """The last chunk is a dot, since a job that is submitted by another job may have more of them
    left.
    """
    own = {name: value for name, value in variables.items() if not name.startswith(_NAME)}
    text = base64.b64encode(zlib.compress(json.dumps(own).encode())).decode()
    parts = [text[start : start + SAFE_BYTES] for start in range(0, len(text), SAFE_BYTES)]
    return {f"{_NAME}{number}": part for number, part in enumerate([*parts, "."])}


def unpacked() -> dict[str, str]:
    """The variables in this process's chunks, which it then no longer has."""
    text = "".join(
        takewhile(".".__ne__, (os.environ.pop(f"{_NAME}{number}", ".") for number in count()))
    )
    return dict(json.loads(zlib.decompress(base64.b64decode(text)))) if text else {}
