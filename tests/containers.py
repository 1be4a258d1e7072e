"""The real parts that tests of images need: a base, a registry on loopback, keys, and programs from
conda-forge.
"""

import asyncio
import base64
import contextlib
import gzip
import hashlib
import json
import os
import shutil
import socket
import subprocess
import time
from urllib.request import Request, urlopen

import rattler
from rattler.package_streaming import download_and_extract

from hpcdeploy.envs import cache
from hpcdeploy.lab.image import debian_mirror
from tests.support import BIN, run

# As an ordinary user without a single capability, who can still read this checkout.
UNPRIVILEGED = ("unshare", "--user", "--map-user=1000", "--map-group=1000")
LOGIN = {"APPTAINER_DOCKER_USERNAME": "ci", "APPTAINER_DOCKER_PASSWORD": "swordfish"}
# The same, in the one form that the registry reads.
_HTPASSWD = "ci:$2b$04$kilmZdaQSDGOd.xMoX73b.7Ae3bu5RUepN5sR54bfkEB59Xw62AFG\n"


def make_base(folder):
    """Debian 12 with little more than bash, unpacked and not configured."""
    packages = "--include=base-files,bash,coreutils,dash,libc-bin,sed"
    run(
        "mmdebstrap", "--quiet", "--variant=extract", packages, "bookworm", folder, *debian_mirror()
    )
    for name in ("dev", "var/cache", "var/lib/apt", "usr/share"):
        shutil.rmtree(folder / name)
    (folder / "dev").mkdir()
    for name, text in {
        "passwd": "root:x:0:0::/root:/bin/bash\n",
        "group": "root:x:0:\n",
        "resolv.conf": "",
    }.items():
        (folder / "etc" / name).write_text(text)
    # A user namespace has no other ids.
    run("chown", "-hR", "0:0", folder)
    return folder


def make_keys(folder, name):
    private, public = folder / f"{name}.pem", folder / f"{name}.pub"
    run("openssl", "genpkey", "-algorithm", "ed25519", "-out", private)
    run("openssl", "pkey", "-in", private, "-pubout", "-out", public)
    return private, public


@contextlib.contextmanager
def registry(folder):
    """Debian's docker-registry, which asks for LOGIN. Gives HOST:PORT."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "htpasswd").write_text(_HTPASSWD)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [BIN / "docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log
        )
    try:
        while True:
            assert server.poll() is None, (folder / "log").read_text()
            with (
                contextlib.suppress(ConnectionRefusedError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                break
            time.sleep(0.05)
        yield f"127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def push_docker_image(folder, address, path, tag):
    """The folder as an ordinary image of one layer, as a distribution's official image is."""
    login = base64.b64encode(":".join(LOGIN.values()).encode()).decode()

    def send(method, url, body=b"", kind="application/octet-stream"):
        headers = {"Authorization": f"Basic {login}", "Content-Type": kind}
        with urlopen(Request(url, body, headers, method=method)) as response:
            return response.headers

    def blob(kind, body):
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        send(
            "PUT",
            f"{send('POST', f'http://{address}/v2/{path}/blobs/uploads/')['Location']}&digest={digest}",
            body,
        )
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": digest,
            "size": len(body),
        }

    layer = subprocess.check_output(["tar", "-cC", folder, "."])
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {
        "architecture": "amd64",
        "os": "linux",
        "rootfs": layers,
        "config": {"Env": ["FROM_BASE=yes"]},
    }
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", json.dumps(config).encode())}
    manifest["layers"] = [blob("layer.v1.tar+gzip", gzip.compress(layer, 1))]
    url, kind = (
        f"http://{address}/v2/{path}/manifests/{tag}",
        "application/vnd.oci.image.manifest.v1+json",
    )
    return send("PUT", url, json.dumps(manifest | {"mediaType": kind}).encode(), kind)[
        "Docker-Content-Digest"
    ]


def program_from_conda_forge(name, folder):
    """For one that is a single file."""

    async def unpack():
        gateway = rattler.Gateway.from_config(cache.settings(), cache.folder() / "repodata")
        (records, *_) = await gateway.query(
            ["conda-forge"], [rattler.Subdir.current()], [name], recursive=False
        )
        newest = max(records, key=lambda record: (record.version, record.build_number))
        await download_and_extract(
            rattler.Client.from_config(cache.settings()), newest.url, folder / name
        )

    asyncio.run(unpack())
    return folder / name / "bin" / name


def with_apptainer():
    """The environment of a user who has the Apptainer that hpcdeploy fetched on the PATH."""
    found = sorted((cache.folder() / "tools").glob("[!.]*/bin/apptainer"))[0]
    return {**os.environ, "PATH": f"{found.parent}:{os.environ['PATH']}"}
