"""The Python API. Each function runs the operation behind the command of its name."""

import shlex
import subprocess
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from hpcdeploy.agent.health.result import Result as _Check
from hpcdeploy.agent.users.functions import Job as Job
from hpcdeploy.agent.users.functions import job as job
from hpcdeploy.agent.users.functions import submit as submit
from hpcdeploy.agent.users.functions import sweep as sweep
from hpcdeploy.api_types import Cluster as Cluster
from hpcdeploy.api_types import Result as Result
from hpcdeploy.api_types import result_of as _result
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure
from hpcdeploy.operations import apply as _apply
from hpcdeploy.operations import backup as _backup
from hpcdeploy.operations import bundle as _bundle
from hpcdeploy.operations import environments as _environments
from hpcdeploy.operations import evidence as _evidence
from hpcdeploy.operations import fit as _fit
from hpcdeploy.operations import history as _history
from hpcdeploy.operations import images as _images
from hpcdeploy.operations import init as _init
from hpcdeploy.operations import lab as _lab
from hpcdeploy.operations import lock as _lock
from hpcdeploy.operations import nodes as _nodes
from hpcdeploy.operations import plan as _plan
from hpcdeploy.operations import power as _power
from hpcdeploy.operations import render as _render
from hpcdeploy.operations import report as _report
from hpcdeploy.operations import restore as _restore
from hpcdeploy.operations import rollback as _rollback
from hpcdeploy.operations import rotate_key as _rotate_key
from hpcdeploy.operations import run as _running
from hpcdeploy.operations import servicing as _servicing
from hpcdeploy.operations import status as _status
from hpcdeploy.operations import usage as _usage
from hpcdeploy.operations import validate as _validate
from hpcdeploy.operations.changes import Change as Change
from hpcdeploy.operations.changing import ChangeOptions
from hpcdeploy.operations.fit_result import FitResult as _FitResult
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.lock import Lock as Lock
from hpcdeploy.operations.source import Source
from hpcdeploy.spec import loader
from hpcdeploy.spec.models import json_schema

Check = _Check
_File = str | PathLike[str]
_Words = str | Sequence[str]
_Request = TypeVar("_Request")
_Outcome = TypeVar("_Outcome", bound=Outcome)


def load(file: _File, *, lab: bool = False) -> Cluster:
    """Reads and checks a cluster file. Raises BadInput with all its problems."""
    path = Path(file).absolute()
    found, warnings = loader.load(path, lab)
    return Cluster(
        name=found.name,
        file=path,
        hosts=tuple(found.hosts),
        partitions={
            name: tuple(host.name for host in found.partition_hosts(name))
            for name in found.partitions
        },
        warnings=tuple(warnings),
        _source=Source(path, lab, found.document.text),
    )


def init(
    output: _File = "cluster.yaml",
    *,
    from_slurm: _File | None = None,
    from_inventory: _File | None = None,
    discover: str | None = None,
    limit: str | None = None,
    lab: bool = False,
) -> _init.InitResult:
    """Writes a cluster file from what a site has, or for this machine."""
    sources = (_path(from_slurm), _path(from_inventory), discover)
    return _run(_init.init, _init.InitRequest(Path(output), *sources, limit, lab))


def schema() -> dict[str, Any]:
    """The JSON Schema of cluster files."""
    return json_schema()


def lock(cluster: Cluster, *, update: bool = False, check: bool = False) -> Result:
    """Writes the locks that are missing or stale."""
    return _result(_run(_lock.lock, _lock.LockRequest(_source(cluster), update, check)))


def render(cluster: Cluster, output: _File) -> Result:
    """Writes the Ansible tree, the images' definitions and the locks into a folder."""
    return _result(_run(_render.render, _render.RenderRequest(_source(cluster), Path(output))))


def plan(
    cluster: Cluster,
    *,
    limit: _Words | None = None,
    adopt: _Words = (),
    output: _File | None = None,
    markdown: bool = False,
) -> Result:
    """Gives what differs on the hosts, and saves that in `output`. Changes no host."""
    request = _plan.PlanRequest(
        _source(cluster), _selector(limit), _words(adopt), output=_path(output), markdown=markdown
    )
    return _result(_run(_plan.plan, request))


def apply(
    cluster: Cluster,
    *,
    yes: bool = False,
    limit: _Words | None = None,
    adopt: _Words = (),
    validate: bool = True,
    batch: int | None = None,
    wait: str | None = None,
    bundle: _File | None = None,
    plan: _File | None = None,
) -> Result:
    """Makes the hosts match, then checks them. Where the command would ask, it needs `yes`."""
    options = ChangeOptions(yes, validate, batch, wait)
    request = _apply.ApplyRequest(
        _source(cluster), _selector(limit), _words(adopt), options, _path(bundle), _path(plan)
    )
    return _result(_run(_apply.apply, request))


def history(
    cluster: Cluster, *, show: int | None = None, since: str | None = None, diff: int | None = None
) -> _history.HistoryResult:
    """Lists the runs that changed the cluster."""
    return _run(_history.history, _history.HistoryRequest(_source(cluster), show, since, diff))


