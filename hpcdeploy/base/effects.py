"""What this thread has changed, on hosts or in the user's files.

Exit code 2 promises that nothing has changed, so `Outcome` gives it only if this agrees. Caches and
logs do not count.
"""

from __future__ import annotations

import threading
from collections.abc import Callable


class _Changes(threading.local):
    def __init__(self) -> None:
        # For each change, what takes it back, if anything does.
        self.undoing: list[Callable[[], object] | None] = []


_changes = _Changes()


def changing(undo: Callable[[], object] | None = None) -> None:
    """Comes before the change, which may fail half way."""
    _changes.undoing.append(undo)


def count() -> int:
    return len(_changes.undoing)


def take_back(since: int) -> bool:
    """Undoes all changes after the first `since`, or none. Says whether nothing is left of them."""
    undoing = [undo for undo in _changes.undoing[since:] if undo]
    if len(undoing) < count() - since:
        return False
    for undo in reversed(undoing):
        try:
            undo()
        except OSError:
            return False
    del _changes.undoing[since:]
    return True
