"""A registry's login, from where Apptainer takes it."""

from __future__ import annotations

import base64
import json
import os
import subprocess
from pathlib import Path
from urllib.parse import urlsplit


def registry_login(host: str) -> str | None:
    """As `user:password` in base64."""
    if user := os.environ.get("APPTAINER_DOCKER_USERNAME"):
        return _encoded(user, os.environ.get("APPTAINER_DOCKER_PASSWORD", ""))
    for name in (".apptainer/docker-config.json", ".docker/config.json"):
        if (path := Path.home() / name).is_file() and (login := _from_config(path, host)):
            return login
    return None


def _from_config(path: Path, host: str) -> str | None:
    config = json.loads(path.read_bytes())
    entries = config.get("auths", {})
    # A key may be a URL, and Docker Hub's is that of its index.
    keys = [key for key in entries if (urlsplit(key).netloc or key) in (host, f"index.{host}")]
    key = keys[0] if keys else host
    if helper := config.get("credHelpers", {}).get(host) or config.get("credsStore"):
        command = [f"docker-credential-{helper}", "get"]
        done = subprocess.run(command, input=key, capture_output=True, text=True)
        if not done.returncode:
            found = json.loads(done.stdout)
            return _encoded(found["Username"], found["Secret"])
    login: str | None = entries.get(key, {}).get("auth")
    return login


def _encoded(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode()).decode()
