"""The registry client, against a server that behaves as hosted registries do."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hpcdeploy.agent.registry_login import registry_login
from hpcdeploy.base import image_uri
from hpcdeploy.images import listing
from tests.standins import write_programs

SIF = {"layers": [{"mediaType": "application/vnd.sylabs.sif.layer.v1.sif", "digest": "sha256:1"}]}


def test_one_token_serves_all_tags_and_neither_a_429_nor_an_unpushed_image_ends_the_list():
    asked = []

    class Hosted(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            status, document = 200, SIF
            if self.path.startswith("/token"):
                document = {"token": "t"}
            elif "/lab/new/" in self.path or "_catalog" in self.path:
                status = 403
            elif self.headers["Authorization"] != "Bearer t":
                status = 401
            elif self.path.endswith("/list"):
                document = {"tags": [str(number) for number in range(20)]}
            elif self.path.endswith("/7") and asked.count(self.path) == 1:
                status = 429
            self.send_response(status)
            self.send_header("WWW-Authenticate", 'Bearer realm="/token"')
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hosted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            place = image_uri.registry(f"oras://127.0.0.1:{server.server_port}/lab")
            assert len(listing.images(place, False, ["lab/a", "lab/new"])) == 20
        finally:
            server.shutdown()
    assert sum(path.startswith("/token") for path in asked) == 1


@pytest.mark.parametrize(
    "config",
    [
        {"credHelpers": {"hub.example": "site"}},
        {"credsStore": "site"},
        {"auths": {"https://index.hub.example/v1/": {"auth": "YTpi"}}},
    ],
)
def test_a_login_is_found_where_docker_keeps_it(tmp_path, monkeypatch, config):
    helper = {"docker-credential-site": """echo '{"Username": "a", "Secret": "b"}'"""}
    monkeypatch.setenv("PATH", f"{write_programs(tmp_path / 'bin', **helper)}:{os.defpath}")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text(json.dumps(config))
    assert registry_login("hub.example") == "YTpi"
