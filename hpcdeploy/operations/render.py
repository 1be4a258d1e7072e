"""render: writes the Ansible tree, the images' definitions and the locks."""

import posixpath
import shutil
from dataclasses import dataclass
from pathlib import Path

from hpcdeploy.base import effects
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.components import desired_state, monitoring, prometheus
from hpcdeploy.deploy import support
from hpcdeploy.envs import building, cache, locks
from hpcdeploy.images.image import describe
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.playbooks.tree import Tree, downloads, whole_tree
from hpcdeploy.spec.cluster import Cluster

_MARK = ".hpcdeploy-rendered"


@dataclass(frozen=True)
class RenderRequest:
    source: Source
    output: Path


@dataclass
class RenderResult(Outcome):
    folder: Path | None = None


def render(request: RenderRequest, listener: Listener) -> RenderResult:
    result = RenderResult()
    with result.catching():
        _write(result, listener, request.source.load(result, listener), request.output)
        result.folder = request.output
    return result


def _write(result: Outcome, listener: Listener, cluster: Cluster, output: Path) -> None:
    if problems := support.unknown_systems(cluster):
        raise BadInput(*problems)
    to_build = cluster.spec.images.build if cluster.spec.images else {}
    for folder in (output / "ansible", *([output / "containers"] if to_build else [])):
        if folder.exists() and not (folder / _MARK).exists():
            message = "It exists, and hpcdeploy did not write it."
            raise BadInput(
                Problem("output", message, "Name another folder with -o.", file=str(folder))
            )
    remedy = "The tree leaves it out, and `apply` refuses the file."
    result.warn(problem._replace(remedy=remedy) for problem in support.unsupported(cluster))
    locked = locks.for_use(cluster, locks.names(cluster), listener.say)

    parts = desired_state(cluster, locked, cluster.hosts.values())
    images = {
        name: describe(cluster, name, locked[spec.environment]) for name, spec in to_build.items()
    }
    own = [download for image in images.values() for download in image.kit.local_files().values()]
    building.for_downloads(cluster, locked, [*downloads(parts), *own], listener)
    containers = {}
    for name, image in images.items():
        containers[f"{name}.def"] = image.definition().encode()
        containers |= {
            f"{name}/{path}": text.encode()
            for path, text in image.docker_context(cluster.spec.os).items()
        }
    effects.changing()
    _replace(output / "ansible", whole_tree(cluster, parts))
    _replace(output / "containers", Tree(containers, {}))
    for name, image in images.items():
        staging = output / "containers" / name / "staging"
        image.copy_own_files(staging)
        for download in image.kit.local_files().values():
            cache.fetch([download], lambda *_: None)
            shutil.copyfile(cache.path_of(download), staging / download.name)
    if cluster.spec.monitoring:
        (output / posixpath.basename(monitoring.TARGETS)).write_bytes(monitoring.targets(cluster))
        (output / "prometheus-rules.yml").write_bytes(prometheus.alert_rules(cluster))
        (output / "grafana-dashboard.json").write_bytes(prometheus.dashboard(cluster))
    for name in locked:
        copy = output / "locks" / f"{name}.conda-lock.yml"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copy(locks.lock_path(cluster, name), copy)


def _replace(folder: Path, tree: Tree) -> None:
    # Afresh, so that nothing of an earlier rendering stays behind.
    if (folder / _MARK).exists():
        shutil.rmtree(folder)
    if tree.files:
        mark = {_MARK: b"`hpcdeploy render` replaces this folder whole.\n"}
        Tree(mark | tree.files, tree.roles).write(folder)
