"""A CycloneDX bill of materials. The lock gives most of it, and the built tree the rest."""

import json
import re
from collections.abc import Iterator, Sequence
from email.parser import HeaderParser
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from packaging.utils import canonicalize_name

from hpcdeploy.envs.lockfile import Locked

RPM_FORMAT = "%{NAME}\\t%{EVR}\\t%{ARCH}\\t%{LICENSE}\\n"


def sbom(name: str, base: str, packages: Sequence[Locked]) -> str:
    """Without the optional serial number and time, which would differ from build to build."""
    conda = {entry.name: _purl(entry) for entry in packages if entry.manager == "conda"}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": {"type": "container", "name": name}},
        "components": [
            {"type": "container", "name": base, "description": "The base"},
            *map(_component, packages),
        ],
        "dependencies": [
            {
                "ref": conda[entry.name],
                "dependsOn": [conda[other] for other in entry.dependencies if other in conda],
            }
            for entry in packages
            if entry.manager == "conda"
        ],
    }
    return json.dumps(document, indent=1) + "\n"


def _component(entry: Locked) -> dict[str, Any]:
    return {
        "type": "library",
        "bom-ref": _purl(entry),
        "name": entry.name,
        # A project's own may be known only to its build.
        **({"version": entry.version} if entry.version else {}),
        "purl": _purl(entry),
        "hashes": [{"alg": "SHA-256", "content": entry.hash.sha256}],
        "externalReferences": [{"type": "distribution", "url": entry.url}],
    }


def _purl(entry: Locked) -> str:
    if entry.manager == "pip":
        return f"pkg:pypi/{entry.name}@{quote(entry.version)}".removesuffix("@")
    channel, subdir = entry.url.split("/")[-3:-1]
    qualifiers = urlencode({"build": entry.build, "channel": channel, "subdir": subdir})
    return f"pkg:conda/{entry.name}@{quote(entry.version)}?{qualifiers}"


class Inventory(NamedTuple):
    """What only a built tree can tell."""

    # Of the environment's packages, by `pkg:TYPE/NAME`.
    licences: dict[str, str]
    # The components of the base.
    system: list[dict[str, Any]]


def completed(text: str, found: Inventory) -> str:
    """With licences, and with the base's packages."""
    document = json.loads(text)
    for component in document["components"]:
        kind = component.get("purl", "").partition("/")[0]
        if licence := found.licences.get(f"{kind}/{component['name']}"):
            component["licenses"] = [{"license": {"name": licence}}]
    document["components"] += found.system
    return json.dumps(document, indent=1) + "\n"


def inventory(root: Path, rpms: str) -> Inventory:
    """`rpms` is rpm's list, in RPM_FORMAT."""
    system = []
    release = _text(root, "usr/lib/os-release") or _text(root, "etc/os-release")
    vendor = [*re.findall(r'(?m)^ID="?([\w.-]+)', release), "linux"][0]
    rows = [("rpm", *line.split("\t")) for line in rpms.splitlines()]
    for kind, name, version, arch, licence in sorted([*rows, *_debs(root)]):
        purl = f"pkg:{kind}/{vendor}/{quote(name)}@{quote(version)}?arch={arch}"
        component = {
            "type": "library",
            "bom-ref": purl,
            "name": name,
            "version": version,
            "purl": purl,
        }
        system.append(
            component | ({"licenses": [{"license": {"name": licence}}]} if licence else {})
        )
    return Inventory(licences(root), system)


def _text(root: Path, name: str) -> str:
    """Empty for a link that leads out of the tree, to a file of this machine."""
    path = (root / name).resolve()
    is_inside = path.is_relative_to(root.resolve()) and path.is_file()
    return path.read_text("utf-8", "replace") if is_inside else ""


def licences(root: Path) -> dict[str, str]:
    found = {}
    prefix = root / "opt/env"
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_bytes())
        found[f"pkg:conda/{record['name']}"] = record.get("license") or ""
    for path in sorted(prefix.glob("lib/python3.*/site-packages/*.dist-info/METADATA")):
        fields = HeaderParser().parsestr(path.read_text("utf-8", "replace"))
        classified = [
            c.rpartition(" :: ")[2]
            for c in fields.get_all("Classifier", [])
            if c.startswith("License")
        ]
        licence = (
            fields["License-Expression"] or " AND ".join(classified) or fields["License"] or ""
        )
        name = canonicalize_name(fields["Name"] or "")
        found[f"pkg:pypi/{name}"] = licence.partition("\n")[0][:200]
    return found


def _debs(root: Path) -> Iterator[tuple[str, ...]]:
    for block in filter(str.strip, _text(root, "var/lib/dpkg/status").split("\n\n")):
        fields = HeaderParser().parsestr(block)
        if (fields["Status"] or "").endswith(" installed"):
            name = fields["Package"]
            named = re.findall(
                r"(?m)^License: *(\S.*)", _text(root, f"usr/share/doc/{name}/copyright")
            )
            licence = " AND ".join(sorted(set(named)))
            yield "deb", name, fields["Version"], fields["Architecture"], licence
