"""When a version counts as far behind another."""

import re

# Projects such as PyTorch and NumPy make two to four minor releases a year.
_MINOR_RELEASES = 3


def numbers(version: object) -> tuple[int, int]:
    """The major and the minor number."""
    found = re.match(r"(?:[0-9]+!)?([0-9]+)(?:\.([0-9]+))?", str(version))
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def minor(version: object) -> str:
    return ".".join(map(str, numbers(version)))


def recent(newest: object) -> str:
    """The oldest version that is not far behind."""
    major, own_minor = numbers(newest)
    return f"{major}.{max(own_minor - _MINOR_RELEASES + 1, 0)}"


def far_behind(version: object, newest: object) -> bool:
    """By a major release, or by three minor ones."""
    (major, own_minor), (newest_major, newest_minor) = numbers(version), numbers(newest)
    if major != newest_major:
        return major < newest_major
    return newest_minor - own_minor >= _MINOR_RELEASES
