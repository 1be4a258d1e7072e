"""What an environment asks of the solver. All of it comes from the cluster file, none from the machine at hand."""

from dataclasses import dataclass
from pathlib import Path

from rattler import BuildString, GenericVirtualPackage, MatchSpec, PackageName, Version
from rattler.exceptions import InvalidMatchSpecError

from hpcdeploy import catalog
from hpcdeploy.catalog import recipes
from hpcdeploy.problems import BadInput
from hpcdeploy.spec import cuda
from hpcdeploy.spec.cluster import Cluster, groups_of

PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# For hosts whose system is not declared: the oldest that conda-forge's CUDA packages are built for.
_OLDEST_GLIBC = "2.28"


@dataclass(frozen=True)
class Target:
    arch: str
    glibc: str
    # Major versions to try, newest first. None of them for the CPU.
    cuda_families: tuple[int, ...]
    specs: tuple[str, ...]

    @property
    def platform(self) -> str:
        return PLATFORMS[self.arch]

    def virtual_packages(self, cuda_family: int | None) -> list[GenericVirtualPackage]:
        rows = [("__unix", "0", "0"), ("__linux", "5.10", "0"), ("__glibc", self.glibc, "0")]
        # A driver that runs one toolkit of a major version runs them all.
        rows += [("__archspec", "1", self.arch), *([("__cuda", f"{cuda_family}.99", "0")] if cuda_family else [])]
        return [GenericVirtualPackage(PackageName(n), Version(v), BuildString(b)) for n, v, b in rows]


@dataclass(frozen=True)
class Request:
    name: str
    channels: tuple[str, ...]
    targets: tuple[Target, ...]


def request(cluster: Cluster, name: str) -> Request:
    env = cluster.spec.environments[name]
    _refuse_bad_packages(cluster, name)
    groups = groups_of(cluster.environment_hosts(name))
    for_cuda = env.cuda != "none" and bool(env.cuda or any(group.spec.gpus for group in groups))
    recipe = recipes.recipe(env.recipe) if env.recipe else None
    specs = [*(recipe.cuda if for_cuda else recipe.cpu), *recipe.packages] if recipe else []
    families: list[int] = []
    if for_cuda and env.cuda:
        families, specs = [catalog.version(env.cuda)[0]], [f"cuda-version {env.cuda}.*", *specs]
    elif for_cuda:
        families = cuda.usable_families(cluster, groups)
    if first := max((gpu.first_cuda for _, gpu in cuda.known_gpus(groups) if for_cuda), default=None):
        specs.append(f"cuda-version >={'.'.join(map(str, first))}")

    systems = [(group.arch, group.declared_system) for group in groups]
    systems = systems or [(cluster.spec.arch, catalog.systems().get(cluster.spec.os or ""))]
    targets = []
    for arch in sorted({arch for arch, _ in systems}):
        glibcs = [system.glibc if system else _OLDEST_GLIBC for other, system in systems if other == arch]
        targets.append(Target(arch, min(glibcs, key=catalog.version), tuple(families), (*specs, *env.packages)))
    return Request(name, tuple(_channel(cluster, c) for c in cluster.spec.software.channels), tuple(targets))


def _channel(cluster: Cluster, channel: str) -> str:
    is_path = channel.startswith(("/", "./", "../", "~"))
    return Path(cluster.local_path(channel)).resolve().as_uri() if is_path else channel


def _refuse_bad_packages(cluster: Cluster, name: str) -> None:
    problems = []
    for index, package in enumerate(cluster.spec.environments[name].packages):
        path = ("environments", name, "packages", index)
        try:
            if MatchSpec(package).channel is None:
                continue
            message, remedy = f"{package!r} names a channel or a URL.", "List channels under `software.channels`."
        except InvalidMatchSpecError as error:
            message, remedy = f"{package!r} is not a conda package: {error}.", "Write it as `numpy` or `numpy>=2`."
        problems.append(cluster.document.problem(path, "invalid", message, remedy))
    if problems:
        raise BadInput(*problems)


def package_name(spec: str) -> str:
    return str(MatchSpec(spec).name.normalized)


def package_names(cluster: Cluster, name: str) -> list[str]:
    """The packages that the environment asks for by name."""
    return sorted({package_name(spec) for target in request(cluster, name).targets for spec in target.specs})
