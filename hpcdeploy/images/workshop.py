"""A build's work folder: the tree of the image, and the programs that run in it and pack it."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from urllib.request import getproxies

from hpcdeploy.base.problems import Failure
from hpcdeploy.envs import cache
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.images import programs, sif
from hpcdeploy.images.programs import Program
from hpcdeploy.state.progress import Progress

_Listing = tuple[str, list[str], list[str]]
_DELETERS = 16
_ISOLATED = ("--containall", "--no-mount", "hostfs,bind-paths,cwd", "--pwd", "/", "--workdir", ".")
# Apptainer would ask for every capability, and in a container root lacks some. Installs need these.
_AS_ROOT = ("--no-privs", "--add-caps", "CHOWN,DAC_OVERRIDE,FOWNER,FSETID,KILL,SETGID,SETUID")
PACKING = (
    *("-comp", "zstd", "-Xcompression-level", "3", "-mem", "256M"),
    *("-noappend", "-exit-on-error", "-quiet", "-percentage"),
    *("-mkfs-time", str(sif.TIME), "-all-time", str(sif.TIME)),
    *("-all-root", "-no-xattrs", "-no-hardlinks"),
    # Modes and devices would otherwise tell whether root unpacked the base. Sticky folders stay
    # writable.
    *("-root-mode", "755", "-action", "chmod(a+rX,u+w,go-w,ug-s)@!perm(-a+t) && !type(l)"),
    *("-action", "exclude@type(c) || type(b) || type(p) || type(s)"),
)


class Workshop:
    def __init__(self, folder: Path, tools: Lock, progress: Progress) -> None:
        self.folder = folder
        self.root = folder / "root"
        # What containers see as /tmp.
        self.shared = folder / "tmp"
        # For slow steps that the next one does not have to wait for.
        self.aside = ThreadPoolExecutor(4)
        self._has_mounted = False
        # What shapes the bytes is locked. Containers are run by the machine's own, which its
        # security rules may know.
        self._tools = programs.installed(tools, progress)
        self._runner = replace(
            programs.apptainer(progress, tools), variables={"APPTAINER_TMPDIR": str(folder)}
        )

    def locked(self, program: str) -> Program:
        return replace(self._runner, path=self._tools / program)

    def inside(
        self,
        command: Sequence[str],
        doing: str,
        remedy: str,
        *,
        image: Path | None = None,
        writes_opt: bool = False,
    ) -> str:
        """In the tree, or else in a packed image."""
        # Relative, because a bind cannot name a path with a colon or a comma.
        options = [*_ISOLATED, "--no-privs", *(["-B", "root/opt:/opt"] if writes_opt else [])]
        if image:
            # Root would get a loop device, which waits until the file is on the disk.
            options.append("--userns")
        runner = replace(self._runner, folder=self.folder)
        return runner.run(
            ["--quiet", "exec", *options, image or self.root, *command], doing, remedy
        )

    def can_mount(self, image: Path) -> bool:
        """That takes /dev/fuse, which a CI job may lack."""
        if not self._has_mounted:
            with contextlib.suppress(Failure):
                self.inside(["true"], "Mounting", "", image=image)
                self._has_mounted = True
        return self._has_mounted

    def change(self, command: Sequence[str], doing: str, remedy: str) -> None:
        """With the whole tree writable. An ordinary user is root in a namespace of their own."""
        proxies = cache.proxy_variables() | {f"{k}_proxy": v for k, v in getproxies().items()}
        variables = {f"APPTAINERENV_{name.lower()}": value for name, value in proxies.items()}
        runner = replace(
            self._runner, folder=self.folder, variables={**self._runner.variables, **variables}
        )
        privileges = ["--fakeroot"] if os.getuid() else _AS_ROOT
        options = [*_ISOLATED, "--no-home", "--writable", *privileges]
        runner.run(["--quiet", "exec", *options, self.root, *command], doing, remedy)

    def pack(self, folder: Path, output: Path, *options: str) -> None:
        processors = ("-processors", str(min(os.cpu_count() or 1, 16)))
        self.locked("mksquashfs").run(
            [folder, output, *processors, *PACKING, *options],
            "Compressing",
            "Check the free space.",
        )

    def unpack(self, image: Path, into: Path, doing: str, remedy: str, offset: int = 0) -> None:
        """Apptainer would start a container for this, with privileges that root may lack."""
        into.parent.mkdir(exist_ok=True)
        options = ["-offset", str(offset), "-no-xattrs", "-quiet", "-no-progress", "-excludes"]
        self.locked("unsquashfs").run([*options, "-dest", into, image, "dev/*"], doing, remedy)

    def discard(self, folder: Path) -> None:
        """Its name is free at once."""
        moved = folder.rename(Path(tempfile.mkdtemp(dir=self.folder), "old"))
        self.aside.submit(_empty, moved)


@contextlib.contextmanager
def opened(parent: Path, output: Path, tools: Lock, progress: Progress) -> Iterator[Workshop]:
    """The caller sees to it that no other build of `output` is running."""
    prefix = f".hpcdeploy-{hashlib.sha256(os.fsencode(output.resolve())).hexdigest()[:12]}-"
    # What a killed build of the same file left.
    for stale in parent.glob(f"{prefix}*"):
        shutil.rmtree(stale, ignore_errors=True)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as work:
        shop = Workshop(Path(work), tools, progress)
        try:
            with shop.aside:
                yield shop
        finally:
            _empty(shop.folder)


def _empty(folder: Path) -> None:
    """With many threads, since deleting what was just written mostly waits for the disk."""

    def delete(place: _Listing) -> None:
        top, folders, files = place
        # The folders that are still there are links.
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(top, name))
        with contextlib.suppress(OSError):
            os.rmdir(top)

    by_depth: dict[int, list[_Listing]] = {}
    for place in os.walk(folder):
        by_depth.setdefault(place[0].count("/"), []).append(place)
    with ThreadPoolExecutor(_DELETERS) as pool:
        for depth in sorted(by_depth, reverse=True):
            list(pool.map(delete, by_depth[depth]))
