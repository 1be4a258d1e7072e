"""One description of an image, from which come its definition, its Dockerfile and its build."""

import base64
import hashlib
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hpcdeploy.envs import kernels, request, smoke
from hpcdeploy.envs.kit import Kit, kit, smoke_files
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.envs.request import Request, Target
from hpcdeploy.images import base, templates
from hpcdeploy.images.additions import Additions, additions
from hpcdeploy.images.base import Base
from hpcdeploy.images.sbom import sbom
from hpcdeploy.spec.cluster import Cluster

SCRIPTS = {
    "environment": ". /opt/image/activate.sh",
    "runscript": '[ $# -gt 0 ] || set -- bash; exec "$@"',
    "test": 'exec sh /opt/image/test.sh "$@"',
}
SBOM = "image/sbom.cdx.json"
_END = "HPCDEPLOY_END"
# What Apptainer's parser acts on even inside a here-document, and what would end that.
_PARSED = re.compile(
    rf"^\s*%|^bootstrap:|\{{\{{|\r|^{_END}$|^.{{10000}}", re.IGNORECASE | re.MULTILINE
)
# Apptainer reads no section of 64 KiB, and joins those of one name.
_SECTION_BYTES = 48_000


@dataclass(frozen=True)
class Image:
    name: str
    request: Request
    lock: Lock
    kit: Kit
    base: Base
    labels: dict[str, str]
    help: str
    # By path below /opt. Those in staging/ do not stay.
    files: dict[str, str]
    added: Additions

    @property
    def target(self) -> Target:
        return self.request.targets[0]

    @property
    def has_top(self) -> bool:
        """Whether it has more than its layer: the base, and the locked and the system's packages."""
        return "steps.sh" in self.added.scripts or self.kit.project is not None

    @property
    def layer_files(self) -> dict[str, str]:
        """Those of `files` that no edit of the project or of the image's own files changes."""
        of_the_top = (SBOM, "staging/steps.sh", "staging/downloads.txt")
        installing = self.kit.without_project.files()
        kept = {path: text for path, text in self.files.items() if path not in of_the_top}
        return kept | {f"staging/{name}": text for name, text in installing.items()}

    def definition(self, source: str | None = None) -> str:
        values = {
            "labels": self.labels,
            "help": self.help,
            "scripts": SCRIPTS,
            "name": self.name,
            "added": self.added.scripts,
            "has_own_files": bool(self.added.files or self.kit.local_files()),
            "bootstrap": self.base.bootstrap,
        }
        pieces = [
            piece for path, text in self.files.items() for piece in _embedded(f"opt/{path}", text)
        ]
        return templates.render(
            "apptainer.def", **values, source=source or self.base.source, pieces=pieces
        )

    @cached_property
    def portable_definition(self) -> str:
        """With a local base named by its content, not its path."""
        return self.definition(self.base.identity)

    @cached_property
    def tag(self) -> str:
        """The definition holds the lock, so this is a hash of both."""
        return hashlib.sha256(self.portable_definition.encode()).hexdigest()[:16]

    def copy_own_files(self, staging: Path) -> None:
        """Those of `files`, which keep their links and their right to execute."""
        for name, source in self.added.files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, staging / name, follow_symlinks=False)

    def docker_context(self, system: str | None) -> dict[str, str]:
        own = self.base.bootstrap == "docker"
        start = self.base.source if own else base.official(system)
        dockerfile = templates.render(
            "Dockerfile",
            name=self.name,
            base=start,
            own_base=own,
            labels=self.labels,
            added=self.added.scripts,
        )
        return {"Dockerfile": dockerfile, **self.files}


def describe(cluster: Cluster, name: str, lock: Lock) -> Image:
    assert cluster.spec.images
    environment = cluster.spec.images.build[name].environment
    wanted, start = request.request(cluster, environment), base.base(cluster, name)
    contents, tests = (
        kit(lock, wanted.targets[0].platform),
        smoke_files(smoke.programs(cluster, environment)),
    )
    versions = {entry.name: entry.version for entry in contents.packages}
    numbers = kernels.cuda_of(contents.conda, contents.wheels)
    cuda = kernels.dotted(numbers) if numbers else None
    # Apptainer takes {{ word }} for a build argument, and has no way to quote it.
    description = re.sub(r"\{(?=\{)", "{ ", request.description(cluster, environment))
    labels = {
        "org.opencontainers.image.title": name,
        "org.opencontainers.image.description": description,
        "org.opencontainers.image.base.name": start.identity,
        "hpcdeploy.packages": contents.version,
        "hpcdeploy.cuda": cuda or "none",
        "hpcdeploy.mpi": next(
            (f"{mpi} {versions[mpi]}" for mpi in request.MPIS if mpi in versions), "none"
        ),
    }
    shown = ", ".join(
        f"{n} {versions[n]}" for n in request.package_names(cluster, environment) if n in versions
    )
    help_text = templates.render(
        "help.txt", name=name, description=description, packages=shown, cuda=cuda
    )
    variables = request.default_variables(versions) | request.own_variables(cluster, environment)
    staged = {
        script: templates.read(script) for script in ("assemble.sh", "bytecode.py", "fetch.py")
    }
    own = contents.local_files()
    staged["downloads.txt"] = "".join(
        f"{d.sha256} {d.name} {'local:' if d.name in own else d.url}\n" for d in contents.downloads
    )
    added = additions(cluster, name)
    staged |= added.scripts
    files = {
        "image/activate.sh": templates.render("activate.sh", variables=variables),
        "image/test.sh": templates.render("test.sh", tests=tests),
        **{f"image/{file}": text for file, text in tests.items()},
        **{f"staging/{file}": text for file, text in (staged | contents.files()).items()},
        "image/env.conda-lock.yml": lock.text(),
        SBOM: sbom(name, start.identity, contents.packages),
    }
    return Image(name, wanted, lock, contents, start, labels, help_text, files, added)


def _embedded(path: str, text: str) -> Iterator[str]:
    """Shell commands that together write the text, whatever it holds."""
    program = "cat"
    if _PARSED.search(text) or (text and not text.endswith("\n")):
        program, text = "base64 -d", base64.encodebytes(text.encode()).decode()
    pieces, size = [""], 0
    for line in re.findall(".*\n", text):
        if (size := size + len(line.encode())) > _SECTION_BYTES:
            pieces.append("")
            size = len(line.encode())
        pieces[-1] += line
    for index, piece in enumerate(pieces):
        yield f"{program} {'>>' if index else '>'}{shlex.quote(path)} <<'{_END}'\n{piece}{_END}\n"
