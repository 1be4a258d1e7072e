"""What `submit` and `sweep` do between placing a job and queueing it."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from hpcdeploy.agent.jobs import apptainer, own_environment, pulling, snapshot
from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.site import JobSite
from hpcdeploy.base.report import Report


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def check_environment(report: Report, site: JobSite, placed: Placed) -> None:
    if placed.software.is_own:
        partition = next(one for one in site.partitions if one.name == placed.shape.partition)
        hosts = set(placed.shape.hosts)
        gpus = {
            model: capability
            for group in partition.groups
            if not hosts.isdisjoint(group.names)
            for model, capability in group.capabilities
        }
        found = own_environment.warnings(
            site, placed.request.command, placed.python, gpus if placed.shape.gpus else None
        )
        report.add(found)


def with_image(report: Report, site: JobSite, placed: Placed, https: bool) -> Placed:
    """With Apptainer, and the file of an image that is named by a URI and has none yet."""
    if placed.software.is_remote and not placed.pinned.image_file:
        uri, file = pulling.cached(site, placed.software.name, https)
        pulling.pull_once(site, uri, file, https)
        report.fields["image"] = uri.source
        placed = replace(placed, pinned=placed.pinned._replace(image_file=str(file)))
    if placed.software.image:
        apptainer.fetch(site)
    return placed


def with_snapshot(report: Report, placed: Placed, earlier: str | None = None) -> Placed:
    name = placed.shape.name
    taken = (
        snapshot.Snapshot.at(earlier) if earlier else snapshot.take(name, placed.request.command)
    )
    report.fields.update(snapshot=str(taken.folder), commit=taken.commit)
    commit = f", from commit {taken.commit[:12]}" if taken.commit else ""
    place = os.path.relpath(taken.folder)
    files = "1 file" if len(taken.files) == 1 else f"{len(taken.files)} files"
    say(f"The code runs from {place} ({files}{commit}).")
    return replace(placed, snapshot=taken)
