"""The cluster file that a command is given."""

from pathlib import Path
from typing import NamedTuple

from hpcdeploy.agent.report import Report
from hpcdeploy.spec import loader
from hpcdeploy.spec.cluster import Cluster


class Source(NamedTuple):
    file: Path
    lab: bool = False
    # Where the file has been read already.
    text: str | None = None

    def load(self, report: Report) -> Cluster:
        cluster, warnings = loader.load(self.file, self.lab, self.text)
        report.add(warnings)
        report.print_problems()
        return cluster
