import json
import os
import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpcdeploy.base.problems import BadInput
from hpcdeploy.importers.inventory import from_inventory
from hpcdeploy.remote.route import route
from tests.importing import said, written
from tests.support import NO_ROUTE, SAMPLES, hpcdeploy, hpcdeploy_json, problem

INI = """\
; Café
[head]
boss ansible_host=192.0.2.1 ansible_port=2222

[gpu_nodes]
g[08:10] ansible_host="{{ inventory_hostname }}.example.org"

[cpu]
c[a:b]

[compute:children]
gpu_nodes
cpu

[all:vars]
ansible_user=admin
ansible_ssh_common_args='-o ProxyCommand="ssh -W %h:%p -q me@gate"'

[cpu:vars]
ansible_user=other  # on the old ones
"""
YAML = """\
all:
  vars:
    ansible_user: admin
    ansible_ssh_common_args: -J me@gate
  children:
    head:
      hosts:
        boss: {ansible_host: 192.0.2.1, ansible_port: 2222}
    compute:
      children:
        gpu_nodes:
          hosts:
            g[08:10]:
              ansible_host: "{{inventory_hostname}}.example.org"
        cpu:
          vars: {ansible_user: other}
          hosts:
            c[a:b]:
"""


@pytest.fixture
def imported(tmp_path):
    def imported(text, name="hosts"):
        (tmp_path / name).write_bytes(
            text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        )
        site = from_inventory(tmp_path / name)
        return site, written(site, tmp_path)

    return imported


def ways(cluster):
    routes = {name: route(cluster, host) for name, host in cluster.hosts.items()}
    return {name: (way.user, way.address, way.port) for name, way in routes.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hosts", INI),
        ("hosts.ini", INI.replace("\n", " \r\n").encode("utf-8-sig")),
        ("hosts.yml", YAML),
        ("hosts", f"# No ending tells.\n{YAML}".replace("\n", "\r\n").encode("utf-8-sig")),
    ],
    ids=["ini", "ini from windows", "yaml", "yaml from windows"],
)
def test_groups_roles_and_the_way_to_each_host_carry_over(imported, name, content):
    site, cluster = imported(content, name)
    assert {
        name: (group.spec.hosts, group.spec.roles) for name, group in cluster.groups.items()
    } == {
        "head": (("boss",), ("controller",)),
        "gpu_nodes": (("g08", "g09", "g10"), ("compute",)),
        "cpu": (("ca", "cb"), ("compute",)),
    }
    assert len(cluster.select(["compute"])) == 5
    assert [ways(cluster)[host] for host in ("boss", "g09", "ca")] == [
        ("admin", "192.0.2.1", 2222),
        ("admin", "g09.example.org", None),
        ("other", "ca", None),
    ]
    assert (cluster.spec.ssh.jump, cluster.spec.manage, site.problems) == ("me@gate", (), [])


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="no samples")
@pytest.mark.parametrize("name", ["galaxy-tacc.yaml", "nki-kosmos.ini"])
def test_a_real_inventory_imports_with_its_counts(tmp_path, name):
    expected = json.loads((SAMPLES / "sites/inventory/expected.json").read_text())[name]
    site = from_inventory(SAMPLES / "sites/inventory" / name)
    cluster = written(site, tmp_path)
    empty = [
        group for group in expected["groups"] if f"The group {group} is not carried" in said(site)
    ]
    counts = {
        group: 0 if group in empty else len(cluster.select([group])) for group in expected["groups"]
    }
    assert {"hosts": len(cluster.hosts), "groups": counts} == expected


def test_any_address_still_leads_to_its_host(imported):
    targets = [
        "10.0.0.255",
        "10.0.1.7",
        "10.9.0.0",
        "192.0.2.9",
        "127.0.0.1",
        "fd00::5",
        "203.0.113.1",
        "203.0.113.1",
    ]
    _, cluster = imported(
        "10.0.3.3\n" + "".join(f"h{i} ansible_host={target}\n" for i, target in enumerate(targets))
    )
    assert [way[1] for way in ways(cluster).values()] == ["10.0.3.3", *targets]