def rollback(
    cluster: Cluster,
    *,
    to: int | None = None,
    yes: bool = False,
    validate: bool = True,
    batch: int | None = None,
    wait: str | None = None,
) -> Result:
    """Applies an earlier state from the history."""
    options = ChangeOptions(yes, validate, batch, wait)
    request = _rollback.RollbackRequest(_source(cluster), to, options)
    return _result(_run(_rollback.rollback, request))


def rotate_key(cluster: Cluster) -> Result:
    """Gives every host a new munge key."""
    return _result(_run(_rotate_key.rotate_key, _source(cluster)))


def validate(
    cluster: Cluster,
    *,
    only: _Words = (),
    level: Literal["quick", "full", "burn-in"] = "quick",
    limit: _Words | None = None,
    user: str | None = None,
    time_limit: str | None = None,
    strict: bool = False,
    drain: bool = False,
    python: str | None = None,
    burn_for: str | None = None,
    accept: bool = False,
) -> Result:
    """Runs the checks. Changes no configuration."""
    options = _validate.CheckOptions(
        _words(only), level, user, time_limit, strict, python, burn_for
    )
    request = _validate.ValidateRequest(
        _source(cluster), _selector(limit), options, drain, accept=accept
    )
    return _result(_run(_validate.validate, request))


def status(cluster: Cluster) -> _status.StatusResult:
    """Gives the nodes' states, the GPUs in use, the queue and any drift."""
    return _run(_status.status, _source(cluster))


def run(
    cluster: Cluster, command: _Words, *, limit: _Words | None = None, time_limit: str | None = None
) -> _running.RunResult:
    """Runs a line for the shell, or a list of words, on the hosts."""
    words = [command if isinstance(command, str) else shlex.join(command)]
    request = _running.RunRequest(_source(cluster), words, _selector(limit), time_limit)
    return _run(_running.run, request)


def node_drain(
    cluster: Cluster,
    hosts: _Words,
    *,
    reason: str | None = None,
    at: str | None = None,
    duration: str | None = None,
    cancel: bool = False,
) -> _nodes.DrainResult:
    """Takes nodes out of service: now, or for a maintenance window."""
    request = _nodes.DrainRequest(_source(cluster), _joined(hosts), reason, at, duration, cancel)
    return _run(_nodes.drain, request)


def node_resume(cluster: Cluster, hosts: _Words, *, force: bool = False) -> _nodes.ResumeResult:
    """Checks nodes that are out of service, and brings back those that pass."""
    return _run(_nodes.resume, _nodes.ResumeRequest(_source(cluster), _joined(hosts), force))


def node_reboot(
    cluster: Cluster,
    hosts: _Words,
    *,
    yes: bool = False,
    validate: bool = True,
    batch: int | None = None,
    wait: str | None = None,
) -> _servicing.ServiceResult:
    """Reboots hosts a few at a time, each once its jobs have ended."""
    options = ChangeOptions(yes, validate, batch, wait)
    return _run(
        _servicing.reboot, _servicing.ServiceRequest(_source(cluster), _joined(hosts), options)
    )


def node_update(
    cluster: Cluster,
    hosts: _Words,
    *,
    yes: bool = False,
    validate: bool = True,
    batch: int | None = None,
    wait: str | None = None,
) -> _servicing.ServiceResult:
    """Installs the system's updates in the same way."""
    options = ChangeOptions(yes, validate, batch, wait)
    return _run(
        _servicing.update, _servicing.ServiceRequest(_source(cluster), _joined(hosts), options)
    )


def node_history(cluster: Cluster, hosts: _Words | None = None) -> _nodes.NodeHistoryResult:
    """Lists what failed, when, and what was done about it."""
    return _run(_nodes.history, _nodes.NodeHistoryRequest(_source(cluster), _selector(hosts)))


def node_power(
    cluster: Cluster,
    hosts: _Words,
    action: Literal["on", "off", "cycle", "status"],
    *,
    yes: bool = False,
    force: bool = False,
) -> _power.PowerResult:
    """Reads or switches the power of hosts through their BMCs."""
    request = _power.PowerRequest(_source(cluster), _joined(hosts), action, yes, force)
    return _run(_power.power, request)


def node_evidence(cluster: Cluster, host: str, output: _File) -> _evidence.EvidenceResult:
    """Gathers what a vendor asks for."""
    return _run(_evidence.evidence, _evidence.EvidenceRequest(_source(cluster), host, Path(output)))


def usage(
    cluster: Cluster,
    *,
    since: str = "30d",
    until: str | None = None,
    by: Literal["user", "account", "partition"] = "user",
) -> _usage.UsageResult:
    """Gives the GPU and CPU hours that jobs have used."""
    return _run(_usage.usage, _usage.UsageRequest(_source(cluster), since, by, until))


