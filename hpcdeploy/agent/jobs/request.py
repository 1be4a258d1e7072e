"""What a user asks for, and the place on the cluster that can give it."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpcdeploy.agent.jobs import launchers, own_environment, pulling
from hpcdeploy.agent.jobs.own_environment import Python
from hpcdeploy.agent.jobs.site import Alike, JobSite, Partition, Software, usage
from hpcdeploy.agent.jobs.snapshot import Snapshot
from hpcdeploy.agent.jobs.versions import Pinned, pinned
from hpcdeploy.agent.schedulers.direct import Direct
from hpcdeploy.agent.schedulers.interface import (
    AFTER_GRACE,
    GRACE,
    Array,
    Runner,
    Scheduler,
    SchedulerError,
    Shape,
    call,
)
from hpcdeploy.base.durations import UNLIMITED, clock
from hpcdeploy.base.hostlist import brief, expand
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import suggest

_SHORT_GRACE = 25
_SHORTEST_STALL = 10
# Slurm may signal a job a minute early, and the job should have started by then.
_LEAST_WORK = 70
# Slurm keeps the notice in 16 bits.
_LONGEST_GRACE = 18 * 3600


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    env: str | None = None
    image: str | None = None
    nodes: int = 1
    gpus: int = 0
    cpus: int | None = None
    partition: str | None = None
    hosts: Sequence[str] = ()
    account: str | None = None
    qos: str | None = None
    seconds: int | None = None
    name: str | None = None
    mpi: bool = False
    binds: Sequence[str] = ()
    directives: Sequence[str] = ()
    per_node: bool = False
    after: str | None = None
    requeue: bool = False
    grace: int | None = None
    stall: int | None = None
    # Whether the user chose `per_node`, either way.
    as_given: bool = False

    @property
    def ranks(self) -> int:
        """On each host."""
        return 1 if self.per_node else self.gpus or 1

    @property
    def forbids_launcher(self) -> bool:
        """Under each of several ranks, a launcher would start a whole copy of the training."""
        return self.nodes * self.ranks > 1 and not (self.per_node or self.as_given)

    @property
    def seconds_to_save(self) -> int | None:
        if self.grace or not self.requeue:
            return self.grace
        return GRACE if (self.seconds or UNLIMITED) >= 1800 else _SHORT_GRACE


@dataclass(frozen=True)
class Placed:
    request: Request
    software: Software
    shape: Shape
    subnet: str | None
    pinned: Pinned
    # What the user's shell would run the command with. None in an image.
    python: Python | None = None
    snapshot: Snapshot | None = None


def place(site: JobSite, runner: Runner, request: Request, array: Array | None = None) -> Placed:
    """In the partition that is named.

    Otherwise in the default one or, failing that, the first where it fits.
    """
    software = _software(site, request)
    _check_options(site, runner, request, software)
    partitions = sorted(_with_live_facts(site, runner), key=lambda partition: not partition.default)
    names = [partition.name for partition in partitions]
    if request.partition and request.partition not in names:
        raise usage(
            f"There is no partition named {request.partition!r}.", suggest(request.partition, names)
        )
    known = {name for partition in partitions for group in partition.groups for name in group.names}
    if strangers := [name for name in request.hosts if name not in known]:
        raise usage(f"No compute host is named {brief(strangers)}.", f"Choose from {brief(known)}.")
    usable = set(expand(software.hosts)).intersection(request.hosts or known)
    offers = [_Offer(runner, request, partition, usable) for partition in partitions]
    asked = [offer for offer in offers if request.partition in (None, offer.partition.name)]
    if not (offer := next((offer for offer in asked if not offer.lack()), None)):
        others = [f"--partition {other.partition.name}" for other in offers if not other.lack()]
        fits = others or [text for other in offers if (text := other.most())]
        remedy = (
            f"What would fit: {'; or '.join(fits)}."
            if fits
            else f"No such compute host has {software}."
        )
        reasons = "; ".join(offer.lack() for offer in asked) or "the cluster has no compute host"
        raise BadInput(Problem("no-fit", f"This job could never start: {reasons}.", remedy))
    shape = offer.shape(runner, array)
    has_python = software.is_own or (request.env and "VIRTUAL_ENV" in os.environ)
    python = own_environment.python_of(request.command) if has_python else None
    subnet = offer.partition.subnet
    return Placed(request, software, shape, subnet, pinned(site.prefix, software), python)


def _compute_hosts(site: JobSite) -> str:
    groups = (group for partition in site.partitions for group in partition.groups)
    return ",".join(dict.fromkeys(group.hosts for group in groups))


def _software(site: JobSite, request: Request) -> Software:
    if request.env is None and request.image is None:
        # Only the MPI has to be known. The rest it may have.
        mpi = [own_environment.mpi_family() or "", "tensorflow", "optuna"] if request.mpi else None
        return Software("", False, _compute_hosts(site), mpi)
    image, name = request.env is None, request.env or request.image or ""
    known = {found.name: found for found in site.software if found.image == image}
    if image and name not in known and ("/" in name or name.endswith(".sif")):
        return _own_image(site, name)
    if name not in known:
        message = f"{site.cluster} has no {'image' if image else 'environment'} named {name!r}."
        other = "give a docker:// URI" if image else "leave out --env to run in your own"
        raise usage(message, suggest(name, known, f"It has none; {other}."))
    return known[name]


def _own_image(site: JobSite, path: str) -> Software:
    """A URI, or a file that the user pulled."""
    uri = pulling.parsed(path) if "://" in path else None
    program = pulling.apptainer(site)
    is_installed = site.apptainer_hosts or program.startswith("/usr/")
    if site.shared and not is_installed and not site.shares(program):
        remedy = f"Install Apptainer below {' or '.join(site.shared)}."
        raise usage(f"The job's hosts cannot see {program}.", remedy)
    hosts = site.apptainer_hosts or _compute_hosts(site)
    if uri:
        return Software(uri.text, True, hosts, None)
    if not os.path.isfile(path):
        raise usage(f"There is no file {path}.", "Fetch it with `hpcdeploy image pull`.")
    if site.shared and not site.shares(path):
        raise usage(
            f"The job's hosts cannot see {path}.", f"Move it below {' or '.join(site.shared)}."
        )
    return Software(os.path.abspath(path), True, hosts, None)


def _check_options(site: JobSite, runner: Runner, request: Request, software: Software) -> None:
    queued = {
        "--partition": request.partition,
        "--account": request.account,
        "--directive": request.directives,
    }
    for flag, given in (*queued.items(), ("--qos", request.qos)):
        if given and not (runner.has_qos if flag == "--qos" else isinstance(runner, Scheduler)):
            raise usage(f"{flag} has no meaning for {runner.title}.", "Leave it out.")
    if request.requeue and not runner.requeues:
        raise usage(f"--requeue does not work under {runner.title}.", "Chain jobs with --after.")
    if request.grace and not runner.requeues:
        raise usage(f"--grace does not work under {runner.title}.", "Leave it out.")
    if grace := request.seconds_to_save:
        if grace > _LONGEST_GRACE:
            raise usage("Slurm gives no more than 18 hours to save.", "Give a shorter --grace.")
        if (request.seconds or UNLIMITED) < (least := grace + AFTER_GRACE + _LEAST_WORK):
            raise usage(
                f"With {grace} s to save, the job would be told to before it has done any work.",
                f"Give --time {-(-least // 60)}m or more.",
            )
    if request.stall and not runner.requeues:
        raise usage(f"--stall does not work under {runner.title}.", "Leave it out.")
    if request.stall and not _SHORTEST_STALL <= request.stall < UNLIMITED:
        raise usage("--stall is a time of 10 s or more.", "Give one such as 5m, or leave it out.")
    launcher = launchers.find(request.command) if request.nodes > 1 else None
    if launcher and not request.as_given and (why := launchers.keeps_to_one_host(launcher)):
        raise usage(
            f"The ranks of {request.nodes} hosts would never meet: {why}.",
            "Give the launcher after --, with no such flag. If you are sure, pass --per-node.",
        )
    if request.binds and not software.image:
        raise usage("--bind is for an image. An environment sees all of the host.", "Leave it out.")
    if request.mpi and not (software.may_have("openmpi") or software.may_have("mpich")):
        raise usage(
            f"--mpi needs Open MPI or MPICH, and {software} has neither.",
            "Choose another, or leave it out.",
        )
    if request.mpi and not runner.runs_mpiexec:
        raise usage(
            f"--mpi does not work under {runner.title}: mpiexec cannot start its daemons there.",
            "Leave it out.",
        )
    if request.mpi and software.image and not runner.starts_ranks:
        raise usage("Only Slurm can start MPI ranks that are inside an image.", "Use --env.")


def _with_live_facts(site: JobSite, runner: Runner) -> list[Partition]:
    """A scheduler that someone else configures knows the hardware that the cluster file leaves out."""
    unknown = any(
        None in (group.cpus, group.gpus)
        for partition in site.partitions
        for group in partition.groups
    )
    if not unknown or not isinstance(runner, Scheduler) or site.managed:
        return site.partitions
    nodes = {}
    with contextlib.suppress(SchedulerError):
        nodes = runner.read_nodes(call(["sh", "-ec", runner.nodes.script]))

    def filled(group: Alike) -> Alike:
        seen = [nodes[name] for name in group.names if name in nodes]
        cpus, gpus = (
            min((node.cpus for node in seen), default=0),
            max((node.gpus for node in seen), default=0),
        )
        return replace(group, cpus=group.cpus or cpus or None, gpus=group.gpus or gpus or None)

    return [
        replace(partition, groups=list(map(filled, partition.groups)))
        for partition in site.partitions
    ]


def _plural(count: int, what: str) -> str:
    return f"{count} {what}{'s' if count != 1 else ''}"


class _Offer:
    """What one partition has for a request."""

    def __init__(
        self, runner: Runner, request: Request, partition: Partition, usable: set[str]
    ) -> None:
        self._request = request
        self.partition = partition
        self._direct = isinstance(runner, Direct)
        self._all = {name: group for group in partition.groups for name in group.names}
        self._usable = {name: group for name, group in self._all.items() if name in usable}
        # mpiexec starts ranks itself, so outside Slurm nothing would keep two jobs off one GPU.
        self._whole = request.mpi and bool(request.gpus) and not runner.starts_ranks
        self._fitting = {name: group for name, group in self._usable.items() if self._fits(group)}

    def _fits(self, group: Alike) -> bool:
        gpus, cpus = self._request.gpus, (self._request.cpus or 0) * self._request.ranks
        enough = group.gpus is None or (group.gpus == gpus if self._whole else group.gpus >= gpus)
        return enough and (group.cpus is None or group.cpus >= cpus)

    def lack(self) -> str:
        request, limit = self._request, self.partition.seconds
        who = "the cluster" if self._direct else self.partition.name
        if len(self._fitting) < request.nodes:
            needs = []
            if request.gpus:
                needs.append(("exactly " if self._whole else "") + _plural(request.gpus, "GPU"))
            if request.cpus:
                needs.append(_plural(request.cpus * request.ranks, "CPU"))
            if len(self._usable) < len(self._all) and not request.hosts:
                needs.append(request.env or request.image or "")
            kind = " of those named" if request.hosts else ""
            if needs:
                kind += f" with {' and '.join(needs)}"
            return (
                f"{who} has {_plural(len(self._fitting), 'host')}{kind}, "
                f"and it needs {request.nodes}"
            )
        if limit and request.seconds and request.seconds > limit:
            return f"{who} allows {clock(limit)}, and it needs {clock(request.seconds)}"
        return ""

    def most(self) -> str:
        """The request, cut down to what is here."""
        request, limit, groups = self._request, self.partition.seconds, list(self._usable.values())
        if not groups:
            return ""
        gpus = max(request.gpus if group.gpus is None else group.gpus for group in groups)
        gpus = gpus if self._whole else min(gpus, request.gpus)
        groups = [group for group in groups if group.gpus is None or group.gpus >= gpus]
        flags = [] if self._direct else [f"--partition {self.partition.name}"]
        flags += [
            f"--nodes {min(request.nodes, len(groups))}",
            *([f"--gpus {gpus}"] if request.gpus else []),
        ]
        if request.cpus and (
            cpus := min(request.cpus, *((g.cpus or 2**20) // (gpus or 1) for g in groups))
        ):
            flags.append(f"--cpus {cpus}")
        if request.seconds and limit:
            flags.append(f"--time {clock(min(request.seconds, limit))}")
        return " ".join(flags)

    def _share(self, group: Alike) -> int:
        """A GPU's part of the host's CPUs, in whole cores. 0 if there are fewer CPUs than GPUs."""
        each = (
            (group.cpus or 0) // (group.gpus or self._request.gpus)
            if self._request.gpus
            else group.cpus or 0
        )
        return each - each % group.threads if each >= group.threads else each

    def shape(self, runner: Runner, array: Array | None) -> Shape:
        request, groups = self._request, set(self._fitting.values())
        known = all(group.cpus for group in groups)
        shares = (request.gpus or 1) // request.ranks
        cpus = request.cpus or (max(min(map(self._share, groups)) * shares, 1) if known else None)
        crowded = known and any((group.cpus or 0) < request.ranks for group in groups)
        hosts = list(self._fitting)
        if isinstance(runner, Direct):
            hosts = self._teams(runner, cpus)
            array = array and replace(
                array, at_once=min(array.at_once, len(hosts) // request.nodes)
            )
        # The scheduler passes over hosts that are too small by itself.
        excluded = [
            name
            for name in self._all
            if name not in (self._fitting if self._whole else self._usable)
        ]
        return Shape(
            request.name or job_name(request.command),
            self.partition.name,
            request.nodes,
            request.gpus,
            cpus,
            tuple(hosts),
            tuple(excluded),
            crowded,
            None if request.seconds == UNLIMITED else request.seconds,
            request.account,
            request.qos,
            tuple(request.directives),
            array,
            request.per_node,
            request.after,
            request.requeue,
            request.seconds_to_save,
        )

    def _teams(self, runner: Direct, cpus: int | None) -> list[str]:
        """The hosts that the user's jobs load least come first.

        They come again for each further job that fits.
        """
        request, load = self._request, Counter(runner.busy_hosts())
        hosts = sorted(self._fitting, key=load.__getitem__)
        each = request.gpus or cpus
        room = min(
            ((g.gpus if request.gpus else g.cpus) or 0) // each if each else 1
            for g in self._fitting.values()
        )
        return hosts[: len(hosts) - len(hosts) % request.nodes] * max(room, 1)


def job_name(command: Sequence[str]) -> str:
    """After the script or the program, in letters that every scheduler takes."""
    script = next(
        (word for word in command if re.fullmatch(r"[^\s=]+\.(py|sh|R|jl)", word)), command[0]
    )
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", os.path.splitext(os.path.basename(script))[0]).strip(
        "-"
    )[:40]
    return name if name[:1].isalpha() else f"job-{name}".strip("-")
