"""What can be held about images without Apptainer. tests/install/test_images.py builds real ones."""

import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from hpcdeploy import catalog
from hpcdeploy.base import image_uri
from hpcdeploy.base.problems import Failure
from hpcdeploy.components import desired_state
from hpcdeploy.envs import locks
from hpcdeploy.images import base, glibc, listing, space
from hpcdeploy.images.image import _embedded, describe
from hpcdeploy.images.programs import Program, apptainer
from tests.support import NO_ROUTE, hpcdeploy, hpcdeploy_json, problem, run

FILE = """
os: {os}
software: {{channels: ./channel}}
nodes: {{g: {{hosts: g1}}}}
environments: {{e: {{packages: numpy, {environment}}}}}
images: {{build: {{i: {{environment: e, {image}}}}}, {images}}}
"""


def text(os="debian-12", environment="", image="", images=""):
    return FILE.format(os=os, environment=environment, image=image, images=images)


@pytest.fixture
def image(load, channel):
    def image(**parts):
        cluster = load(text(**parts))
        return describe(
            cluster, "i", locks.refresh(cluster, locks.inspect(cluster, "e"), print).lock
        )

    return image


@pytest.fixture
def progress():
    lines = []
    return SimpleNamespace(say=lines.append, doing=lines.append, lines=lines)


def test_the_default_base_is_the_hosts_system(image):
    assert all(base.official(system) for system in catalog.systems())
    made = image(os="ubuntu-24.04")
    assert made.definition().startswith("Bootstrap: docker\nFrom: ubuntu:24.04\n")
    assert "\nARG BASE=ubuntu:24.04\n" in made.docker_context("debian-12")["Dockerfile"]


def test_the_tag_follows_the_lock_the_variables_and_the_content_of_the_base(image, tmp_path):
    (tmp_path / "one/bin").mkdir(parents=True)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    first = image(image="base: one").tag
    assert image(image="base: two").tag == first
    (tmp_path / "two/bin/sh").write_text("")
    others = [
        {"image": "base: two"},
        {"environment": "variables: {A: b}"},
        {"environment": "recipe: pytorch"},
    ]
    assert len({first, *(image(**{"image": "base: one", **parts}).tag for parts in others)}) == 4


@pytest.mark.parametrize(
    "content",
    [
        "",
        "no end",
        "%post\n",
        " \t%x\n",
        "BootStrap: docker\n",
        "{{ x }}\n",
        "HPCDEPLOY_END\n",
        "a\r\n",
        "é $a\n" * 30_000,
    ],
    ids=range(9),
)
def test_any_text_passes_through_a_definition(content, tmp_path):
    pieces = list(_embedded("out", content))
    for piece in pieces:
        assert len(piece.encode()) < 2**16
        assert "{{" not in piece
        assert not any(
            line.lstrip().lower().startswith(("%", "bootstrap:")) for line in piece.splitlines()
        )
    run("sh", "-e", input="".join(pieces), cwd=tmp_path)
    assert (tmp_path / "out").read_bytes() == content.encode()


def test_the_dockerfiles_context_fetches_and_verifies_the_locked_packages(write, channel, tmp_path):
    hpcdeploy("render", write(text()), "-o", tmp_path / "out")
    staging = tmp_path / "out/containers/i/staging"
    next(channel.glob("linux-64/numpy-*")).write_bytes(b"other")
    assert (
        "numpy-1.0-0.tar.bz2 does not have the sha256"
        in run(sys.executable, staging / "fetch.py", code=1).stderr
    )
    copied = [
        line.split()[1]
        for line in (staging.parent / "Dockerfile").open()
        if line.startswith("COPY ")
    ]
    assert [name for name in copied if not name.startswith("--")] == ["staging", "image"]
    assert (staging.parent / "image/test.sh").exists()


def test_render_leaves_a_containers_folder_that_it_did_not_write(write, channel, tmp_path):
    (tmp_path / "containers").mkdir()
    assert problem(hpcdeploy_json("render", write(text()), "-o", tmp_path, code=2), "output")