def test_variables_beside_the_inventory_apply_in_ansibles_order(imported, tmp_path):
    for path, text in {
        "group_vars/all/login.yml": "ansible_user: everyone\nansible_port: 2200",
        "group_vars/all/vault.yml": "$ANSIBLE_VAULT;1.1;AES256\n3132",
        "host_vars/b.example.org": "ansible_user: own",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    site, cluster = imported(
        "[g]\na\nb.example.org ansible_user=x\nc ansible_user=inline\n[g:vars]\nansible_user=x"
    )
    assert [way[::2] for way in ways(cluster).values()] == [
        ("everyone", 2200),
        ("own", 2200),
        ("inline", 2200),
    ]
    assert "vault.yml is not carried over: it is encrypted" in said(site)


def test_a_folder_is_read_file_by_file(tmp_path):
    (tmp_path / "in").mkdir()
    for name, text in {
        "1.ini": "[a]\nx",
        "2.yml": "a: {hosts: {007: }}",
        "README.md": "Our hosts",
    }.items():
        (tmp_path / "in" / name).write_text(text)
    assert [
        host.name for host in written(from_inventory(tmp_path / "in"), tmp_path).select(["a"])
    ] == ["007", "x"]


def test_names_that_clash_are_mended_or_listed(imported):
    site, cluster = imported(
        "[db]\ndb\nDB\nother\n[_odd]\nother\n[alone]\nalone\n[none]\n[x]\nfd00::1"
    )
    assert list(cluster.hosts) == ["alone", "db", "other"]
    assert {name: len(cluster.select([name])) for name in cluster.spec.sets} == {
        "db-2": 2,
        "odd": 1,
    }
    assert [problem.line for problem in site.problems if problem.line] == [3, 11]


def test_a_script_is_never_run(tmp_path):
    script = tmp_path / "hosts"
    for text, code in (("#!/bin/sh\n", 2), ("", 0)):
        script.write_text(f"{text}true\n[ran]\nx;touch${{IFS}}ran\n")
        script.chmod(0o755)
        (tmp_path / "ansible.cfg").write_text("[defaults]\nlog_path=ran\n[broken")
        options = {
            "cwd": tmp_path,
            "prefix": NO_ROUTE,
            "env": {**os.environ, "HOME": str(tmp_path)},
        }
        document = hpcdeploy_json("init", "--from-inventory", script, code=code, **options)
        assert not code or "ansible-inventory" in problem(document, "dynamic")["remedy"]
    assert {path.name for path in tmp_path.iterdir()} == {
        "hosts",
        "ansible.cfg",
        "cluster.yaml",
        "cluster.schema.json",
    }


def test_no_password_reaches_any_output(tmp_path):
    (tmp_path / "h.yml").write_text(
        "all:\n  hosts:\n    a-b: {ansible_password: hunter2, db: {key: hunter2}}\n"
        "    c:\n      ansible_user: !vault |\n        $ANSIBLE_VAULT;1.1;AES256\n        hunter2\n"
    )
    done = hpcdeploy("init", "--from-inventory", "h.yml", cwd=tmp_path, prefix=NO_ROUTE)
    assert all(
        words in done.stderr for words in ("ansible_password of a-b", "ansible_user of c", "(db)")
    )
    assert "hunter2" not in done.stdout + done.stderr + (tmp_path / "cluster.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("a\nn[1:999999999]", 2, "more than 100,000 hosts"),
        ("all:\n  hosts:\n    a:\n    r[1:999]n[1:999]:", 4, "more than 100,000 hosts"),
        ("n" + "[a:z]" * 9, 1, "more than 100,000 hosts"),
        ("".join(f"[g{i}:children]\ng{i + 1}\n" for i in range(40)), 65, "more than 32 deep"),
        ("[a:children]\nb\n[b:children]\na", 4, "loop"),
        ("[a:children]\nb", 2, "undefined group"),
        ("a\nb ansible_password=my hunter2", 2, "Expected key=value"),
        ("a\nb ansible_password='hunter2", 2, "host definition"),
        ("[a]\nansible_password=hunter2", 2, "stands where a host is expected"),
        ("all:\n  hosts:\n    a: hunter2", 1, "expected dictionary"),
        ("all:\n  children:\n    g:\n      hosts: [a]", 3, "requires a dictionary"),
        ("all:\n\thosts:", 2, "tab"),
        ("plugin: amazon.aws.aws_ec2", 1, "runs none"),
        ("[empty]", 1, "no hosts"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_read_is_refused_at_its_line(imported, text, line, words):
    with pytest.raises(BadInput) as refusal:
        imported(text)
    (found,) = refusal.value.problems
    assert (found.line, words in str(found), "hunter2" in str(found)) == (line, True, False), found


_WORDS = """[all] [cpu] [compute] [gpu:children] [ungrouped] [a] [all:vars] a a:22 all compute cpu gpu 1.2.3.4 ::1 é
    n[1:2] n[2:1] n[1:4:0] ansible_host=a ansible_host=::2 ansible_host=10.0.0.1 ansible_host=_ ansible_port=0
    ansible_user=[1] ansible_connection=local ansible_ssh_common_args=-J hosts: vars: - {} # '"""
_LINES = st.lists(
    st.sampled_from(_WORDS.split()) | st.text(max_size=3), min_size=1, max_size=3
).map(" ".join)


@settings(
    derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.sampled_from([INI, YAML, "a"]), st.lists(st.tuples(st.integers(0, 20), _LINES), max_size=4)
)
def test_any_edit_gives_a_file_that_lint_takes_or_a_located_error(tmp_path, text, edits):
    lines = text.splitlines()
    for index, line in edits:
        lines.insert(index, line)
    (tmp_path / "hosts").write_text("\n".join(lines))
    try:
        site = from_inventory(tmp_path / "hosts")
    except BadInput as refusal:
        problems = refusal.problems
        assert all(problem.line and problem.remedy for problem in problems)
    else:
        assert written(site, tmp_path).hosts.keys() == site.nodes.keys()
