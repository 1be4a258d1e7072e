"""Finds the packages that an environment pins under both conda and pip."""

import re
from contextlib import suppress

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from rattler import MatchSpec, VersionSpec
from rattler import Version as CondaVersion

from hpcdeploy.base.problems import Problem
from hpcdeploy.envs.readers.requirements import PipRequirement
from hpcdeploy.spec.text import Place

# conda's name, and PyPI's where it differs.
_ON_PYPI = {
    "pytorch": "torch",
    "brotli-python": "brotli",
    "matplotlib-base": "matplotlib",
    "msgpack-python": "msgpack",
    "py-opencv": "opencv-python",
    "py-xgboost": "xgboost",
    "pyarrow-core": "pyarrow",
    "pytables": "tables",
    "python-fastjsonschema": "fastjsonschema",
    "python-flatbuffers": "flatbuffers",
    "python-graphviz": "graphviz",
    "python-tzdata": "tzdata",
    "python-xxhash": "xxhash",
}
# Programs and C libraries under conda. PyPI has something else of the same name.
_NOT_PYTHON = re.compile(
    "blosc|brotli|clang|cmake|ffmpeg|flatbuffers|graphviz|hdf5|lmdb|lz4|ninja|nodejs|openbabel"
    "|pandoc|patchelf|python|snappy|sox|swig|tbb|tk|tzdata|wget|xxhash|zstd"
    "|(lib|mkl|intel-|cuda|redis).*"
)


def pypi_name(conda_name: str) -> str:
    return canonicalize_name(_ON_PYPI.get(conda_name, conda_name))


def is_same_package(conda: MatchSpec, pip: PipRequirement) -> bool:
    name = conda.name.normalized
    if pypi_name(name) != pip.name:
        return False
    # An export has build strings, and those of Python's packages say `py`.
    if conda.build and "*" not in conda.build:
        return "py" in conda.build
    return not _NOT_PYTHON.fullmatch(name)


def problem(conda_spec: str, conda_place: Place, pip: PipRequirement) -> Problem | None:
    """An error if no version suits both lines, and a warning if one may."""
    conda = MatchSpec(conda_spec)
    if not is_same_package(conda, pip) or conda.version in (None, "*"):
        return None
    wanted = Requirement(pip.text)
    if not wanted.specifier:
        return None
    other = f"line {conda_place.line}" if conda_place.file == pip.place.file else str(conda_place)
    remedy = "An environment holds one version of a package. Remove one of the two lines."
    # With a marker, pip's line may not apply at all.
    if wanted.marker or _overlap(str(conda.version), wanted.specifier):
        message = f"pip's {pip.text!r} is also pinned under conda, as {conda_spec!r} on {other}."
        return pip.place.problem("conflict", message, remedy, "warning")
    message = f"pip's {pip.text!r} conflicts with conda's {conda_spec!r} on {other}."
    return pip.place.problem("conflict", message, remedy)


def _overlap(conda: str, pip: SpecifierSet) -> bool:
    """Two ranges that overlap share one of their bounds, or a version just above one."""
    bounds = ["0", *re.findall(r"[0-9][0-9a-z.!+]*(?<!\.)", f"{conda} {pip}")]
    for bound in bounds:
        with suppress(InvalidVersion):
            version = Version(bound)
            for candidate in (bound, version.public, f"{version.base_version}.0.0.1"):
                if pip.contains(candidate, prereleases=True) and VersionSpec(conda).matches(
                    CondaVersion(candidate)
                ):
                    return True
    return False
