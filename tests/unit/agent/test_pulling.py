"""Images by URI. The registry and Apptainer are stand-ins here, and real in the lab's test."""

import hashlib
import json
import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hpcdeploy.agent import registry
from hpcdeploy.agent.jobs import apptainer
from hpcdeploy.agent.jobs.site import JobSite
from hpcdeploy.base import image_uri
from hpcdeploy.base.problems import BadInput, Failure
from hpcdeploy.components import jobs
from hpcdeploy.components.component import Site
from tests.standins import write_programs
from tests.support import problem
from tests.unit.agent.test_own_environment import BARE

APPTAINER = """
case $1 in
  pull) for word; do file=$uri; uri=$word; done; echo "$uri" | tee -a "$HOME/pulls" > "$file" ;;
  verify) exit 1 ;;
  *) cat "$4" ;;
esac
"""


@pytest.fixture
def tags():
    """Gives the registry's address, and its manifests by tag."""
    manifests = {"v1": b"{}"}

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            body = manifests.get(self.path.rpartition("/")[2])
            self.send_response(200 if body else 404)
            self.end_headers()
            self.wfile.write(body or b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", manifests
        server.shutdown()


@pytest.fixture
def own(tmp_path):
    return {"PATH": f"{write_programs(tmp_path / 'bin', apptainer=APPTAINER)}:/usr/bin:/bin"}


def test_an_image_is_pulled_by_digest_once_and_again_when_its_tag_moves(user, tags, own, tmp_path):
    command = user(BARE)
    address, manifests = tags
    line = f"submit --wait --no-https --image docker://{address}/lab/torch:v1 -- true"
    printed = [command(line, **own), command(line, **own)]
    manifests["v1"] = b"{ }"
    printed.append(command(line, **own))
    old, new = (
        f"docker://{address}/lab/torch@sha256:{hashlib.sha256(body).hexdigest()}\n"
        for body in (b"{}", b"{ }")
    )
    assert printed == [old, old, new]
    assert (tmp_path / "pulls").read_text() == old + new
    missing = command(line.replace(":v1", ":v2").replace("--wait", "--json"), code=1, **own)
    assert "404" in problem(missing, "registry")["message"]


def test_a_login_host_pulls_and_keeps_nothing_that_the_sites_key_rejects(user, own, tmp_path):
    command = user(BARE)
    line = "image pull oras://localhost/lab/torch:v1 --json"
    assert command(line, **own)["images"][0]["file"] == str(tmp_path / "torch.sif")
    (tmp_path / "torch.sif").unlink()
    site = json.loads((tmp_path / "prefix/site.json").read_text())
    site["registry"] = {"uri": "oras://localhost/lab", "https": True, "public_key": "key"}
    (tmp_path / "prefix/site.json").write_text(json.dumps(site))
    assert "Verifying" in problem(command(line, code=1, **own), "image")["message"]
    assert not list(tmp_path.glob("*torch.sif*"))


@pytest.fixture
def without_apptainer(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return JobSite("oak", "/opt", "none", False, [], [], [], False, {})


@pytest.mark.parametrize(("served", "said"), [(b"other", "wrong sha256"), (None, "Not Found")])
def test_only_the_pinned_installer_is_run_and_a_failure_leaves_nothing(
    without_apptainer, tags, served, said
):
    address, files = tags
    files[apptainer._INSTALLER] = served
    with pytest.raises(Failure, match=said):
        apptainer.fetch(replace(without_apptainer, channels=[f"http://{address}/main"]))
    assert [path.name for path in apptainer.in_cache().parents[1].rglob("*")] == ["bin"]


def test_no_job_is_queued_for_an_apptainer_that_the_host_would_not_let_run(
    without_apptainer, tmp_path
):
    (setting := tmp_path / "kernel/apparmor_restrict_unprivileged_userns").parent.mkdir()
    setting.write_text("0\n")
    apptainer.check_for_jobs(without_apptainer, tmp_path)
    setting.write_text("1\n")
    apptainer.check_for_jobs(replace(without_apptainer, apptainer_hosts="node1"), tmp_path)
    with pytest.raises(BadInput, match="apparmor_restrict_unprivileged_userns is 1"):
        apptainer.check_for_jobs(without_apptainer, tmp_path)


def test_the_site_file_has_the_channels_that_a_login_host_could_reach(load):
    channels = json.dumps(["./channel", "https://example.org/c/", "conda-forge"])
    cluster = load(f"{BARE}    software: {{channels: {channels}}}")
    mirror, named = jobs.describe(Site(cluster, {})).channels
    assert mirror == "https://example.org/c"
    assert re.fullmatch("https://.*/conda-forge", named)


@pytest.mark.parametrize(
    ("uri", "asked"),
    [
        ("docker://python", "docker.io library/python/manifests/latest"),
        ("docker://pytorch/pytorch:2", "docker.io pytorch/pytorch/manifests/2"),
        ("docker://localhost/a/b:c", "localhost a/b/manifests/c"),
    ],
)
def test_a_short_name_means_what_it_does_to_docker(monkeypatch, uri, asked):
    class Client:
        def __init__(self, host, https, logs_in):
            self.host = host

        def read(self, path, accepted):
            return f"{self.host} {path}".encode(), ""

    monkeypatch.setattr(registry, "Client", Client)
    digest = registry.manifest_digest(image_uri.image(uri), True)
    assert digest == f"sha256:{hashlib.sha256(asked.encode()).hexdigest()}"
