"""`ssh_keys` may name files."""

import pytest

from hpcdeploy.components import desired_state
from hpcdeploy.state.grants import keys_file

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl ada"
SITE = "os: debian-12\nnodes: {a: {hosts: h}}\nusers: {ada: {uid: 2001, ssh_keys: [%s]}}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hosts_get_the_keys_of_a_file_beside_those_that_are_typed(load, tmp_path, encoding):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/ada.PUB").write_text(f"# laptop\r\n{KEY}\r\n\r\n{KEY}2\r\n", encoding)
    cluster = load(SITE % f"keys/ada.PUB, '{KEY}.pub'")
    parts = desired_state(cluster, {}, cluster.hosts.values())
    (file,) = (r for part in parts for r in part.resources if r.name == keys_file("ada"))
    assert file.content.decode().splitlines() == [KEY, f"{KEY}2", f"{KEY}.pub"]


@pytest.mark.parametrize("text", [None, "", "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1r\n"])
def test_a_file_without_a_public_key_is_named_and_not_shown(errors, tmp_path, text):
    if text is not None:
        (tmp_path / "ada.pub").write_text(text)
    (error,) = errors(SITE % "ada.pub")
    assert error.file == str(tmp_path / "ada.pub")
    assert "b3Blb" not in str(error)
