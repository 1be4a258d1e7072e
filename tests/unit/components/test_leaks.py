"""Nothing is opened to more hosts or users than the file says."""

import stat

import pytest

from hpcdeploy import api
from hpcdeploy.components import desired_state
from hpcdeploy.spec import loader
from tests.support import run

SITE = """
    os: debian-12
    networks: {mgmt: {subnet: 10.0.0.0/24}}
    nodes:
      head: {hosts: head, roles: [controller, login], addresses: {mgmt: 10.0.0.1}}
      store: {hosts: store, roles: [storage], addresses: {mgmt: 10.0.0.2}}
      gpu: {hosts: "gpu[1-2]", addresses: {mgmt: 10.0.0.10 + n}}
    users: {ada: {uid: 2001, home: /users/ada}}
"""


def resources(cluster, host):
    parts = desired_state(cluster, {}, cluster.hosts.values())
    return {r.id: r for part in parts if part.host == host for r in part.resources}


def nfs(more=""):
    return f"{SITE}    storage: {{home: {{kind: nfs, server: store, path: /users{more}}}}}\n"


@pytest.mark.parametrize(
    ("more", "writer", "with_root"),
    [
        ("", "store", []),
        (", export: /srv/users, nodes: [head, gpu]", "head", ["10.0.0.1"]),
        (", export: /srv/users, nodes: gpu", "gpu1", ["10.0.0.11"]),
    ],
)
def test_root_is_squashed_but_on_the_one_host_that_writes(load, more, writer, with_root):
    cluster = load(nfs(more))
    exports = resources(cluster, "store")["file:/etc/exports.d/hpcdeploy-test.exports"]
    lines = [line.split() for line in exports.content.decode().splitlines()[1:]]
    assert [a for line in lines if "no_root_squash" in line[1] for a in line[2:]] == with_root
    assert any("10.0.0.12" in line and line[1].endswith(",root_squash") for line in lines)
    homes = {host: resources(cluster, host).get("command:home of ada") for host in cluster.hosts}
    assert [host for host, home in homes.items() if home and home.storage] == [writer]


def test_shared_storage_has_no_setuid_or_devices_unless_the_site_says_so(load):
    assert ",nosuid,nodev'" in resources(load(nfs()), "gpu1")["command:mount /users"].script
    cluster = load(nfs(", no_root_squash: all, options: [suid]"))
    assert ".service,nodev,suid'" in resources(cluster, "gpu1")["command:mount /users"].script
    exports = resources(cluster, "store")["file:/etc/exports.d/hpcdeploy-test.exports"]
    assert b",root_squash" not in exports.content


@pytest.mark.parametrize("folder", ["/", "/etc", "/root/data", "/srv/../var"])
def test_a_servers_own_system_is_not_exported(errors, folder):
    assert [e.path for e in errors(nfs(f", export: {folder}"))] == ["storage.home.export"]


@pytest.mark.parametrize("folder", ["/root", "/opt", "/opt/hpcdeploy", "/home", "/users", "/etc/x"])
def test_scratch_is_no_folder_that_holds_something_else(errors, folder):
    text = SITE.replace('"gpu[1-2]",', f'"gpu[1-2]", scratch: {folder},')
    assert [e.path for e in errors(text)] == ["nodes.gpu.scratch"]


@pytest.mark.parametrize(
    ("source", "given", "on_hosts"),
    [
        (0o600, "token", 0o600),
        (0o750, "token", 0o750),
        (0o644, "{source: token, mode: 0400}", 0o400),
    ],
)
def test_a_copy_is_no_more_readable_than_its_source_or_its_mode(
    write, tmp_path, source, given, on_hosts
):
    (tmp_path / "token").write_text("s3cret\n")
    (tmp_path / "token").chmod(source)
    file = write(f"{SITE}    extras: {{site: {{files: {{/etc/token: {given}}}}}}}")
    assert resources(loader.load(file)[0], "gpu1")["file:/etc/token"].mode == on_hosts
    api.render(api.load(file), tmp_path / "out")
    files = filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*"))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in files if b"s3cret" in path.read_bytes()}
    assert modes == {0o600}


def test_a_private_file_of_slurms_is_slurms_alone_unless_users_have_to_read_it(write, tmp_path):
    for name in ("acct_gather.conf", "plugstack.conf"):
        (tmp_path / name).touch(0o600)
    file = write(f"{SITE}    scheduler: {{files: [acct_gather.conf, plugstack.conf]}}")
    cluster, warnings = loader.load(file)
    own = resources(cluster, "head")
    files = own["file:/etc/slurm/acct_gather.conf"], own["file:/etc/slurm/plugstack.conf"]
    assert [(file.owner, file.mode) for file in files] == [("slurm", 0o600), ("root", 0o644)]
    assert [w.message for w in warnings if "private" in w.message] == [
        "plugstack.conf is private here, but Slurm needs every user to read its copy."
    ]


@pytest.mark.parametrize(
    ("text", "site_arguments", "listens"),
    [
        (SITE, "", "LISTEN=--web.listen-address=10.0.0.11:9100\n"),
        (SITE, "--web.listen-address=:9100", ""),
        (
            "    os: debian-12\n    nodes: {gpu: {hosts: gpu1}}\n",
            "",
            "LISTEN=--web.listen-address=127.0.0.1:9100\n",
        ),
    ],
)
def test_an_exporter_listens_on_the_clusters_network_alone(
    load, tmp_path, text, site_arguments, listens
):
    own = resources(load(f"{text}    monitoring: {{}}"), "gpu1")
    script = own["file:/usr/local/sbin/hpcdeploy-exporter-address"].content.decode()
    ip = "ip() { [ $5 = 10.0.0.0/24 ] && echo '2: eth0    inet 10.0.0.11/24 scope global'; }\n"
    script = ip + script.replace("/run/", f"{tmp_path}/")
    run("sh", "-ec", script, "sh", "node", "9100", env={"ARGS": site_arguments})
    assert (tmp_path / "hpcdeploy-node-exporter").read_text() == listens


def test_every_key_of_the_file_is_offered_for_an_unknown_one(errors):
    (error,) = errors("zzzzzz: 1")
    assert {"extras", "variables", "checks"} <= set(
        error.remedy.replace(".", ",").replace(",", "").split()
    )
