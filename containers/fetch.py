"""Downloads the locked packages into the folder that it lies in, verifies them, and unpacks the
installer.
"""

import hashlib
import pathlib
import sys
import tarfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor

here = pathlib.Path(__file__).parent


def fetch(line):
    expected, name, url = line.split()
    if url == "local:":
        return here / name
    digest = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=120) as source, open(here / name, "wb") as target:
        for block in iter(lambda: source.read(2**20), b""):
            digest.update(block)
            target.write(block)
    if digest.hexdigest() != expected:
        sys.exit(name + " does not have the sha256 in the lock")
    return here / name


with ThreadPoolExecutor(6) as pool:
    installer, *_ = pool.map(fetch, (here / "downloads.txt").read_text().splitlines())
with tarfile.open(installer) as archive:
    (here / "micromamba").write_bytes(archive.extractfile("bin/micromamba").read())
(here / "micromamba").chmod(0o755)
