"""Runs uv's resolver, with this machine's mirrors, proxies and cache."""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version
from uv import find_uv_bin

from hpcdeploy.envs import cache
from hpcdeploy.envs.readers.requirements import GitPin, Pip
from hpcdeploy.envs.request import OLDEST_MACOS

_PLACES = ("--index-url", "--extra-index-url", "--find-links", "--no-index")
# An entry of pylock.toml.
Resolved = dict[str, Any]


class Unresolved(Exception):
    """The text is uv's."""


class NotCached(Exception):
    """With --offline, uv passed over something that it would have fetched."""


class Release(NamedTuple):
    version: str
    has_wheels: bool


@dataclass(frozen=True)
class Question:
    """What one resolution is asked."""

    lines: Sequence[str]
    flags: Sequence[str]
    project: Path | None = None
    constraints: Sequence[str] = ()
    # By name, the versions of packages that are there already, with all that they need.
    provided: Mapping[str, str] = field(default_factory=dict)
    # Likewise, but uv may choose another version.
    offered: Mapping[str, str] = field(default_factory=dict)
    # Names and versions.
    preferred: Sequence[tuple[str, str]] = ()
    commits: Sequence[GitPin] = ()
    # The one that reads the metadata of source archives.
    python: Path = Path(sys.executable)


def mirrors() -> dict[str, str]:
    listed = cache.settings().mirrors.items()
    return {f"{url.rstrip('/')}/": f"{to[0].rstrip('/')}/" for url, to in listed if to}


def moved(url: str, places: Mapping[str, str]) -> str:
    start = max((start for start in places if f"{url}/".startswith(start)), key=len, default=None)
    return places[start] + url[len(start) :] if start else url


def index_flags(pip: Pip) -> list[str]:
    places = mirrors()
    # Only under this name does it outrank UV_DEFAULT_INDEX.
    names = {"--index-url": "--default-index"}
    return [
        f"{names.get(option.flag, option.flag)}={moved(option.value, places)}"
        if option.value
        else option.flag
        for option in pip.options
        if option.flag in _PLACES
    ]


def run(arguments: Sequence[str | Path], folder: Path) -> subprocess.CompletedProcess[str]:
    options = ["--no-python-downloads", "--system-certs", "--no-progress", "--color=never"]
    variables = {
        "UV_NO_WRAP": "1",
        # Only its log tells that a release was passed over for want of the network.
        "RUST_LOG": "uv_resolver=warn" if "--offline" in arguments else "off",
        "GIT_TERMINAL_PROMPT": "0",
        "MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS,
    }
    return subprocess.run(
        [find_uv_bin(), *arguments, *options, f"--cache-dir={cache.folder() / 'uv'}"],
        cwd=folder,
        env=os.environ | cache.proxy_variables() | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def newest(
    lines: Sequence[str], flags: Sequence[str], constraints: Sequence[str] = ()
) -> dict[str, Release]:
    """Of each line, whatever its Python and its dependencies. Only the indexes' lists are read."""
    anywhere = ["--no-deps", "--universal", "--python-version=3.9", *flags]
    found = resolve(Question(lines, anywhere, constraints=constraints)) if lines else []
    return {
        package["name"]: Release(package["version"], "wheels" in package)
        for package in sorted(found, key=lambda package: Version(package["version"]))
    }


def resolve(question: Question) -> list[Resolved]:
    """uv sees each provided package as an empty wheel of that version.

    It therefore never goes after PyPI's own build of one, nor after the CUDA wheels that such a
    build would bring.
    """
    stand_ins = set(question.provided)
    while True:
        with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as name:
            found, said = _compile(Path(name), question, stand_ins)
        # Only the real package knows what its extras need.
        with_extras = set(re.findall(r"package `([\w.-]+)[^`]*` does not have an extra", said))
        if stand_ins.isdisjoint(with_extras):
            return [package for package in found if package["name"] not in question.provided]
        stand_ins -= with_extras


def resolve_again(question: Question) -> list[Resolved]:
    """From the pages that uv has just read. Many mirrors have it read them all again each time."""
    try:
        return resolve(replace(question, flags=[*question.flags, "--offline"]))
    except NotCached:
        return resolve(question)


def _compile(folder: Path, question: Question, stand_ins: set[str]) -> tuple[list[Resolved], str]:
    pins = [
        _stand_in(folder, name, version) if name in stand_ins else f"{name}=={version}"
        for name, version in question.provided.items()
    ]
    (folder / "wanted.txt").write_text("\n".join(question.lines), "utf-8")
    (folder / "pins.txt").write_text("\n".join([*pins, *question.constraints]), "utf-8")
    output = folder / "pylock.toml"
    output.write_text(_preferences(question), "utf-8")
    inputs = ["wanted.txt", *([str(question.project)] if question.project else [])]
    options = ["--constraints=pins.txt", f"--output-file={output.name}", "--generate-hashes"]
    if question.offered:
        (folder / "offered").mkdir()
        options.append("--find-links=offered")
        for name, version in question.offered.items():
            _stand_in(folder / "offered", name, version)
    done = run(
        ["pip", "compile", *inputs, *options, f"--python={question.python}", *question.flags],
        folder,
    )
    if "--offline" in question.flags and re.search("WARN|cache|[Nn]etwork", done.stderr):
        raise NotCached
    if done.returncode:
        said = re.sub(
            r"(?m)^warning: (The requested Python|Requirements file).*\n", "", done.stderr
        )
        said = re.sub(rf" @ {re.escape(folder.as_uri())}/[\w.]+-([^-]+)-\S+\.whl", r"==\1", said)
        raise Unresolved(cache.without_credentials(said).strip())
    packages = tomllib.loads(output.read_text("utf-8")).get("packages", [])
    for package in packages:
        for file in (
            *package.get("wheels", ()),
            *map(package.get, ("sdist", "archive", "directory")),
        ):
            if file and "path" in file:
                file["url"] = Path(os.path.abspath(folder / file["path"])).as_uri()
    return packages, done.stderr


def _preferences(question: Question) -> str:
    """uv prefers what it finds in its output file."""
    text = json.dumps
    entries = [
        f"name = {text(name)}\nversion = {text(version)}"
        for name, version in (*question.preferred, *question.offered.items())
    ]
    for pin in question.commits:
        revision = f", requested-revision = {text(pin.revision)}" if pin.revision else ""
        entries.append(
            f'name = {text(pin.name)}\nvcs = {{type = "git", url = {text(pin.repository)}, '
            f"commit-id = {text(pin.commit)}{revision}}}"
        )
    listed = "".join(f"[[packages]]\n{entry}\n" for entry in entries) or "packages = []\n"
    return f'lock-version = "1.0"\ncreated-by = "uv"\n{listed}'


def _stand_in(folder: Path, name: str, version: str) -> str:
    stem = f"{name.replace('-', '_')}-{version}"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{stem}.dist-info/{file}", text)
    return f"{name} @ {path.as_uri()}"
