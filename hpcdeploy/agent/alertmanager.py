"""Writes Alertmanager's configuration as it starts, since that holds secrets which only hosts have.

Every user of the host can reach its port, and could read the webhook's URL there or silence an
alert. So it asks for a password.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import secrets
import shutil
import string
import sys
from pathlib import Path
from typing import Any

from hpcdeploy.base.text import decode

USER = "prometheus"


def _write(path: Path, text: str) -> None:
    with open(
        path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)
    ) as file:
        file.write(text)
    shutil.chown(path, USER)


def _bcrypt(password: str) -> str:
    crypt = ctypes.CDLL("libcrypt.so.1").crypt
    crypt.restype = ctypes.c_char_p
    salt = "".join(secrets.choice(string.ascii_letters) for _ in range(22))
    hashed: bytes = crypt(password.encode(), f"$2b$05${salt}".encode())
    return hashed.decode()


def webhook_url(saved: bytes) -> str:
    """Alertmanager would write one that it cannot use to the journal."""
    lines = [line.strip() for line in decode(saved).splitlines()]
    urls = [line for line in lines if line and not line.startswith("#")]
    if len(urls) != 1 or not re.fullmatch(r"https?://[!-~]+", urls[0]):
        sys.exit("`monitoring.webhook_file` must hold one http or https URL, and nothing else")
    return urls[0]


def main(folder: str, mail: dict[str, Any] | None, has_webhook: bool) -> int:
    here = Path(folder)
    if not (here / "password").exists():
        _write(here / "password", secrets.token_hex(16))
    users = {USER: _bcrypt((here / "password").read_text())}
    _write(here / "web.yml", json.dumps({"basic_auth_users": users}))
    receiver: dict[str, Any] = {"name": "admins"}
    if has_webhook:
        receiver["webhook_configs"] = [{"url": webhook_url((here / "webhook").read_bytes())}]
    if mail:
        if "auth_username" in mail:
            mail["auth_password"] = decode((here / "mail-password").read_bytes()).strip("\r\n")
        receiver["email_configs"] = [{**mail, "send_resolved": True}]
    route = {"receiver": "admins", "group_by": ["alertname"], "group_wait": "20s"}
    _write(here / "alertmanager.yml", json.dumps({"route": route, "receivers": [receiver]}))
    return 0
