"""What the commands for locks, rendered trees and images print for people."""

import shlex
from typing import TYPE_CHECKING

from hpcdeploy.base.wrapping import show

if TYPE_CHECKING:
    from hpcdeploy.operations.bundle import BundleResult
    from hpcdeploy.operations.environments import EnvResult
    from hpcdeploy.operations.images import ImagesResult
    from hpcdeploy.operations.lock import LockResult
    from hpcdeploy.operations.render import RenderResult


def lock(result: "LockResult") -> None:
    for found in result.locks:
        if found.status in ("current", "written"):
            print(f"{found.name}: {found.status}", *found.moves, sep="\n  ")


def render(result: "RenderResult") -> None:
    if result.folder:
        tree = shlex.quote(str(result.folder / "ansible"))
        show(f"Wrote {result.folder}. To run it: `cd {tree} && ansible-playbook site.yml`")


def bundle(result: "BundleResult") -> None:
    if result.folder:
        print(f"Wrote {result.folder}: {result.files} files, {result.bytes / 1e6:,.0f} MB.")
        show(
            "Take it to the site, with the cluster file and its locks, "
            "and give it to `apply --bundle`."
        )


def versions(result: "EnvResult") -> None:
    width = max((len(own.module) for own in result.environments), default=0)
    for own in result.environments:
        print(f"{own.module:{width}}  {own.installed[:10]}{'  current' if own.current else ''}")
    if not result.environments and result.ok:
        print("No environment is installed.")


def environment(result: "EnvResult") -> None:
    if not result.environments:
        return versions(result)
    *others, shown = sorted(result.environments, key=lambda own: own.current)
    print(f"{shown.module}, installed {shown.installed[:10]}\nPython: {shown.python}")
    for name, version in shown.packages.items():
        print(f"  {name} {version}")
    for own in others:
        print(f"{own.module}, installed {own.installed[:10]}, differs in:")
        if own.packages == shown.packages:
            print("  no package's version, only in code or builds")
        for name in sorted({*own.packages, *shown.packages}):
            if own.packages.get(name) != shown.packages.get(name):
                print(f"  {name} {own.packages.get(name, 'absent')}")


def pruned(result: "EnvResult") -> None:
    for own in () if result.error else result.environments:
        print(f"{own.module}: {f'stays, since {own.kept}' if own.kept else 'deleted'}")


def images(result: "ImagesResult") -> None:
    for image in result.images:
        if image.status == "pushed":
            said = f"{image.uri}: pushed, {'signed' if image.signed else 'not signed'}"
        elif image.status == "pulled":
            verified = "signature verified" if image.signed else "no key to verify with"
            said = f"{image.file}: pulled, {verified}"
        else:
            assert image.file
            said = f"{image.file}: {image.status}, {image.file.stat().st_size / 1e6:,.0f} MB"
        show(f"{said}, {image.digest}")


def image_list(result: "ImagesResult") -> None:
    rows = [
        (image.name, image.uri or "-", str(image.file or image.digest or "-"))
        for image in result.images
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if not rows and result.ok:
        print("No images.")
