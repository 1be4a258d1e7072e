"""What the commands for locks, rendered trees and images print for people."""

import shlex
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
        print(f"Wrote {result.folder}. To run it: cd {tree} && ansible-playbook site.yml")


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
        print(f"{said}, {image.digest}")


def image_list(result: "ImagesResult") -> None:
    rows = [
        (image.name, image.uri or "-", str(image.file or image.digest or "-"))
        for image in result.images
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if not rows and not result.error:
        print("No images.")
