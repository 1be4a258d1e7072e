"""Finds the partition and the hosts that can meet a request."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from dataclasses import replace

from hpcdeploy.agent.jobs import own_environment
from hpcdeploy.agent.jobs.options import check_options
from hpcdeploy.agent.jobs.request import Placed, Request, job_name
from hpcdeploy.agent.jobs.site import Alike, JobSite, Partition, usage
from hpcdeploy.agent.jobs.software import software_of
from hpcdeploy.agent.jobs.versions import pinned
from hpcdeploy.agent.schedulers.direct import Direct
from hpcdeploy.agent.schedulers.interface import (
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


def place(site: JobSite, runner: Runner, request: Request, array: Array | None = None) -> Placed:
    """In the partition that is named.

    Otherwise in the default one or, failing that, the first where it fits.
    """
    software = software_of(site, request)
    check_options(site, runner, request, software)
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
