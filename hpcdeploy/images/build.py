"""Builds an image without root, so that one lock and one base give the same bytes on any machine.

The base is unpacked into a folder, and the definition's own script installs the packages inside it.
The locked mksquashfs then packs the folder straight into the SIF.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.request import getproxies

from hpcdeploy.agent import install_environment
from hpcdeploy.base import image_uri
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.envs import building, cache, local, lockfile
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.images import glibc, programs, sbom, sif, space, transfer
from hpcdeploy.images.image import SBOM, SCRIPTS, Image
from hpcdeploy.images.programs import Program
from hpcdeploy.images.site import registry
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress

_DELETERS = 16
_META = ".singularity.d"
_ISOLATED = (
    "--quiet",
    "exec",
    "--containall",
    "--no-privs",
    "--no-mount",
    "hostfs,bind-paths,cwd",
    "--pwd",
    "/",
)
# Apptainer would ask for every capability, and in a container root lacks some. Installs need these.
_AS_ROOT = ("--no-privs", "--add-caps", "CHOWN,DAC_OVERRIDE,FOWNER,FSETID,KILL,SETGID,SETUID")
_PACKING = (
    *(
        "-comp",
        "zstd",
        "-Xcompression-level",
        "3",
        "-mem",
        "256M",
        "-noappend",
        "-exit-on-error",
        "-quiet",
    ),
    *(
        "-mkfs-time",
        str(sif.TIME),
        "-all-time",
        str(sif.TIME),
        "-all-root",
        "-no-xattrs",
        "-no-hardlinks",
    ),
    # Modes and devices would otherwise tell whether root unpacked the base. Sticky folders stay
    # writable.
    *("-root-mode", "755", "-action", "chmod(a+rX,u+w,go-w,ug-s)@!perm(-a+t) && !type(l)"),
    *("-action", "exclude@type(c) || type(b) || type(p) || type(s)", "-percentage"),
)


@dataclass(frozen=True)
class Built:
    file: Path
    digest: str
    fresh: bool
    warnings: list[Problem]


def build(
    cluster: Cluster, image: Image, tools: Lock, file: Path, progress: Progress, https: bool = True
) -> Built:
    """Leaves `file` as it is if it was built from the same inputs, and as it was if the build
    fails.
    """
    inputs = f"1 {image.tag} {lockfile.digest(tools.package)}"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_name(f".{file.name}.built").open(
        "a+", encoding="ascii", errors="replace"
    ) as note:
        with contextlib.suppress(OSError):  # Lustre can be mounted without locks.
            fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        noted, _, digest = note.read().strip().rpartition(" ")
        if noted == inputs and file.is_file() and digest == cache.sha256(file):
            return Built(file, f"sha256:{digest}", False, [])
        partial = file.absolute().with_name(f".{file.name}.partial")
        try:
            partial.unlink(missing_ok=True)
            with _workplace(image, file) as work:
                warnings = _Build(cluster, image, tools, work, progress).run(partial, https)
            digest = cache.sha256(partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
            if not file.exists():
                Path(note.name).unlink(missing_ok=True)
        note.truncate(0)
        note.write(f"{inputs} {digest}\n")
    return Built(file, f"sha256:{digest}", True, warnings)


@contextlib.contextmanager
def _workplace(image: Image, file: Path) -> Iterator[Path]:
    parent = space.work_folder(image, file.parent)
    prefix = f".hpcdeploy-{hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:12]}-"
    # What a killed build of the same file left. No other is running, since the note is locked.
    for stale in parent.glob(f"{prefix}*"):
        shutil.rmtree(stale, ignore_errors=True)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as work:
        try:
            yield Path(work)
        finally:
            _empty(Path(work))


def _empty(folder: Path) -> None:
    """With many threads, since deleting what was just written mostly waits for the disk."""
    files = [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]

    def delete(share: list[str]) -> None:
        for file in share:
            with contextlib.suppress(OSError):
                os.unlink(file)

    with ThreadPoolExecutor(_DELETERS) as pool:
        pool.map(delete, [files[start : start + 500] for start in range(0, len(files), 500)])


class _Build:
    def __init__(
        self, cluster: Cluster, image: Image, tools: Lock, work: Path, progress: Progress
    ) -> None:
        self._cluster, self._image, self._progress, self._root = (
            cluster,
            image,
            progress,
            work / "root",
        )
        local.require_platform([image.target.platform])
        # What shapes the bytes is locked. Containers are run by the machine's own, which its
        # security rules may know.
        self._tools = programs.installed(tools, progress)
        self._runner = replace(
            programs.apptainer(progress, tools), variables={"APPTAINER_TMPDIR": str(work)}
        )

    def _locked(self, program: str) -> Program:
        return replace(self._runner, path=self._tools / program)

    def run(self, output: Path, https: bool) -> list[Problem]:
        self._progress.say(f"Unpacking the base of {self._image.name}, {self._image.base.argument}")
        self._unpack(https)
        warnings = self._check_glibc()
        # For slow steps that the next one does not have to wait for.
        with ThreadPoolExecutor(2) as aside:
            self._install(aside)
            used = (self._root / "opt/staging").rename(self._root.with_name("used"))
            aside.submit(shutil.rmtree, used, ignore_errors=True)
            parts = self._describe()
            self._progress.say("Testing and compressing")
            tested = aside.submit(self._test)
            self._pack(output, parts)
            self._progress.say(f"Tested: {tested.result()}")
        return warnings

    def _test(self) -> str:
        remedy = "Mend the environment's packages, or its recipe's smoke.py."
        return self._inside(["sh", "/opt/image/test.sh"], "The smoke test", remedy).splitlines()[-1]

    def _pack(self, output: Path, parts: list[sif.SifObject]) -> None:
        offset = ("-offset", str(sif.file_system_offset(parts)))
        processors = ("-processors", str(min(os.cpu_count() or 1, 16)))
        arguments: list[str | Path] = [self._root, output, *offset, *processors, *_PACKING]
        self._locked("mksquashfs").run(arguments, "Compressing", "Check the free space.")
        sif.write_front(output, parts, self._image.target.arch)

    def _inside(self, command: list[str], doing: str, remedy: str, writable: bool = False) -> str:
        # Relative, because a bind cannot name a path with a colon or a comma.
        mounts = ["--workdir", ".", *(["-B", "root/opt:/opt"] if writable else [])]
        runner = replace(self._runner, folder=self._root.parent)
        return runner.run([*_ISOLATED, *mounts, self._root, *command], doing, remedy)

    def _problem(self, code: str, message: str, remedy: str) -> Problem:
        return self._cluster.document.problem(
            ("images", "build", self._image.name, "base"), code, message, remedy
        )

    def _unpack(self, https: bool) -> None:
        base, place = self._image.base, registry(self._cluster)
        remedy = f"Check images.build.{self._image.name}.base, and that this machine can reach it."
        source, apptainer = Path(base.source), self._locked("apptainer")
        if base.bootstrap != "localimage":
            uri = image_uri.parse(base.argument)
            https &= not place or place.https_for(uri)
            apptainer = replace(apptainer, logs_in=not place or place.shares_host(uri))
            if base.bootstrap == "oras":
                source = self._root.with_name("base.sif")
                transfer.pull(apptainer, uri, source, https, place.key_for(uri) if place else None)
        if base.bootstrap == "docker" or source.is_dir():
            options = ["--sandbox", "--fix-perms", *([] if https else ["--no-https"])]
            apptainer.run(
                ["build", *options, self._root, base.argument], "Unpacking the base", remedy
            )
        elif offset := sif.find_file_system(source):
            # Apptainer would start a container for this, with privileges that root does not always
            # have.
            options = [
                "-offset",
                str(offset),
                "-no-xattrs",
                "-quiet",
                "-no-progress",
                "-excludes",
                "-dest",
            ]
            self._locked("unsquashfs").run(
                [*options, self._root, source, "dev/*"], "Unpacking the base", remedy
            )
        else:
            raise BadInput(
                self._problem("base", "The base is not a SIF with one squashfs partition.", remedy)
            )
        linked = [
            path
            for path in ("opt", "opt/image", _META, f"{_META}/env")
            if (self._root / path).is_symlink()
        ]
        if taken := linked or [
            path for path in ("opt/env", "opt/staging") if any(self._root.glob(f"{path}/*"))
        ]:
            raise BadInput(
                self._problem("base", f"The base has its own /{taken[0]}.", "Choose another base.")
            )

    def _check_glibc(self) -> list[Problem]:
        remedy = "Choose a base with bash and glibc, for the hosts' architecture."
        said = self._inside(["bash", "-c", "getconf GNU_LIBC_VERSION"], "Starting the base", remedy)
        if not (found := re.search(r"glibc ([0-9]+\.[0-9]+)", said)):
            raise Failure(
                self._problem("base", f"The base's glibc cannot be told: {said}.", remedy)
            )
        return glibc.check(self._cluster, self._image, found[1])

    def _install(self, aside: ThreadPoolExecutor) -> None:
        image, staging = self._image, self._root / "opt/staging"
        local.stage(self._root / "opt", image.files, {})
        cache.fetch([image.kit.installer], lambda *_: None)
        installer = aside.submit(
            install_environment.unpack_installer, cache.path_of(image.kit.installer), staging
        )
        building.build(image.kit, image.request, self._progress)
        downloads = image.kit.downloads[1:]
        cache.fetch_aloud(downloads, self._progress)
        self._step("system.sh", "Installing the system's packages", "packages")
        self._progress.say(f"Installing {len(downloads)} packages")
        local.stage(staging, {}, {d.name: cache.path_of(d) for d in downloads})
        installer.result()
        remedy = "Check the free space, and the environment's packages."
        self._inside(["bash", "/opt/staging/assemble.sh"], "Installing", remedy, writable=True)
        image.copy_own_files(staging)
        assert self._cluster.spec.images
        if self._cluster.spec.images.build[image.name].run:
            self._step("steps.sh", "Running the image's own steps", "run")
        else:
            self._step("steps.sh", "Copying the image's files", "files")

    def _step(self, script: str, doing: str, key: str) -> None:
        """With the whole tree writable. An ordinary user is root in a namespace of their own."""
        if script not in self._image.added.scripts:
            return
        self._progress.say(doing)
        proxies = cache.proxy_variables() | {f"{k}_proxy": v for k, v in getproxies().items()}
        variables = {f"APPTAINERENV_{name.lower()}": value for name, value in proxies.items()}
        runner = replace(
            self._runner,
            folder=self._root.parent,
            variables={**self._runner.variables, **variables},
        )
        options = ["--containall", "--no-home", "--no-mount", "hostfs,bind-paths,cwd", "--pwd", "/"]
        options += ["--workdir", ".", "--writable", *(["--fakeroot"] if os.getuid() else _AS_ROOT)]
        command = ["--quiet", "exec", *options, str(self._root), "bash", f"/opt/staging/{script}"]
        runner.run(command, doing, f"Check images.build.{self._image.name}.{key}.")

    def _describe(self) -> list[sif.SifObject]:
        """Write what `apptainer build` makes of a definition's sections, and give the copies that a
        SIF holds.
        """
        image, meta = self._image, self._root / _META
        rpms = ""
        if (self._root / "usr/bin/rpm").exists():
            listing = ["sh", "-c", f"rpm -qa --qf '{sbom.RPM_FORMAT}' > /opt/image/rpms"]
            self._inside(listing, "Listing the base's packages", "Check the base.", writable=True)
            rpms = (self._root / "opt/image/rpms").read_text("utf-8")
        bill = sbom.completed(image.files[SBOM], self._root, rpms)
        local.stage(self._root / "opt", {SBOM: bill}, {})
        scripts = {name: f"#!/bin/sh\n{line}\n" for name, line in SCRIPTS.items()}
        # Unpacking notes the day and the base's path in these.
        shutil.rmtree(meta / "bootstrap_history", ignore_errors=True)
        texts = {
            "Singularity": image.portable_definition,
            "labels.json": json.dumps(image.labels, indent=1),
        }
        executable = {"runscript": scripts["runscript"], "test": scripts["test"]}
        # After the base's own 90-environment.sh.
        environment = {"env/91-hpcdeploy.sh": scripts["environment"]}
        local.stage(meta, {**texts, **executable, **environment, "runscript.help": image.help}, {})
        for name in (*executable, *environment):
            (meta / name).chmod(0o755)
        # What `apptainer inspect` reads, without mounting anything.
        attributes = {"labels": image.labels, "helpfile": image.help, **executable}
        attributes["environment"] = {f"/{_META}/{name}": text for name, text in environment.items()}
        metadata = json.dumps({"data": {"attributes": attributes}, "type": "container"})
        return [
            sif.SifObject(sif.DEFINITION, "", image.portable_definition.encode()),
            sif.SifObject(sif.JSON, "inspect-metadata.json", metadata.encode()),
            sif.SifObject(sif.SBOM, Path(SBOM).name, bill.encode(), sif.CYCLONEDX_JSON),
        ]
