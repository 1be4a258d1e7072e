"""Where the site file lies. Jobs and images each read their own part of it."""

from __future__ import annotations

import os

VARIABLE = "HPCDEPLOY_SITE"
NAME = "site.json"
SYSTEM_COPY = f"/etc/hpcdeploy/{NAME}"
# The last two are the default prefix, and the one that `init` writes.
_PLACES = (SYSTEM_COPY, f"/opt/hpcdeploy/{NAME}", f"~/.local/share/hpcdeploy/{NAME}")


def find(own: str | None = None) -> str | None:
    """`own` is the file of the prefix that this program lies in."""
    places = map(os.path.expanduser, [*filter(None, [own]), *_PLACES])
    return os.environ.get(VARIABLE) or next(filter(os.path.exists, places), None)
