"""Keeps a run's log in memory, and writes it to a file only if the run fails."""

import logging
import os
import time
from collections import deque
from pathlib import Path
from typing import Self

from hpcdeploy.base.log import FORMATTER, LOG

_RECORDS_KEPT = 5000
_FILES_KEPT = 50


class RunLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records: deque[logging.LogRecord] = deque(maxlen=_RECORDS_KEPT)

    def __enter__(self) -> Self:
        self._before = (list(LOG.handlers), LOG.level)
        LOG.addHandler(self)
        LOG.setLevel(logging.DEBUG)
        return self

    def __exit__(self, *_: object) -> None:
        LOG.handlers, level = self._before
        LOG.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append(record)

    def save(self) -> Path | None:
        """None if nothing was run."""
        if not self._records:
            return None
        from hpcdeploy.envs import cache

        folder = cache.folder() / "logs"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for old in sorted(folder.glob("*.log"), reverse=True)[_FILES_KEPT - 1 :]:
            old.unlink(missing_ok=True)
        file = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        lines = [f"{FORMATTER.format(record)}\n" for record in list(self._records)]
        file.write_text("".join(lines), "utf-8", "backslashreplace")
        return file
