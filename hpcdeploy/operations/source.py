"""The cluster file that a command is given."""

from pathlib import Path
from typing import NamedTuple

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.operations.listener import Listener
from hpcdeploy.spec import loader
from hpcdeploy.spec.cluster import Cluster


class Source(NamedTuple):
    file: Path
    lab: bool = False
    # Where the file has been read already.
    text: str | None = None

    def load(self, result: Outcome, listener: Listener) -> Cluster:
        cluster, warnings = loader.load(self.file, self.lab, self.text)
        result.add(warnings)
        listener.warn(warnings)
        return cluster
