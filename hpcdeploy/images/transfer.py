"""Signs and pushes images, and pulls and verifies them."""

import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from hpcdeploy.agent.registry import REGISTRY_REMEDY
from hpcdeploy.base.image_uri import Uri
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.envs import cache
from hpcdeploy.images import space
from hpcdeploy.images.programs import Program
from hpcdeploy.spec.text import read_text


def read_key(path: Path, kind: str) -> str:
    """`kind` is PUBLIC or PRIVATE."""
    text = read_text(path)
    if not re.search(f"-----BEGIN (RSA |EC )?{kind} KEY-----", text):
        remedy = (
            "Make a pair with `openssl genpkey -algorithm ed25519 -out KEY` and `openssl pkey -in "
            "KEY -pubout`."
        )
        message = (
            f"This is not a {kind.lower()} key in PEM "
            f"form{', without a passphrase' if kind == 'PRIVATE' else ''}."
        )
        raise BadInput(Problem("key", message, remedy, file=str(path)))
    return text


def push(
    apptainer: Program, file: Path, uri: Uri, https: bool, key: Path | None, public_key: str | None
) -> str:
    """Gives the digest of what was sent.

    A copy is signed, so that `file` keeps the bytes that others can rebuild.
    """
    with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.absolute().parent) as folder:
        sent = file.absolute()
        if key:
            space.require(file.parent, file.stat().st_size, f"Signing a copy of {file}")
            sent = shutil.copyfile(file, Path(folder, file.name))
            apptainer.run(
                ["sign", "--key", key.absolute(), sent], f"Signing {file}", "Check the key."
            )
        if public_key:
            _verify(
                apptainer,
                sent,
                public_key,
                str(file),
                "Sign with the private key of images.public_key.",
            )
        apptainer.run(["push", *_plain(https), sent, uri.text], f"Pushing {uri}", REGISTRY_REMEDY)
        return f"sha256:{cache.sha256(sent)}"


def pull(apptainer: Program, uri: Uri, file: Path, https: bool, public_key: str | None) -> str:
    """Gives the digest. Nothing is at `file`, or what was there still is, unless all went well."""
    with tempfile.TemporaryDirectory(prefix=f".{file.name}.", dir=file.absolute().parent) as folder:
        partial, apptainer = (
            Path(folder, "image.sif"),
            replace(apptainer, variables={"APPTAINER_TMPDIR": folder}),
        )
        apptainer.run(
            ["pull", "--disable-cache", *_plain(https), partial, uri.source],
            f"Pulling {uri}",
            REGISTRY_REMEDY,
        )
        apptainer.run(
            ["sif", "header", partial], f"Reading {uri}", "Check that it is an Apptainer image."
        )
        if public_key:
            _verify(
                apptainer,
                partial,
                public_key,
                uri.text,
                "Nothing was kept. Ask whoever publishes it.",
            )
        digest = cache.sha256(partial)
        partial.replace(file)
    return f"sha256:{digest}"


def _verify(apptainer: Program, file: Path, public_key: str, what: str, remedy: str) -> None:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".pem") as key:
        key.write(public_key)
        key.flush()
        try:
            apptainer.run(
                ["verify", "--key", key.name, file], f"Verifying the signature of {what}", remedy
            )
        except Failure as failure:
            raise Failure(
                *(problem._replace(code="signature") for problem in failure.problems)
            ) from None


def _plain(https: bool) -> list[str]:
    return [] if https else ["--no-https"]