def test_free_space_is_checked_first_and_work_goes_where_there_is_room(
    image, tmp_path, monkeypatch
):
    """Pitfall report 9, with the disks' sizes and flags made up."""
    made, small = image(), Path("/dev/shm")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6 if path == small else 10**12)
    )
    monkeypatch.setattr(
        os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC * (path == tmp_path.parent))
    )
    monkeypatch.delenv("APPTAINER_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path.parent))
    assert space.work_folder(made, tmp_path / "out") == tmp_path / "out"
    monkeypatch.setenv("TMPDIR", str(small))
    assert space.work_folder(made, tmp_path / "out") == tmp_path / "out"
    monkeypatch.setenv("APPTAINER_TMPDIR", str(small))
    with pytest.raises(
        Failure, match=r"needs about 0.3 GB on the disk of /dev/shm, which has 0.0 GB free"
    ):
        space.work_folder(made, tmp_path / "out")


def test_a_base_older_than_the_gpu_hosts_gets_a_warning_and_one_too_old_for_the_lock_is_refused(
    load, channel
):
    """Pitfall reports 3 and 6."""
    cluster = load(
        text("ubuntu-24.04")
        .replace("g1", "g1, gpus: {model: t4}")
        .replace("numpy", "needs-new-glibc")
    )
    made = describe(cluster, "i", locks.for_use(cluster, ["e"], print)["e"])
    assert glibc.check(cluster, made, "2.39") == []
    (warning,) = glibc.check(cluster, made, "2.36")
    assert (warning.severity, "may need 2.39" in warning.message) == ("warning", True)
    with pytest.raises(
        Failure, match=r"images.build.i.base: Its glibc 2.31 is too old .* __glibc >=2.35"
    ):
        glibc.check(cluster, made, "2.31")


def test_a_program_that_floods_both_streams_shows_progress_and_fails_aloud(progress, monkeypatch):
    """Pitfall report 11."""
    monkeypatch.setenv("APPTAINER_BIND", "/secret")
    script = (
        'seq -f "line %g" 30000 >&2; '
        'echo "$APPTAINER_TMPDIR ${APPTAINER_CACHEDIR##*/} ${APPTAINER_BIND-none}"; exit 7'
    )
    with pytest.raises(
        Failure,
        match=r"(?s)Working failed with status 7:.*line 30000\n +/work apptainer none\nMend",
    ):
        Program(Path("/bin/sh"), progress, {"APPTAINER_TMPDIR": "/work"}).run(
            ["-c", script], "Working", "Mend it."
        )
    assert progress.lines[:2] == ["Working", "Working: line 1"]


def test_the_machines_own_apptainer_is_found_first(progress, tmp_path, monkeypatch):
    (tmp_path / "apptainer").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert apptainer(progress).path == tmp_path / "apptainer"


@pytest.mark.parametrize(
    ("parts", "path", "said"),
    [
        (
            {"images": "registry: registry.example.org/a"},
            "images.registry",
            "Start it with oras://",
        ),
        ({"images": "registry: 'oras://example.org/a:1'"}, "images.registry", "without a tag"),
        (
            {"images": "registry: 'oras://ada:swordfish@example.org/a'"},
            "images.registry",
            "holds a login",
        ),
        ({"images": "pull: {p: 'oras://example.org/Upper:1'}"}, "images.pull.p", "lower case"),
        (
            {"images": "registry: 'oras://example.org', public_key: key.pem"},
            "images.public_key",
            "not a public key",
        ),
        (
            {"images": "registry: 'oras://example.org', public_key: none.pem"},
            "images.public_key",
            "No such file",
        ),
        ({"image": "base: 'library://debian'"}, "images.build.i.base", "oras:// or docker://"),
        ({"os": ""}, "images.build.i", "no base"),
    ],
)
def test_a_mistake_about_images_is_caught_by_lint(errors, tmp_path, parts, path, said):
    (tmp_path / "key.pem").write_text(
        "-----BEGIN PUBLIC KEY-----\n-----BEGIN PRIVATE KEY-----\nswordfish\n"
    )
    (found,) = errors(text(**parts))
    assert found.path == path
    assert said in str(found)
    assert "swordfish" not in str(found)


def test_only_what_lies_below_the_registry_counts_as_its_own():
    place, digest = image_uri.registry("oras://example.org/lab/"), f"sha256:{'0' * 64}"
    assert place.holds(image_uri.image("oras://example.org/lab/a/b:1"))
    assert not place.holds(image_uri.image("oras://example.org/lab2/a:1"))
    assert not place.holds(image_uri.image("oras://example.org:5000/lab/a:1"))
    assert image_uri.image(f"docker://debian:12@{digest}").source == f"docker://debian@{digest}"
    assert (
        image_uri.image(f"oras://example.org:5000/a@{digest}").source
        == f"oras://example.org:5000/a@{digest}"
    )


@pytest.mark.parametrize(
    ("system", "has_profile"), [("ubuntu-24.04", True), ("ubuntu-22.04", False)]
)
def test_apptainer_gets_an_apparmor_profile_where_namespaces_are_restricted(
    load, channel, system, has_profile
):
    cluster = load(text(system) + "variables: {LICENCE: swordfish}\n")
    parts = desired_state(
        cluster, locks.for_use(cluster, locks.names(cluster), print), cluster.hosts.values()
    )
    wanted = {resource.id: resource for part in parts for resource in part.resources}
    assert ("file:/etc/apparmor.d/hpcdeploy-test" in wanted) == has_profile
    assert b"swordfish" not in wanted["file:/opt/hpcdeploy/site.json"].content
    assert len(wanted) == sum(len(part.resources) for part in parts)


@pytest.mark.parametrize(
    ("content", "code"), [('{"format": 2, "new": 1}', "newer-format"), ("{", "bad-site")]
)
def test_a_site_file_that_cannot_be_read_is_refused(tmp_path, content, code):
    (tmp_path / "site.json").write_text(content)
    variables = os.environ | {"HPCDEPLOY_SITE": str(tmp_path / "site.json")}
    assert problem(hpcdeploy_json("image", "list", env=variables, prefix=NO_ROUTE, code=2), code)


def test_a_registry_with_tokens_pages_and_no_catalogue_is_listed(monkeypatch):
    """As hosted registries are. Debian's, in the other tests, has none of the three."""
    sif = {
        "layers": [{"mediaType": "application/vnd.sylabs.sif.layer.v1.sif", "digest": "sha256:1"}]
    }
    pages = {
        "/v2/lab/a/tags/list": ({"tags": ["1"]}, '</v2/lab/a/tags/list?last=1>; rel="next"'),
        "/v2/lab/a/tags/list?last=1": ({"tags": ["2", "docker"]}, ""),
        "/v2/lab/a/manifests/1": (sif, ""),
        "/v2/lab/a/manifests/2": (sif, ""),
        "/v2/lab/a/manifests/docker": ({"layers": [{"mediaType": "tar+gzip"}]}, ""),
    }

    class Hosted(BaseHTTPRequestHandler):
        def do_GET(self):
            granted = (self.path, self.headers["Authorization"]) == (
                "/token?scope=pull",
                "Basic YTpi",
            )
            allowed = self.headers["Authorization"] == "Bearer t" and self.path in pages
            document, link = (
                pages[self.path] if allowed else ({"token": "t"} if granted else {}, "")
            )
            self.send_response(200 if granted or allowed else 401)
            self.send_header("WWW-Authenticate", 'Bearer realm="/token",scope="pull"')
            self.send_header("Link", link)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    monkeypatch.setenv("APPTAINER_DOCKER_USERNAME", "a")
    monkeypatch.setenv("APPTAINER_DOCKER_PASSWORD", "b")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hosted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            place = image_uri.registry(f"oras://127.0.0.1:{server.server_port}/lab/a")
            assert [found.uri.version for found in listing.images(place, https=False)] == [
                ":1",
                ":2",
            ]
            monkeypatch.setenv("APPTAINER_DOCKER_PASSWORD", "wrong")
            with pytest.raises(Failure, match="401"):
                listing.images(place, https=False)
        finally:
            server.shutdown()
