"""image pull, for a login host that lacks the hpcdeploy package."""

from __future__ import annotations

import hashlib
from argparse import Namespace
from pathlib import Path

from hpcdeploy.agent.jobs import pulling
from hpcdeploy.agent.jobs.site import JobSite, usage
from hpcdeploy.base.report import Report
from hpcdeploy.base.text import decode


def image_pull(report: Report, site: JobSite, given: Namespace) -> None:
    report.fields["images"] = []
    uri = pulling.parsed(given.image)
    output = Path(given.output).absolute()
    file = output / f"{uri.name}.sif" if output.is_dir() else output
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise usage(f"No file can be written at {file}.", "Check -o.")
    key = decode(Path(given.key).read_bytes()) if given.key else None
    if key is not None and "PUBLIC KEY-----" not in key:
        raise usage(f"{given.key} is not a public key in PEM form.", "Check --key.")
    signed = pulling.pull(site, uri, file, not given.no_https, key)
    digest = hashlib.sha256()
    with file.open("rb") as image:
        while block := image.read(2**20):
            digest.update(block)
    report.fields["images"].append(
        {
            "name": uri.name,
            "uri": uri.text,
            "digest": f"sha256:{digest.hexdigest()}",
            "file": str(file),
            "status": "pulled",
            "signed": signed,
        }
    )
    report.print(f"{file}: pulled{', signature verified' if signed else ''}")
