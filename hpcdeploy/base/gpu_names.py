"""The names of GPU models, which hosts and the catalogue must spell alike."""

from __future__ import annotations

import re


def gpu_key(text: str) -> str:
    """One spelling for `H100-SXM`, `h100 sxm` and the like, without the maker's prefix."""
    words = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return re.sub(r"^((nvidia|tesla|geforce)-)+", "", words)
