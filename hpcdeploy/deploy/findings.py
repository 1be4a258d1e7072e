"""What is wrong on hosts, with one problem for all hosts that have the same."""

from collections import defaultdict
from typing import NamedTuple

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem


class Finding(NamedTuple):
    code: str
    # It goes on from the hosts' names.
    what: str
    remedy: str

    def on(self, hosts: list[str]) -> Problem:
        return Problem(self.code, f"{fold(hosts)}: {self.what}.", self.remedy)


class Findings:
    def __init__(self) -> None:
        self._refusals: dict[Finding, list[str]] = defaultdict(list)
        self._errors: dict[Finding, list[str]] = defaultdict(list)
        self._warnings: dict[Finding, list[str]] = defaultdict(list)

    def refuse(self, host: str, code: str, what: str, remedy: str) -> None:
        """`apply` then stops before it changes anything."""
        self._refusals[Finding(code, what, remedy)].append(host)

    def error(self, host: str, code: str, what: str, remedy: str) -> None:
        self._errors[Finding(code, what, remedy)].append(host)

    def warn(self, host: str, code: str, what: str, remedy: str) -> None:
        self._warnings[Finding(code, what, remedy)].append(host)

    @property
    def refusals(self) -> tuple[Problem, ...]:
        return tuple(finding.on(hosts) for finding, hosts in self._refusals.items())

    @property
    def problems(self) -> tuple[Problem, ...]:
        errors = (finding.on(hosts) for finding, hosts in self._errors.items())
        warnings = (finding.on(hosts) for finding, hosts in self._warnings.items())
        return (*errors, *(problem._replace(severity="warning") for problem in warnings))
