"""What was granted can be taken back, and nothing is opened to more people than the file says."""

import contextlib
import re
import stat

import pytest

from tests.regressions.site import LONGER_JOBS, said
from tests.support import needs_root

pytestmark = [needs_root, pytest.mark.regressions]

HOSTS = ["head1", "node1", "node2"]
STORAGE = """\
version: 1
name: site
os: debian-12
networks: {mgmt: {subnet: 192.0.2.0/24}}
nodes:
  store: {hosts: store, roles: [storage], addresses: {mgmt: 192.0.2.1}}
  gpu: {hosts: "gpu[1-2]", addresses: {mgmt: 192.0.2.10 + n}}
storage:
  home: {kind: nfs, server: store, path: /users}
"""


def logs_in(site, user, key):
    options = f"-F none -i /root/{key} -o BatchMode=yes -o StrictHostKeyChecking=no"
    return site.sh("head1", f"ssh {options} {user}@head1 id -un", code=None) == user


def without_lin(site):
    site.file.write_text(re.sub(r"  lin: .*\n", "", site.file.read_text()))


@contextlib.contextmanager
def renamed(site, name):
    """A lab is found by its cluster's name, so the other name is made to lead to it."""
    link = site.folder.with_name(site.folder.name.replace("site", name))
    link.symlink_to(site.folder)
    site.edit(("name: site", f"name: {name}"))
    try:
        yield
    finally:
        link.unlink()
        site.edit((f"name: {name}", "name: site"))


def rendered(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_group_that_the_file_takes_away_is_revoked_and_groups_are_in_the_plan(site):
    site.edit(("[video, sudo]", "[video]"))
    plan = site.run("plan")
    site.deploy()
    assert {site.sh(host, "id -nG ada") for host in HOSTS} == {"ada video"}
    assert "sudo" in said(plan["changes"])
    site.edit(("users:\n", "users:\n  sam: {uid: 2003, account: vision, groups: audio}\n"))
    assert "audio" in said(site.run("plan")["changes"])


@pytest.mark.parametrize("moved", ["2005", "2002, gid: 2005", "2002, home: /home/other"])
def test_another_uid_gid_or_home_is_refused_without_adopt(site, moved):
    before = site.sh("node1", "getent passwd lin")
    site.edit(("uid: 2002", f"uid: {moved}"))
    refusal = site.apply()
    assert site.sh("node1", "getent passwd lin") == before
    assert "--adopt users" in said(refusal["problems"])


def test_another_uid_comes_to_all_hosts_or_to_none(site):
    site.sh("head1", "systemd-run -q --uid=lin sleep 600")
    site.edit(("uid: 2002", "uid: 2005"))
    site.apply("--adopt", "users", "--yes")
    assert {site.sh(host, "id -u lin") for host in HOSTS} == {"2002"}


def test_a_uid_that_was_someones_is_not_given_out_unasked(site):
    site.edit(("uid: 2002", "uid: 2005"))
    site.deploy("--adopt", "users")
    site.edit(("users:\n", "users:\n  sam: {uid: 2002, account: vision}\n"))
    question = site.apply()
    assert site.sh("node1", "id -u sam", code=None) == ""
    assert "lin" in said(question["problems"])


def test_a_key_is_revoked_though_its_owner_saved_the_file_with_crlf(site, keys):
    site.as_ada(r"touch .ssh/authorized_keys; sed -i 's/$/\r/' .ssh/authorized_keys")
    assert logs_in(site, "ada", "first")
    site.edit((f", ssh_keys: [{keys['first'][1]}]", ""))
    site.deploy()
    assert not logs_in(site, "ada", "first")


def test_one_users_home_holds_back_no_other_change(site, keys):
    site.as_ada("chmod 500 .ssh")
    assert logs_in(site, "lin", "second")
    site.edit((keys["first"][1], keys["third"][1]), (keys["second"][1], keys["third"][1]))
    site.edit(LONGER_JOBS)
    site.apply("--yes")
    assert not logs_in(site, "lin", "second")
    assert site.sh("head1", "sinfo -h -o %l") == "45:00"


def test_a_removed_user_with_a_job_starts_nothing_new_and_holds_nothing_back(site):
    job = site.start_job("lin")
    without_lin(site)
    site.edit((", speech: {}", ""))
    plan = site.run("plan")
    site.apply("--yes")
    submit = "setpriv --reuid 2002 --regid 2002 --clear-groups sbatch -D /tmp --wrap true"
    assert "Submitted" not in site.sh("head1", submit, code=None)
    assert f"job {job}" in said(plan)
    site.edit(LONGER_JOBS)
    site.deploy()
    assert site.sh("head1", "sinfo -h -o %l") == "45:00"


def test_an_older_copy_of_the_file_lets_no_removed_user_back_in(site):
    older = site.file.read_text()
    without_lin(site)
    site.deploy()
    site.file.write_text(older)
    question = site.apply()
    assert not logs_in(site, "lin", "second")
    assert "entry 2" in said(question["problems"])


def test_the_file_of_another_cluster_changes_nothing(site):
    users = "users:\n  eve: {uid: 2009, groups: sudo}\n  ada: {uid: 2001}\n"
    site.file.write_text(site.file.read_text().partition("users:")[0] + users)
    with renamed(site, "other"):
        refusal = site.apply()
    assert site.sh("head1", "id eve", code=None) == ""
    assert logs_in(site, "ada", "first")
    assert "belong to the cluster site" in said(refusal["problems"])


def test_a_new_name_is_refused_before_any_change(site):
    with renamed(site, "other"):
        refusal = site.apply("--adopt", "scheduler", "--yes")
    assert site.sh("head1", "systemctl is-active slurmctld", code=None) == "active"
    assert (refusal["code"], site.run("plan")["changes"]) == (2, [])


def test_a_rendered_copy_is_no_more_readable_than_its_mode(offline, tmp_path):
    (tmp_path / "token").write_text("s3cret\n")
    extras = "extras: {site: {files: {/etc/token: {source: token, mode: 0400}}}}\n"
    assert offline(STORAGE + extras, "render", "-o", "out")["ok"]
    copies = [path for path in rendered(tmp_path / "out") if b"s3cret" in path.read_bytes()]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in copies} == {0}


def test_a_copy_on_hosts_is_no_more_readable_than_its_source(site):
    site.file.with_name("token").write_text("s3cret\n")
    site.file.with_name("token").chmod(0o600)
    site.edit(("variables:", "extras: {site: {files: {/etc/token: token}}}\nvariables:"))
    site.deploy()
    assert {site.sh(host, "stat -c %a /etc/token") for host in HOSTS} == {"600"}


def test_nfs_squashes_root_and_is_mounted_without_setuid_or_devices(offline, tmp_path):
    assert offline(STORAGE, "render", "-o", "out")["ok"]
    text = "".join(path.read_text() for path in rendered(tmp_path / "out"))
    exports = re.findall(r"(?m)^/users .*192\.0\.2\.11.*", text)
    assert ["no_root_squash" in line for line in exports] == [False]
    assert "nosuid,nodev" in text


def test_lint_refuses_to_export_the_servers_root(offline):
    assert offline(STORAGE, "lint")["ok"]
    assert not offline(STORAGE.replace("path: /users", "path: /users, export: /"), "lint")["ok"]


def test_the_exporter_listens_on_the_clusters_network_alone(site):
    site.edit(("variables:", "monitoring: {}\nvariables:"))
    site.up()
    site.deploy()
    listening = site.sh("node1", "ss -Hltn sport = :9100").splitlines()
    assert [line.split()[3] for line in listening] == ["10.77.0.11:9100"]
