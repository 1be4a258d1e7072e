"""A secret is named, never typed."""

import pytest

from hpcdeploy.components import desired_state
from hpcdeploy.spec import secrets
from hpcdeploy.spec.typed_secrets import is_secret
from hpcdeploy.state.resources import Secret

SITE = """\
os: debian-12
nodes: {head: {hosts: head, roles: [controller, login]}, c: {hosts: c1, cpus: 2, memory: 4GiB}}
users: {ada: {uid: 2001}}
"""
LDAP = "directory: {servers: 'ldaps://ldap.example.org', base: dc=org"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("HF_TOKEN", "abc", True),
        ("WANDB_API_KEY", "abc", True),
        ("AWS_SECRET_ACCESS_KEY", "wJalr/K7MDENG", True),
        ("PGPASSWORD", "abc", True),
        ("jobcomppass", "abc", True),
        ("https_proxy", "http://ada:pw@proxy:3128", True),
        ("JobCompParams", "user=a,password=b", True),
        ("HUB", "hf_" + "a" * 34, True),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", False),
        ("HF_TOKEN_PATH", "token", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/google.json", False),
        ("AccountingStoragePass", "/run/munge/munge.socket.2", False),
        ("PROXY_BYPASS", "localhost", False),
        ("NCCL_IB_PKEY", "0x8001", False),
        ("REPOSITORY", "ssh://git@example.org/a", False),
    ],
)
def test_a_secret_is_told_from_a_setting(name, value, secret):
    assert is_secret(name, value) == secret


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (f"{SITE}variables: {{HF_TOKEN: s3cret}}", "secret_variables"),
        (SITE.replace("c1,", "c1, variables: {HF_TOKEN: s3cret},"), "secret_variables"),
        (f"{SITE}environments: {{e: {{packages: a, variables: {{A_TOKEN: s3cret}}}}}}", "secret_v"),
        (f"{SITE}environments: {{e: {{file: environment.yml}}}}", "secret_variables"),
        (f"{SITE}scheduler: {{settings: {{JobCompPass: s3cret}}}}", "secret_settings"),
        (f"{SITE}{LDAP}, settings: {{ldap_default_authtok: s3cret}}}}", "password_file"),
    ],
)
def test_a_typed_secret_is_refused_with_its_place_and_is_not_repeated(
    errors, tmp_path, text, remedy
):
    conda = "channels: [c]\ndependencies: [a]\nvariables: {HF_TOKEN: s3cret}\n"
    (tmp_path / "environment.yml").write_text(conda)
    (error,) = errors(text)
    assert (error.code, remedy in error.remedy) == ("secret", True)
    assert "s3cret" not in str(error)


def test_every_file_that_hosts_get_a_copy_of_is_in_the_list_and_closed_to_others(load):
    cluster = load(
        f"{SITE}{LDAP}, bind_dn: cn=a, password_file: /root/ldap}}\n"
        "secret_variables: {HF_TOKEN: {file: /root/token, group: ada}}\n"
        "scheduler: {secret_settings: {JobCompPass: /root/jobs}}\n"
        "monitoring:\n  server: head\n  scrapers: 192.0.2.1\n  webhook_file: /root/hook\n"
        "  mail: {to: a@b.org, sender: a@b.org, server: 'b.org:25', password_file: /root/mail}\n"
    )
    parts = desired_state(cluster, {}, cluster.hosts.values())
    copies = {r for part in parts for r in part.resources if isinstance(r, Secret)}
    named = {copy.source for copy in copies if "munge" not in copy.source}
    assert named == set(secrets.files(cluster).values())
    assert len(named) == 5
    assert [copy.name for copy in copies if copy.mode & 0o007] == []