def report(
    cluster: Cluster, *, since: str = "30d", until: str | None = None, html: _File | None = None
) -> _report.ReportResult:
    """Gives what the cluster delivered in a period, and what its faults cost."""
    return _run(_report.report, _report.ReportRequest(_source(cluster), since, until, _path(html)))


def backup(cluster: Cluster, output: _File) -> _backup.BackupResult:
    """Saves what only the controller has."""
    return _run(_backup.backup, _backup.BackupRequest(_source(cluster), Path(output)))


def restore(
    cluster: Cluster,
    archive: _File,
    *,
    yes: bool = False,
    validate: bool = True,
    wait: str | None = None,
    end_jobs: bool = False,
) -> _restore.RestoreResult:
    """Puts a backup on the controller, then applies the file."""
    options = ChangeOptions(yes, validate, wait=wait)
    request = _restore.RestoreRequest(_source(cluster), Path(archive), options, end_jobs)
    return _run(_restore.restore, request)


def image_build(
    cluster: Cluster, output: _File, *, name: str | None = None, https: bool = True
) -> _images.ImagesResult:
    """Builds and tests the images whose inputs have changed."""
    return _run(_images.build, _images.BuildRequest(_source(cluster), Path(output), name, https))


def image_push(
    cluster: Cluster,
    output: _File,
    *,
    name: str | None = None,
    tag: str | None = None,
    key: _File | None = None,
    https: bool = True,
) -> _images.ImagesResult:
    """Builds what is missing, and pushes it to the file's registry."""
    request = _images.PushRequest(_source(cluster), Path(output), name, https, tag, _path(key))
    return _run(_images.push, request)


def image_pull(
    image: str, *, output: _File | None = None, key: _File | None = None, https: bool = True
) -> _images.ImagesResult:
    """Fetches an image of this site by its name, or any by its URI."""
    return _run(_images.pull, _images.PullRequest(image, _path(output), _path(key), https))


def image_list(uri: str | None = None, *, https: bool = True) -> _images.ImagesResult:
    """Lists this site's images, or every tag in a registry."""
    return _run(_images.list_images, _images.ListRequest(uri, https))


def bundle(cluster: Cluster, output: _File) -> _bundle.BundleResult:
    """Gathers what `apply` would download."""
    return _run(_bundle.bundle, _bundle.BundleRequest(_source(cluster), Path(output)))


def env_list(cluster: Cluster) -> _environments.EnvResult:
    """Lists every version of an environment that the hosts have."""
    return _run(_environments.list_versions, _environments.EnvRequest(_source(cluster)))


def env_show(cluster: Cluster, name: str) -> _environments.EnvResult:
    """Gives the versions of one environment, with their packages."""
    return _run(_environments.list_versions, _environments.EnvRequest(_source(cluster), name))


def env_prune(cluster: Cluster, *, yes: bool = False) -> _environments.EnvResult:
    """Deletes the versions that nothing needs."""
    return _run(_environments.prune, _environments.EnvRequest(_source(cluster), yes=yes))


def fit(model: _File, **flags: Any) -> _FitResult:
    """Sizes a model. The keywords are the command's flags, as `gpus=8` or `weight_bits=4`."""
    if isinstance(flags.get("gpu"), str):
        flags["gpu"] = [flags["gpu"]]
    for key in {"cluster", "plot", "text"}.intersection(flags):
        flags[key] = _path(flags[key])
    return _run(_fit.fit, _fit.FitRequest(str(model), **flags))


def lab_up(file: _File, *, vm: bool = False) -> _lab.LabUpResult:
    """Starts the file's hosts, bare, on this machine."""
    return _run(_lab.up, _lab.LabUpRequest(Path(file), vm))


def lab_down(file: _File) -> _lab.LabDownResult:
    """Ends the file's lab, and deletes its hosts' disks."""
    return _run(_lab.down, Path(file))


def lab_fault(file: _File, kind: str, host: str, *, clear: bool = False) -> Result:
    """Breaks a lab host in a named way, or mends it."""
    return _result(_run(_lab.fault, _lab.LabFaultRequest(Path(file), kind, host, clear)))


def lab_exec(file: _File, host: str, command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs a command as root on a lab host."""
    arguments, environment = _lab.exec_command(Path(file), host, command)
    return subprocess.run(arguments, env=environment, input="", capture_output=True, text=True)


def _source(cluster: Cluster) -> Source:
    if not isinstance(cluster, Cluster):
        raise TypeError(f"Give what hpcdeploy.load() returns, not a {type(cluster).__name__}.")
    return cluster._source


def _path(given: _File | None) -> Path | None:
    return None if given is None else Path(given)


def _words(given: _Words) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _joined(given: _Words) -> str:
    return ",".join(_words(given))


def _selector(given: _Words | None) -> str | None:
    return None if given is None else _joined(given)


def _run(operation: Callable[[_Request, Listener], _Outcome], request: _Request) -> _Outcome:
    with Listener() as listener:
        outcome = operation(request, listener)
    error = outcome.error
    if error and (isinstance(error, BadInput) or not isinstance(error, Failure)):
        raise error
    return outcome
