"""The steps of one build.

An image with `files`, `run` or the project's code is made of a layer, which is cached, and a top.
Which steps are taken never depends on the cache, only where the layer comes from. So the bytes do
not depend on the cache either.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from hpcdeploy.base.problems import Problem
from hpcdeploy.envs import building, cache, local, lockfile, smoke
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.envs.readers import recipe
from hpcdeploy.images import description, glibc, layers, sbom, sif, squashfs, top, workshop
from hpcdeploy.images.assembly import Assembly
from hpcdeploy.images.image import Image
from hpcdeploy.images.layers import Layer
from hpcdeploy.images.workshop import Workshop
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress

# Raise it when the same inputs give other bytes.
FORMAT = 2
_SPACE = "Check the free space."
_SMOKE_TEST = ("sh", "/opt/image/test.sh")


class Making:
    def __init__(
        self,
        cluster: Cluster,
        image: Image,
        tools: Lock,
        shop: Workshop,
        progress: Progress,
        https: bool,
    ) -> None:
        self._cluster = cluster
        self._image = image
        self._tools = tools
        self._shop = shop
        self._progress = progress
        self._assembly = Assembly(cluster, image, shop, progress, https)
        self._top = shop.folder / "top"
        self._project = shop.shared / "project"
        self._is_apart = top.is_apart(image.added)
        # A site's own smoke test may use what is in the top.
        reference = cluster.spec.environments[image.request.name].recipe
        self._layer_is_tested = self._is_apart and not (reference and recipe.is_folder(reference))

    def run(self, output: Path) -> tuple[str, list[Problem]]:
        """Gives the image's sha256, and the warnings."""
        if self._image.has_top:
            layer = self._layer()
            with layer.file:
                digest = self._add_top(layer, output)
            version = layer.glibc
        else:
            version = self._assembly.run()
            parts = description.write(self._shop.root, self._image, self._assembly.inventory())
            self._progress.say("Testing and compressing")
            with self._testing():
                self._pack_whole(output, parts)
            self._shop.discard(self._shop.root)
            digest = cache.sha256(output)
        return digest, glibc.check(self._cluster, self._image, version)

    def _key(self) -> str | None:
        if not (inputs := self._assembly.inputs()):
            return None
        packing = (workshop.PACKING, squashfs.AS_LOWER, lockfile.digest(self._tools.package))
        return layers.key(FORMAT, inputs, packing, self._layer_is_tested)

    def _layer(self) -> Layer:
        key = self._key()
        if key and layers.has(key):
            found = self._shop.aside.submit(layers.find, key)
            building.build(self._image.kit, self._image.request, self._progress)
            if path := found.result():
                self._progress.say(f"Reusing the base and the packages of {self._image.name}")
                layer = layers.read(path)
                glibc.check(self._cluster, self._image, layer.glibc)
                return layer
        version = self._assembly.run()
        inventory = self._shop.aside.submit(self._assembly.inventory)
        with layers.new_file() as packed:
            self._progress.say(
                "Testing and compressing" if self._layer_is_tested else "Compressing"
            )
            with self._testing() if self._layer_is_tested else contextlib.nullcontext():
                self._shop.pack(self._shop.root, packed, *squashfs.AS_LOWER)
            layers.add_note(packed, version, inventory.result())
            # Deleting takes long, and can go on meanwhile.
            if not self._is_apart or self._shop.can_mount(packed):
                self._shop.discard(self._shop.root)
            # The base's tag may have moved since.
            if key and key == self._key():
                return layers.read(layers.keep(packed, key))
            return layers.read(Path(shutil.move(packed, self._shop.folder / packed.name)))

    def _add_top(self, layer: Layer, output: Path) -> str:
        has_project = self._image.kit.project is not None
        if has_project:
            self._install_project(layer)
        if self._is_apart and (not has_project or top.project_is_apart(self._project)):
            with contextlib.suppress(squashfs.Overlap):
                return self._add_beside(layer, output)
            shutil.rmtree(self._top)
        return self._add_inside(layer, output)

    def _install_project(self, layer: Layer) -> None:
        """Into a folder of its own. The layer is only read."""
        kit = self._image.kit
        assert kit.project
        wheel = kit.download(kit.project)
        key = layers.key(layer.path.name, cache.sha256(cache.path_of(wheel)))
        if installed := layers.find(key):
            self._shop.unpack(installed, self._project, "Unpacking the project", _SPACE)
            return
        scripts = {
            name: self._image.files[f"staging/{name}"] for name in ("assemble.sh", "bytecode.py")
        }
        texts = scripts | kit.files() | {"conda.txt": "", "wheels.txt": f"{wheel.name}\n"}
        local.stage(self._shop.shared / "staging", texts, {wheel.name: cache.path_of(wheel)})
        self._shop.inside(
            ["env", "ONTO=/tmp/project", "bash", "/tmp/staging/assemble.sh"],
            f"Installing {kit.project.name}",
            "Check the free space, and the project.",
            image=layer.path if self._mounts(layer) else None,
        )
        with layers.new_file() as packed:
            self._shop.pack(self._project, packed)
            layers.keep(packed, key, layer.path)

    def _mounts(self, layer: Layer) -> bool:
        """If not, the tree is there."""
        if self._shop.root.exists():
            return False
        if self._shop.can_mount(layer.path):
            return True
        self._unpack(layer)
        return False

    def _unpack(self, layer: Layer) -> None:
        self._shop.unpack(layer.path, self._shop.root, "Unpacking the packages", _SPACE)

    def _add_beside(self, layer: Layer, output: Path) -> str:
        """The top is made with no tree."""
        inventory = layer.inventory
        if self._project.exists():
            shutil.copytree(self._project, self._top)
            licences = inventory.licences | sbom.licences(self._project)
            inventory = inventory._replace(licences=licences)
        top.copy_files(self._image.added, self._top)
        parts = description.write(self._top, self._image, inventory)
        with self._joined(layer) as joined:
            digest = self._shop.aside.submit(_sha256, self._pieces(joined, parts))
            _write(output, self._pieces(joined, parts))
            if command := self._test_of_the_top():
                if self._mounts(layer):
                    self._test(command, output)
                else:
                    shutil.copytree(self._top, self._shop.root, symlinks=True, dirs_exist_ok=True)
                    self._test(command)
            if self._shop.root.exists():
                self._shop.discard(self._shop.root)
            return digest.result()

    def _test_of_the_top(self) -> tuple[str, ...]:
        if not self._layer_is_tested:
            return _SMOKE_TEST
        if not (project := self._image.kit.project):
            return ()
        script = '. /opt/image/activate.sh && exec /opt/env/bin/python -B -c "$0"'
        return ("sh", "-c", script, smoke.importing([project.name]))

    def _add_inside(self, layer: Layer, output: Path) -> str:
        """The top is what the image's own steps add to the tree."""
        root = self._shop.root
        # Always unpacked anew, so that the steps see the same times and modes in every build.
        if root.exists():
            self._shop.discard(root)
        self._unpack(layer)
        before = top.stamps(root)
        self._run_steps()
        parts = description.write(root, self._image, self._assembly.inventory())
        only_added = top.copy_what_is_new(root, before, self._top)
        self._progress.say("Testing and compressing")
        with self._testing():
            if only_added:
                with self._joined(layer) as joined:
                    _write(output, self._pieces(joined, parts))
            else:
                self._pack_whole(output, parts)
        self._shop.discard(root)
        return cache.sha256(output)

    def _run_steps(self) -> None:
        image = self._image
        if self._project.exists():
            copying = ["cp", "-R", "--remove-destination", "/tmp/project/opt/env", "/opt"]
            self._shop.change(copying, "Copying the project", _SPACE)
        if script := image.added.scripts.get("steps.sh"):
            staging = self._shop.root / "opt/staging"
            local.stage(staging, {"steps.sh": script}, {})
            image.copy_own_files(staging)
            if image.added.runs:
                doing, key = "Running the image's own steps", "run"
            else:
                doing, key = "Copying the image's files", "files"
            self._progress.say(doing)
            remedy = f"Check images.build.{image.name}.{key}."
            self._shop.change(["bash", "/opt/staging/steps.sh"], doing, remedy)
            self._shop.discard(staging)

    @contextlib.contextmanager
    def _joined(self, layer: Layer) -> Iterator[squashfs.Joined]:
        packed = self._shop.folder / "top.squashfs"
        self._shop.pack(self._top, packed, *squashfs.AS_UPPER)
        with packed.open("rb") as file:
            yield squashfs.Joined(layer.contents, squashfs.FileSystem(file))

    def _pieces(self, joined: squashfs.Joined, parts: list[sif.SifObject]) -> Iterator[bytes]:
        return chain([sif.front(parts, joined.size, self._image.target.arch)], joined.pieces())

    def _pack_whole(self, output: Path, parts: list[sif.SifObject]) -> None:
        offset = sif.file_system_offset(parts)
        self._shop.pack(self._shop.root, output, "-offset", str(offset))
        with output.open("r+b") as file:
            file.write(sif.front(parts, output.stat().st_size - offset, self._image.target.arch))

    @contextlib.contextmanager
    def _testing(self) -> Iterator[None]:
        """The tree is tested meanwhile."""
        tested = self._shop.aside.submit(self._test, _SMOKE_TEST)
        yield
        tested.result()

    def _test(self, command: tuple[str, ...], image: Path | None = None) -> None:
        remedy = "Mend the environment's packages, or its recipe's smoke.py."
        if command != _SMOKE_TEST:
            remedy = "Mend the project's code, or add what it imports to its dependencies."
        said = self._shop.inside(command, "The smoke test", remedy, image=image)
        self._progress.say(f"Tested: {said.splitlines()[-1]}")


def _write(output: Path, pieces: Iterable[bytes]) -> None:
    with output.open("wb") as file:
        file.writelines(pieces)


def _sha256(pieces: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
    return total.hexdigest()
