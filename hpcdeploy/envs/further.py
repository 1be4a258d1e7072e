"""What is asked of conda for a platform that only `platforms` names, such as a laptop's."""

from collections.abc import Mapping
from dataclasses import replace

from rattler import MatchSpec

from hpcdeploy.envs import audit, releases
from hpcdeploy.envs.conda import CondaSolver, Terms
from hpcdeploy.envs.readers.double_pins import pypi_name
from hpcdeploy.envs.request import Request, package_name


def without_what_it_lacks(
    request: Request, conda: CondaSolver, terms: Terms
) -> tuple[Terms, dict[str, str | None]]:
    """Also gives each spec that the channels lack there, with pip's line that stands in for it.

    Of a recipe, only the framework gets one.
    """
    if conda.is_solvable(terms):
        return terms, {}
    specs: list[str] = []
    replaced: dict[str, str | None] = {}
    for spec in sorted(terms.specs, key=lambda spec: package_name(spec) not in ("python", "pip")):
        name = package_name(spec)
        if name == "python" or conda.is_solvable(replace(terms, specs=(*specs, spec))):
            specs.append(spec)
        elif request.is_from_recipe(spec) and name not in audit.FRAMEWORKS:
            replaced[spec] = None
        else:
            replaced[spec] = pypi_name(name) + _pip_versions(spec)
    if any(replaced.values()):
        specs += [name for name in ("python", "pip") if name not in map(package_name, specs)]
    return replace(terms, specs=tuple(specs)), replaced


def following(conda: CondaSolver, terms: Terms, of_hosts: Mapping[str, str]) -> Terms:
    """With the versions of the hosts, as far as the platform has them."""
    for name in dict.fromkeys(["python", *map(package_name, terms.specs)]):
        if version := of_hosts.get(name):
            exact = f"{releases.minor(version)}.*" if name == "python" else f"=={version}"
            if conda.is_solvable(same := terms.bound(f"{name} {exact}")):
                terms = same
    return terms


def _pip_versions(spec: str) -> str:
    """A conda spec's versions as pip writes them, where that is simple."""
    given = str(MatchSpec(spec).version or "*")
    if given == "*" or "|" in given:
        return ""
    return ",".join(part if part[0] in "<>=!~" else f"=={part}" for part in given.split(","))
