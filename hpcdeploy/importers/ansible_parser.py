"""Has Ansible's own INI and YAML plugins read an inventory, within the limits.

No other plugin is loaded.
"""

import contextlib
import io
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hpcdeploy.base.hostlist import MAX_HOSTS, MAX_NAMES
from hpcdeploy.base.problems import BadInput
from hpcdeploy.importers.site import Site
from hpcdeploy.spec.document import Document, KeyPath
from hpcdeploy.spec.text import MAX_DEPTH, Place, read_text

TAGS = ("!vault", "!vault-encrypted", "!unsafe")
YAML_ENDINGS = (".yml", ".yaml", ".json")
_SNAPSHOT = (
    "Save what it gives with `ansible-inventory -i SOURCE --list --yaml > hosts.yml`, "
    "and import that."
)


class Group(NamedTuple):
    # With those of its children.
    hosts: frozenset[str]
    children: tuple[str, ...]
    variables: dict[str, Any]


class Host(NamedTuple):
    # In the order in which their variables apply: the last one wins.
    groups: tuple[str, ...]
    variables: dict[str, Any]
    place: Place


class Inventory(NamedTuple):
    groups: dict[str, Group]
    hosts: dict[str, Host]


def parse(paths: list[Path], site: Site) -> Inventory:
    # Ansible prints its warnings, and they may quote a password.
    with _own_configuration(), contextlib.redirect_stderr(io.StringIO()):
        parser = _Parser(site)
        for path in paths:
            parser.read(path)
        return parser.result()


@contextlib.contextmanager
def _own_configuration() -> Iterator[None]:
    """On import Ansible reads ./ansible.cfg, opens the log that it names and makes a folder in the
    home.
    """
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ansible.cfg").touch()
        os.environ.update(ANSIBLE_CONFIG=f"{folder}/ansible.cfg", ANSIBLE_LOCAL_TEMP=folder)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


