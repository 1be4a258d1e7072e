"""The files beside slurm.conf: which are shipped, with all that they include."""

import glob
import posixpath
import re
from collections.abc import Iterator

from hpcdeploy.importers.slurm_agreement import check_gres, check_topology
from hpcdeploy.importers.slurm_includes import Reader
from hpcdeploy.importers.slurm_nodes import Nodes
from hpcdeploy.importers.slurm_settings import is_secret, still_read
from hpcdeploy.schedulers.slurm.syntax import Line
from hpcdeploy.spec.text import Place
from hpcdeploy.spec.values import NAME

# In Slurm's own syntax. They are shipped with their includes written out.
_PARSED = (
    "gres.conf",
    "topology.conf",
    "cgroup.conf",
    "acct_gather.conf",
    "burst_buffer.conf",
    "helpers.conf",
    "job_container.conf",
    "knl_generic.conf",
    "mpi.conf",
    "oci.conf",
)
_LUA = ("burst_buffer.lua", "cli_filter.lua", "job_submit.lua", "scrun.lua")
_YAML = ("namespace.yaml", "resources.yaml", "topology.yaml")
SIDE_FILES = (*_PARSED, "plugstack.conf", *_LUA, *_YAML)
_PASSWORD = re.compile(
    r"(pass|passwd|password|secret|token)\w*[\"']?\s*[=:](?!=)|://[^/\s]*@", re.IGNORECASE
)
_LUA_LOADS = re.compile(r"""\b(dofile|loadfile|require)\b\s*\(?\s*(?:["']([^"']+)["'])?""")
# Keys, in any of Slurm's files, that name a program or a file which a daemon needs.
_NEEDS_FILE = re.compile(
    r"\w*(prolog|epilog|prog|program|script)(slurmctld)?|helper|plugstackconfig", re.IGNORECASE
)


def read_side_files(reader: Reader, nodes: Nodes) -> None:
    site, parsed = reader.site, {}
    for name in SIDE_FILES:
        path = reader.beside(name)
        if (text := reader.files.read(path)) is None:
            continue
        if name in _PARSED:
            parsed[name] = lines = list(reader.lines(path, text))
            secret = any(is_secret(pair.key, pair.text) for line in lines for pair in line.pairs)
            _ship(reader, name, "".join(_current_lines(reader, name, lines)), secret)
        elif name == "plugstack.conf":
            text = "".join(_plugstack(reader, path, name, text, ()))
            _ship(reader, name, text, bool(_PASSWORD.search(text)))
        elif name in _LUA:
            _ship_lua(reader, name, text)
        else:
            _ship(reader, name, text, bool(_PASSWORD.search(text)))
    if not check_gres(reader, nodes, parsed.get("gres.conf")):
        site.files.pop("gres.conf", None)
    check_topology(reader, nodes, parsed.get("topology.conf", []))
    if reader.files.matching(glob.escape(path := reader.beside("slurmdbd.conf"))):
        remedy = (
            "Leave slurmdbd as it is, or set `scheduler.accounting` and list the file yourself."
        )
        place = Place(reader.files.label(path))
        site.drop(place, "slurmdbd.conf", "it holds the database's password", remedy)


def name_needed_file(reader: Reader, key: str, text: str, place: Place) -> None:
    """Says so if the setting names a file, which the import does not bring along."""
    if _NEEDS_FILE.fullmatch(key) and text and not is_secret(key, text):
        _stays(reader, f"{key}={text[:200]}", place)


def _stays(reader: Reader, what: str, place: Place) -> None:
    message = f"{what} is not shipped, so a new host would lack it."
    remedy = "Install it with the `packages` or `files` of `extras`."
    reader.site.warn(place, "not-shipped", message, remedy, what)


def _ship(reader: Reader, name: str, text: str, has_secret: bool) -> None:
    if has_secret:
        place = Place(reader.files.label(reader.beside(name)))
        remedy = "Add it to `scheduler.files` yourself, from a place outside version control."
        reader.site.drop(place, name, "it seems to hold a password", remedy)
    elif text.strip():
        reader.site.files[name] = text.replace("\r\n", "\n")


def _current_lines(reader: Reader, name: str, lines: list[Line]) -> Iterator[str]:
    for line in lines:
        for pair in line.pairs:
            name_needed_file(reader, *pair)
        if name != "cgroup.conf":
            yield f"{line.text}\n"
            continue
        kept = [pair for pair in line.pairs if still_read(reader, "cgroup", pair)]
        if kept == line.pairs:
            yield f"{line.text}\n"
        else:
            yield from (f'{pair.key}="{pair.text}"\n' for pair in kept)


def _plugstack(
    reader: Reader, path: str, site_path: str, text: str, within: tuple[str, ...]
) -> Iterator[str]:
    """Its lines, with includes written out. Here they are patterns, relative to their own file.

    `site_path` is where the file lies at the site, in full or from Slurm's folder.
    """
    within = (*within, posixpath.normpath(path))
    for number, line in enumerate(text.splitlines(), 1):
        place, words = Place(reader.files.label(path), number), line.partition("#")[0].split()
        if len(words) > 1 and words[0] == "include":
            pattern = posixpath.join(posixpath.dirname(site_path), words[1])
            yield from _plugstack_include(reader, pattern, place, within)
            continue
        if len(words) > 1:
            _stays(reader, f"The plugin {words[1][:200]}", place)
        yield f"{line}\n"


def _plugstack_include(
    reader: Reader, pattern: str, place: Place, within: tuple[str, ...]
) -> Iterator[str]:
    """What cannot be read stays an `include`, which the hosts that have the file still follow."""
    remedy = "Copy Slurm's folder with `cp -rL`, which follows links, and import that."
    is_pattern = glob.escape(pattern) != pattern
    found = (reader.files.matching(each) for each in reader.candidates(pattern, as_pattern=True))
    paths = next((paths for paths in found if paths or (is_pattern and paths is not None)), None)
    if paths is None:
        reader.site.drop(place, f"What {pattern[:200]} holds", "it is not there", remedy)
    if not paths:
        yield f"include {pattern}\n"
    for path in paths or ():
        site_path = posixpath.join(posixpath.dirname(pattern), posixpath.basename(path))
        if (text := reader.files.read(path)) is None:
            # Pyxis is installed as a link to /usr/share.
            reader.site.drop(place, f"What {site_path} holds", "it is a broken link", remedy)
            yield f"include {site_path}\n"
            continue
        reader.count_include(path, text, place, within)
        yield f"# From {site_path}\n"
        yield from _plugstack(reader, path, site_path, text, within)


def _ship_lua(reader: Reader, name: str, text: str) -> None:
    """With the files of Slurm's folder that it loads. Those elsewhere are named."""
    _ship(reader, name, text, bool(_PASSWORD.search(text)))
    if name not in reader.site.files:
        return
    label = reader.files.label(reader.beside(name))
    for number, line in enumerate(text.splitlines(), 1):
        place = Place(label, number)
        for function, argument in _LUA_LOADS.findall(line.partition("--")[0]):
            if function == "require" and not argument:
                continue
            file = f"{argument}.lua" if function == "require" else argument
            own = file.removeprefix("/etc/slurm/")
            if own in reader.site.files:
                continue
            is_beside = re.fullmatch(NAME, own) and own != "slurm.conf"
            if is_beside and (loaded := reader.files.read(reader.beside(own))) is not None:
                reader.count_include(own, loaded, place, ())
                _ship_lua(reader, own, loaded)
                continue
            _stays(reader, f"The Lua file {file[:200] or f'that {function} loads'}", place)
