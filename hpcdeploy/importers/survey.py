"""Asks hosts what they have, before there is a cluster file."""

import contextlib
import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.probe.stock import Stock, TakeStock
from hpcdeploy.agent.probe.system import Describe, ListFiles, Machine, ReadFile
from hpcdeploy.base import hostlist
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import sentences
from hpcdeploy.checks.readers.cliques import CLIQUES
from hpcdeploy.checks.readers.fabric import PORTS
from hpcdeploy.importers.slurm_files import SIDE_FILES
from hpcdeploy.remote.ask import Unknown, ask, unreachable_problems
from hpcdeploy.spec import loader
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.lab import labs_beside
from hpcdeploy.spec.text import Place

GPUS = Run("nvidia-smi --query-gpu=name,driver_version --format=csv,noheader", seconds=60)
_INSTANCES = Run("nvidia-smi -L", seconds=60)
_LINKS = Run("ip -json address show")
_ROOT = Run('[ "$(id -u)" = 0 ] || sudo -n true')
_SLURM_VERSION = Run("sinfo --version", seconds=10)
_SLURM_IDS = Run("id -u slurm && id -g slurm", seconds=10)
_REMEDIES = {
    "resolve hostname": "Give its address instead, or make its name resolve.",
    "Permission denied": "Give the login as USER@HOSTS, or load your key into ssh-agent.",
}


@dataclass(frozen=True)
class Evidence:
    machine: Machine
    stock: Stock
    gpus: Output
    # As `ip -json address` lists them. None if it cannot.
    links: list[dict[str, Any]] | None
    has_root: bool
    slurm_version: str
    # What `nvidia-smi -L`, the question for NVLink cliques, and ibstat print.
    instances: str = ""
    cliques: str = ""
    ports: str = ""
    # The uid and the gid of the user `slurm`, on a line each.
    slurm_ids: str = ""


class Discovery:
    def __init__(self, text: str, lab_beside: Path | None = None) -> None:
        """`text` is [USER@]HOSTS. With `lab_beside`, they are of the lab in that file's folder."""
        user, _, hosts = text.strip().rpartition("@")
        self.user = user or None
        self.lab = _lab_of(hosts, lab_beside) if lab_beside else None
        # JSON is YAML, and the loader holds hosts and login to the same rules as in any file.
        file = {
            "version": 1,
            "name": "discover",
            "become": False,
            "manage": [],
            "ssh": {"user": self.user},
        }
        try:
            names = list(dict.fromkeys(hostlist.expand(hosts)))
            group = {"hosts": hostlist.ranges(names)}
            if self.lab:
                file |= {"name": self.lab, "connection": "lab"}
            self._cluster: Cluster = loader.load(
                lab_beside or Path("-"), text=json.dumps({**file, "nodes": {"all": group}})
            )[0]
        except ValueError as error:
            raise BadInput(Problem("usage", *sentences(error), path="--discover")) from None
        except BadInput as refused:
            raise BadInput(
                *(
                    Problem("usage", p.message, p.remedy, path="--discover")
                    for p in refused.problems
                )
            ) from None
        self.hosts = list(self._cluster.hosts)

    def gather(self) -> tuple[dict[str, Evidence], list[Problem]]:
        """What each host that answers has, and why the others do not."""
        texts = (_SLURM_VERSION, _INSTANCES, CLIQUES, PORTS, _SLURM_IDS)
        runs = (GPUS, _LINKS, _ROOT, *texts)
        questions = (Describe(), TakeStock(), *runs)
        asked = ask(self._cluster, dict.fromkeys(self.hosts, questions))
        found, silent = {}, dict(asked.unreachable)
        for host, answers in asked.answers.items():
            outputs = {}
            for run in runs:
                try:
                    outputs[run] = answers[run]
                except Unknown as error:
                    outputs[run] = Output(1, "", str(error))
            try:
                links = None if outputs[_LINKS].code else json.loads(outputs[_LINKS].out)
                machine, stock = answers[Describe()], answers[TakeStock()]
                has_root = not outputs[_ROOT].code
                printed = (outputs[run].out for run in texts)
                found[host] = Evidence(machine, stock, outputs[GPUS], links, has_root, *printed)
            except (Unknown, json.JSONDecodeError) as error:
                silent[host] = str(error)
        problems = unreachable_problems(self._cluster, silent)
        return found, [
            p._replace(
                remedy=next((r for cue, r in _REMEDIES.items() if cue in p.message), p.remedy)
            )
            for p in problems
        ]

    def run(self, host: str, question: Run) -> Output:
        try:
            return ask(self._cluster, {host: [question]}).of(host)[question]
        except Unknown as error:
            return Output(1, "", str(error))

    def files_of(self, host: str, conf: str) -> "HostFiles":
        beside = [posixpath.join(posixpath.dirname(conf), name) for name in SIDE_FILES]
        return HostFiles(self._cluster, host, [conf, *beside])


def _lab_of(hosts: str, file: Path) -> str:
    """The name of the lab's cluster."""
    labs = labs_beside(file)
    if len(labs) > 1:
        with contextlib.suppress(ValueError):
            wanted = hostlist.expand(hosts)
            labs = {
                name: folder
                for name, folder in labs.items()
                if all((folder / "hosts" / host).exists() for host in wanted)
            } or labs
    if len(labs) == 1:
        return next(iter(labs))
    folder = file.absolute().parent
    if labs:
        message = f"Several labs are up for files in {folder}: {', '.join(labs)}."
        remedy = "End the others with `hpcdeploy lab down FILE`."
    else:
        message = f"No lab is up for a file in {folder}."
        remedy = (
            "Start one with `hpcdeploy lab up FILE`, and give -o a name in the folder of that FILE."
        )
    raise BadInput(Problem("usage", message, remedy, path="--lab"))


class HostFiles:
    """A host's files, for the reader of slurm.conf. The `likely` ones come in one round trip."""

    def __init__(self, cluster: Cluster, host: str, likely: Iterable[str]) -> None:
        self._cluster, self._host = cluster, host
        self._texts: dict[str, str | Unknown | None] = {}
        self._fetch(likely)

    def _fetch(self, paths: Iterable[str]) -> None:
        questions = [ReadFile(path, with_text=True) for path in paths]
        asked = ask(self._cluster, {self._host: questions})
        for question in questions:
            try:
                self._texts[question.path] = asked.of(self._host)[question].text
            except Unknown as error:
                self._texts[question.path] = error

    def read(self, path: str) -> str | None:
        if path not in self._texts:
            self._fetch([path])
        if isinstance(text := self._texts[path], Unknown):
            place = Place(self.label(path))
            raise BadInput(
                place.problem(
                    "unreadable", f"{str(text).rstrip('.')}.", "Log in as a user who may read it."
                )
            )
        return text and text.removeprefix("\ufeff")

    def matching(self, pattern: str) -> list[str]:
        question = ListFiles(pattern)
        try:
            return ask(self._cluster, {self._host: [question]}).of(self._host)[question]
        except Unknown as error:
            place = Place(self.label(pattern))
            message = f"{str(error).rstrip('.')}."
            raise BadInput(place.problem("unreadable", message, "Try again.")) from None

    def label(self, path: str) -> str:
        return f"{self._host}:{path}"
