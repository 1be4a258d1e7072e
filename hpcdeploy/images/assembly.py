"""Makes the tree of an image: the base, and in it the locked packages, installed by the
definition's own script.
"""

import os
import re
from dataclasses import replace
from datetime import UTC, datetime
from http.client import HTTPException
from pathlib import Path

from hpcdeploy import __version__
from hpcdeploy.agent import install_environment
from hpcdeploy.agent.registry import manifest_digest
from hpcdeploy.base import image_uri
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.envs import building, cache, local
from hpcdeploy.images import description, glibc, sbom, sif, transfer
from hpcdeploy.images.description import META
from hpcdeploy.images.image import Image
from hpcdeploy.images.site import registry
from hpcdeploy.images.workshop import Workshop
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress


class Assembly:
    def __init__(
        self, cluster: Cluster, image: Image, shop: Workshop, progress: Progress, https: bool
    ) -> None:
        self._cluster = cluster
        self._image = image
        self._shop = shop
        self._progress = progress
        self._kit = image.kit.without_project
        self._uri = None
        self._https = https
        self._logs_in = True
        self._public_key = None
        if image.base.bootstrap != "localimage":
            self._uri = image_uri.parse(image.base.argument)
            if place := registry(cluster):
                self._https = https and place.https_for(self._uri)
                self._logs_in = place.shares_host(self._uri)
                self._public_key = place.key_for(self._uri)

    def inputs(self) -> list[object] | None:
        """All that the tree is made from. None if a registry does not say what the base is now."""
        base = self._image.base.identity
        if self._uri and not self._uri.version.startswith("@"):
            os.environ.update(cache.proxy_variables())
            try:
                base = manifest_digest(self._uri, self._https, self._logs_in)
            except (OSError, HTTPException, ValueError, KeyError):
                return None
        # The system's repositories move, and bring security updates.
        day = str(datetime.now(UTC).date()) if "system.sh" in self._image.added.scripts else None
        packages = [download.sha256 for download in self._kit.downloads]
        return [__version__, base, self._public_key, day, packages, self._image.layer_files]

    def run(self) -> str:
        """Gives the version of the base's glibc."""
        image = self._image
        shop = self._shop
        staging = shop.root / "opt/staging"
        self._progress.say(f"Unpacking the base of {image.name}, {image.base.argument}")
        based = shop.aside.submit(self._prepare_base)
        cache.fetch([self._kit.installer], lambda *_: None)
        installer = shop.aside.submit(
            install_environment.unpack_installer, cache.path_of(self._kit.installer), shop.folder
        )

        def report(done: int, total: int) -> None:
            if based.done():
                # A bad base does not wait for gigabytes of packages.
                based.result()
            self._progress.doing(f"Downloaded {done} of {total} packages")

        building.build(self._kit, image.request, self._progress)
        downloads = self._kit.downloads[1:]
        self._progress.say(f"Fetching {len(downloads)} packages into {cache.folder()}")
        cache.fetch(downloads, report)
        version = based.result()
        # The installer leaves a CPU idle for much of its time.
        project = shop.aside.submit(building.build, image.kit, image.request, self._progress)
        self._progress.say(f"Installing {len(downloads)} packages")
        local.stage(staging, {}, {d.name: cache.path_of(d) for d in downloads})
        installer.result()
        (shop.folder / "micromamba").rename(staging / "micromamba")
        remedy = "Check the free space, and the environment's packages."
        shop.inside(["bash", "/opt/staging/assemble.sh"], "Installing", remedy, writes_opt=True)
        shop.discard(staging)
        project.result()
        return version

    def inventory(self) -> sbom.Inventory:
        rpms = ""
        if (self._shop.root / "usr/bin/rpm").exists():
            listing = ["sh", "-c", f"rpm -qa --qf '{sbom.RPM_FORMAT}' > /tmp/rpms"]
            self._shop.inside(listing, "Listing the base's packages", "Check the base.")
            rpms = (self._shop.shared / "rpms").read_text("utf-8")
        return sbom.inventory(self._shop.root, rpms)

    def _prepare_base(self) -> str:
        self._unpack()
        self._refuse_a_base_in_the_way()
        version = self._glibc()
        glibc.check(self._cluster, self._image, version)
        description.remove_the_bases(self._shop.root)
        local.stage(self._shop.root / "opt", self._image.layer_files, {})
        if "system.sh" in self._image.added.scripts:
            doing = "Installing the system's packages"
            self._progress.say(doing)
            remedy = f"Check images.build.{self._image.name}.packages."
            self._shop.change(["bash", "/opt/staging/system.sh"], doing, remedy)
        return version

    def _problem(self, message: str, remedy: str) -> Problem:
        path = ("images", "build", self._image.name, "base")
        return self._cluster.document.problem(path, "base", message, remedy)

    def _unpack(self) -> None:
        base = self._image.base
        doing = "Unpacking the base"
        remedy = f"Check images.build.{self._image.name}.base, and that this machine can reach it."
        source = Path(base.source)
        apptainer = replace(self._shop.locked("apptainer"), logs_in=self._logs_in)
        if self._uri and base.bootstrap == "oras":
            source = self._shop.folder / "base.sif"
            transfer.pull(apptainer, self._uri, source, self._https, self._public_key)
        if base.bootstrap == "docker" or source.is_dir():
            options = ["--sandbox", "--fix-perms", *([] if self._https else ["--no-https"])]
            apptainer.run(["build", *options, self._shop.root, base.argument], doing, remedy)
        elif offset := sif.find_file_system(source):
            self._shop.unpack(source, self._shop.root, doing, remedy, offset)
        else:
            message = "The base is not a SIF with one squashfs partition."
            raise BadInput(self._problem(message, remedy))

    def _refuse_a_base_in_the_way(self) -> None:
        root = self._shop.root
        taken = [p for p in ("opt", "opt/image", META, f"{META}/env") if (root / p).is_symlink()]
        taken += [p for p in ("opt/env", "opt/staging") if any(root.glob(f"{p}/*"))]
        if taken:
            message = f"The base has its own /{taken[0]}."
            raise BadInput(self._problem(message, "Choose another base."))

    def _glibc(self) -> str:
        remedy = "Choose a base with bash and glibc, for the hosts' architecture."
        command = ["bash", "-c", "getconf GNU_LIBC_VERSION"]
        said = self._shop.inside(command, "Starting the base", remedy)
        if not (found := re.search(r"glibc ([0-9]+\.[0-9]+)", said)):
            raise Failure(self._problem(f"The base's glibc cannot be told: {said}.", remedy))
        return found[1]
