"""Finds the environment or the image that a request names."""

from __future__ import annotations

import os

from hpcdeploy.agent.jobs import apptainer, own_environment, pulling
from hpcdeploy.agent.jobs.request import Request
from hpcdeploy.agent.jobs.site import JobSite, Software, usage
from hpcdeploy.base.suggest import suggest


def _compute_hosts(site: JobSite) -> str:
    groups = (group for partition in site.partitions for group in partition.groups)
    return ",".join(dict.fromkeys(group.hosts for group in groups))


def software_of(site: JobSite, request: Request) -> Software:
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
    if not uri and not os.path.isfile(path):
        raise usage(f"There is no file {path}.", "Fetch it with `hpcdeploy image pull`.")
    apptainer.check_for_jobs(site)
    hosts = site.apptainer_hosts or _compute_hosts(site)
    if uri:
        return Software(uri.text, True, hosts, None)
    if site.shared and not site.shares(path):
        raise usage(
            f"The job's hosts cannot see {path}.", f"Move it below {' or '.join(site.shared)}."
        )
    return Software(os.path.abspath(path), True, hosts, None)
