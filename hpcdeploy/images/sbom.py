"""A CycloneDX bill of materials, from the lock alone."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlencode

from hpcdeploy.envs.lockfile import Locked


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
        "version": entry.version,
        "purl": _purl(entry),
        "hashes": [{"alg": "SHA-256", "content": entry.hash.sha256}],
        "externalReferences": [{"type": "distribution", "url": entry.url}],
    }


def _purl(entry: Locked) -> str:
    if entry.manager == "pip":
        return f"pkg:pypi/{entry.name}@{quote(entry.version)}"
    channel, subdir = entry.url.split("/")[-3:-1]
    qualifiers = urlencode({"build": entry.build, "channel": channel, "subdir": subdir})
    return f"pkg:conda/{entry.name}@{quote(entry.version)}?{qualifiers}"