class _Parser:
    """Stands in for the plugins' display, and watches each host pattern and child group go by."""

    def __init__(self, site: Site) -> None:
        from ansible.inventory.data import InventoryData

        self._site = site
        self._data = InventoryData()
        self._add_child, self._data.add_child = self._data.add_child, self._add_child_within_limits
        self._places: dict[str, Place] = {}
        self._names = 0
        self._path, self._text = Path(), ""
        self._plugin: Any = None
        self._document: Document | None = None
        self._keys: KeyPath = ()

    def read(self, path: Path) -> None:
        from ansible.plugins.inventory import ini, yaml

        self._path, self._text = path, read_text(path)
        self._document, self._keys = self._as_yaml(), ()
        self._plugin = plugin = (yaml if self._document else ini).InventoryModule()
        self._expand, plugin._expand_hostpattern = (
            plugin._expand_hostpattern,
            self._expand_within_limits,
        )
        plugin.inventory, plugin.display = self._data, self
        try:
            if self._document:
                self._site.problems += [
                    problem._replace(severity="warning") for problem in self._document.problems
                ]
                self._parse_group, plugin._parse_group = (
                    plugin._parse_group,
                    self._parse_located_group,
                )
                for name, group in self._document.data.items():
                    plugin._parse_group(name, group)
            else:
                # Not `parse`, which would read the file again and forget the line of an error.
                plugin._origin = ini.Origin(path=str(path.absolute()), line_num=0)
                plugin._parse(re.split(r"\r\n?|\n", self._text))
        except BadInput:
            raise
        except Exception as error:
            raise self._refusal(error) from None

    def _as_yaml(self) -> Document | None:
        place = Place(str(self._path), 1)
        if self._text.startswith("#!"):
            raise BadInput(
                place.problem("dynamic", "This is a script, and `init` runs none.", _SNAPSHOT)
            )
        if self._text.startswith("$ANSIBLE_VAULT"):
            raise BadInput(
                place.problem(
                    "invalid", "The file is encrypted.", "Import what `ansible-vault view` gives."
                )
            )
        if self._path.suffix.lower() == ".toml":
            raise BadInput(place.problem("invalid", "TOML inventories are not read.", _SNAPSHOT))
        # No INI inventory can start with `---`, `{` or `all:`.
        first = re.search(r"^[ \t]*[^#;\s].*", self._text, re.MULTILINE)
        if self._path.suffix.lower() not in YAML_ENDINGS and not (
            first and re.match(r"\s*(---|\{|[\w.-]+:(\s|$))", first[0])
        ):
            return None
        document = Document(self._path, self._text, TAGS)
        if not isinstance(document.data, dict):
            remedy = "Start it with a group, as `all:`, and put `hosts:` below that."
            raise BadInput(document.problem((), "invalid", "This is not a YAML inventory.", remedy))
        if isinstance(document.data.get("plugin"), str):
            message = "This configures a plugin, and `init` runs none."
            raise BadInput(document.problem(("plugin",), "dynamic", message, _SNAPSHOT))
        return document

    def _place(self, *keys: str) -> Place:
        if self._document:
            return self._document.place((*self._keys, *keys))
        return Place(str(self._path), self._plugin._origin.line_num)

    def _refusal(self, error: Exception) -> BadInput:
        # The rest quotes the line, which may hold a password.
        said = re.split(r",? (?:and )?got:|(?<=definition) '|\n", str(error))[0][:200].rstrip(".: ")
        return BadInput(
            self._place().problem(
                "syntax", f"Ansible cannot read this: {said}.", "Correct the line."
            )
        )

    def _parse_located_group(self, name: str, group: Any) -> Any:
        outer, self._keys = self._keys, (*self._keys, "children", name) if self._keys else (name,)
        result = self._parse_group(name, group)
        self._keys = outer
        return result

    def _expand_within_limits(self, pattern: str) -> tuple[list[str], int | None]:
        place = self._place("hosts", pattern)
        if "=" in pattern:
            message = (
                f"The variable {pattern.partition('=')[0][:80]} stands where a host is expected."
            )
            raise BadInput(
                place.problem(
                    "syntax", message, "Put it after a host, or in a [GROUP:vars] section."
                )
            )
        count = math.prod(map(_span, re.findall(r"\[([^\[\]]*)\]", pattern)[:MAX_DEPTH]))
        self._names += count
        if count > MAX_HOSTS or self._names > MAX_NAMES or len(pattern) > 255:
            raise self._too_many(place)
        names, port = self._expand(pattern)
        for name in names:
            self._places.setdefault(name, place)
        if len(self._places) > MAX_HOSTS:
            raise self._too_many(place)
        return names, port

    def _too_many(self, place: Place) -> BadInput:
        message = f"The inventory names more than {MAX_HOSTS:,} hosts, or a name is too long."
        return BadInput(place.problem("limit", message, "Check the range."))

    def _add_child_within_limits(self, group: str, child: str) -> bool:
        added: bool = self._add_child(group, child)
        below = (
            self._data.groups[child].get_descendants(include_self=True)
            if child in self._data.groups
            else ()
        )
        if group != "all" and any(inner.depth >= MAX_DEPTH for inner in below):
            message = f"Groups nest more than {MAX_DEPTH} deep."
            raise BadInput(self._place().problem("limit", message, "Check the `children`."))
        return added

    def warning(self, message: str) -> None:
        self._site.warn(
            self._place(),
            "not-carried",
            f"Ansible says: {message[:200]}.",
            "Check the indentation.",
        )

    def vvv(self, _message: str) -> None:
        pass

    def result(self) -> Inventory:
        from ansible.inventory.helpers import sort_groups

        self._data.reconcile_inventory()
        groups = {
            str(name): Group(
                frozenset(str(host.name) for host in group.get_hosts()),
                tuple(str(child.name) for child in group.child_groups),
                dict(group.vars),
            )
            for name, group in self._data.groups.items()
        }
        hosts = {
            str(name): Host(
                tuple(str(group.name) for group in sort_groups(host.get_groups())),
                {
                    key: value
                    for key, value in host.vars.items()
                    if key not in ("inventory_file", "inventory_dir")
                },
                self._places[name],
            )
            for name, host in self._data.hosts.items()
        }
        return Inventory(groups, hosts)


def _span(text: str) -> int:
    """At least as many as Ansible makes of `first:last[:step]`."""
    first, last, step, *_ = (*text.split(":"), "", "")
    try:
        return max(len(range(int(first or 0), int(last) + 1, int(step or 1))), 1)
    except OverflowError:
        return MAX_HOSTS + 1
    except ValueError:
        return (
            abs(ord(last.swapcase()) - ord(first.swapcase())) + 1
            if len(first) == len(last) == 1
            else 1
        )
