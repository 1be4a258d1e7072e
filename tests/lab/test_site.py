"""What a site brings: firewalls, an LDAP directory, Prometheus, a mirror behind a proxy, and its
own extras.
"""

import json
import shlex

import pytest

from tests.lab.harness import Lab
from tests.support import BIN, changes, checks, hpcdeploy, needs_root, problem, run

pytestmark = [needs_root, pytest.mark.slow]

HOSTS = ["head1", "node1", "node2"]
FILE = """\
version: 1
name: site
os: debian-12
connection: lab
networks:
  cluster: {subnet: 10.77.0.0/24}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}, cpus: 1, memory: 1GiB, scratch: /local}
storage:
  home: {kind: external, path: /home}
users:
  ada: {uid: 2001}
scheduler: {}
switches:
  left: {nodes: node1}
  right: {nodes: node2}
monitoring: {scrapers: [10.77.0.200, 10.77.0.1]}
# more
"""
FIREWALLS = {"node1": "firewall-cmd --state", "node2": "ufw status | grep -x 'Status: active'"}


def more(lab, text):
    return lab.edited(("# more", text))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("site"), FILE) as lab:
        with more(
            lab,
            "extras: {a: {packages: [firewalld, netbase, ufw, slapd, ldap-utils, openssl, "
            "tinyproxy]}}",
        ):
            lab.up()
        lab.install("node1", "netbase", "firewalld")
        lab.install("node2", "ufw")
        lab.sh("node2", "ufw logging off; ufw allow ssh; ufw --force enable")
        lab.wait_until("node1", FIREWALLS["node1"] + " -q")
        lab.applied = lab.json("apply")
        yield lab


def reaches(lab, source, address, port):
    """From the switch, which is not one of the cluster's hosts."""
    connect = f"import socket; socket.create_connection(({address!r}, {port}), 2, ({source!r}, 0))"
    script = (
        f"ip address replace {source}/24 dev br-cluster; "
        f"python3 -c {shlex.quote(connect)} 2>&- && echo yes"
    )
    return lab.sh("switch", script, code=None) == "yes"


def test_the_cluster_works_behind_firewalls_that_stay_on_for_strangers(lab):
    assert checks(lab.applied, "fail") == {}
    assert changes(lab.applied)["command:firewall"] == ["node1", "node2"]
    lab.restart("node1", "node2")
    lab.wait_until("head1", "[ $(sinfo -hN -t idle | wc -l) = 2 ]")
    assert sorted(lab.as_ada("srun -N2 hostname").split()) == ["node1", "node2"]
    for (host, is_on), address in zip(FIREWALLS.items(), ("10.77.0.11", "10.77.0.12"), strict=True):
        lab.sh(host, is_on)
        open_ports = {
            (s, p)
            for s in ("200", "201")
            for p in (6818, 9100)
            if reaches(lab, f"10.77.0.{s}", address, p)
        }
        assert open_ports == {("200", 9100)}
    lab.assert_in_step()


def test_a_scraper_that_is_no_longer_declared_is_shut_out(lab):
    with lab.edited(("10.77.0.200", "10.77.0.201")):
        lab.apply()
        for address in ("10.77.0.11", "10.77.0.12"):
            assert [reaches(lab, f"10.77.0.{source}", address, 9100) for source in (200, 201)] == [
                False,
                True,
            ]
    lab.apply()


def test_every_listed_target_gives_metrics(lab):
    listed = json.loads(lab.sh("head1", "cat /etc/hpcdeploy/prometheus-targets.json"))
    assert [entry["labels"]["instance"] for entry in listed] == HOSTS
    for entry in listed:
        fetch = (
            "import urllib.request as r; "
            f"print(r.urlopen('http://{entry['targets'][0]}/metrics').read())"
        )
        assert f'nodename="{entry["labels"]["instance"]}"' in lab.sh(
            "head1", f"python3 -c {shlex.quote(fetch)}"
        )


def test_slurm_has_the_switches(lab):
    shown = lab.sh("head1", "scontrol show topology")
    assert "SwitchName=left Level=0 LinkSpeed=1 Nodes=node1" in shown
    assert "Level=1 LinkSpeed=1 Nodes=node[1-2] Switches=left,right" in shown


def test_a_job_has_a_private_scratch_folder_on_each_node_until_it_ends(lab):
    task = shlex.quote(
        'touch "$TMPDIR/data"; stat -c "%n %U %a" "$JOB_SCRATCH"; '
        'echo "/local/jobs/$SLURM_JOB_ID ada 700"'
    )
    said = lab.as_ada(f"srun -N2 sh -c {task}").splitlines()
    assert (len(said), len(set(said))) == (4, 1)
    for node in HOSTS[1:]:
        lab.wait_until(node, '[ -z "$(ls /local/jobs)" ]')


def test_a_job_neither_gets_nor_deletes_a_folder_that_was_not_made_for_it(lab):
    job = lab.as_ada("sbatch --parsable --hold -w node1 -o given --wrap 'echo [$JOB_SCRATCH]'")
    folder = f"/local/jobs/{job}"
    with lab.broken("node1", f"mkdir {folder}; echo kept > {folder}/data", f"rm -r {folder}"):
        lab.as_ada(f"scontrol release {job}")
        lab.wait_until("head1", '[ -z "$(squeue -h)" ]')
        assert lab.as_ada("cat given") == "[]"
        assert lab.sh("node1", f"stat -c %U {folder}; cat {folder}/data").split() == [
            "root",
            "kept",
        ]


def test_a_folder_with_data_is_not_made_scratch(lab):
    lab.sh("node1", "install -d -m 750 /data; mkdir -p /data/jobs/2")
    with lab.edited(("scratch: /local", "scratch: /data")):
        refusal = problem(lab.apply("--yes", "--adopt", "storage", code=2), "conflict")
    assert refusal["message"].startswith("node1: /data holds 'jobs/2'")
    assert lab.sh("node1", "stat -c %a /data") == "750"


def test_the_exporter_listens_only_on_the_clusters_network(lab):
    assert lab.sh("node1", "ss -Hltn sport = :9100 | awk '{print $4}'") == "10.77.0.11:9100"


def test_nccl_and_open_mpi_are_told_the_clusters_network_and_a_sites_own_key_wins(lab):
    assert "NCCL_SOCKET_IFNAME==eth0" in lab.sh("node1", "cat /etc/nccl.conf")
    assert lab.as_ada("srun printenv OMPI_MCA_btl_tcp_if_include") == "10.77.0.0/24"
    lab.sh("node1", "echo NCCL_SOCKET_IFNAME=eth >> /etc/nccl.conf")
    lab.apply()
    assert lab.sh("node1", "cat /etc/nccl.conf") == "NCCL_SOCKET_IFNAME=eth"


PLAYBOOK = """\
- hosts: compute
  tasks:
    - ansible.builtin.shell: echo "{{ ansible_facts.hostname }} {{ lookup('file', 'word') }}" >> /tmp/ran
"""
EXTRAS = """\
extras:
  tools:
    nodes: [head, node2]
    packages: [bzip2]
    files:
      /etc/site/motd: motd
      /etc/site/licence: {source: motd, mode: 0600, owner: ada}
    playbooks: ["play {{ x }}.yml"]
    inputs: [word]
"""


def test_extras_reach_the_selected_hosts_and_a_playbook_runs_when_it_changes(lab, tmp_path):
    folder = lab.file.parent
    for name, text in {
        "motd": "{{ not a template }} $HOME\n",
        "play {{ x }}.yml": PLAYBOOK,
        "word": "one",
    }.items():
        (folder / name).write_text(text)
    with more(lab, EXTRAS):
        assert changes(lab.apply())["package:bzip2"] == ["head1", "node2"]
        assert lab.sh(
            "node2", "cat /etc/site/motd; stat -c '%a %U' /etc/site/licence"
        ).splitlines() == [
            "{{ not a template }} $HOME",
            "600 ada",
        ]
        lab.assert_in_step()
        (folder / "word").write_text("two")
        hpcdeploy("render", lab.file, "-o", tmp_path)
        run(BIN / "ansible-playbook", "site.yml", "--limit", "node2", cwd=tmp_path / "ansible")
        assert lab.sh("node2", "cat /tmp/ran").splitlines() == ["node2 one", "node2 two"]
        lab.sh("node1", "test ! -e /tmp/ran -a ! -e /etc/site")
        (folder / "word").unlink()
        (folder / "word").mkdir()
        assert "lookup" in problem(lab.apply(code=1), "failed")["message"]
        assert changes(lab.json("plan")) == {"command:playbook 1 of tools": ["head1", "node2"]}
    with more(lab, "extras: {}"):
        lab.apply("--yes")
    assert lab.sh("node2", "ls /etc/site") == ""


LDAP = """\
cd /etc/ldap
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=head1 -addext subjectAltName=DNS:head1 -keyout key -out ca 2>&-
chown openldap key
systemctl stop slapd
cat > site.conf <<END
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
moduleload back_mdb
TLSCertificateFile /etc/ldap/ca
TLSCertificateKeyFile /etc/ldap/key
database mdb
directory /tmp
suffix dc=example,dc=org
rootdn cn=reader,dc=example,dc=org
rootpw "p4ss #word"
access to * by users read by anonymous auth
END
account() {
  printf 'dn: uid=%s,dc=example,dc=org\\nobjectClass: account\\nobjectClass: posixAccount\\n' $1
  printf 'cn: %s\\nuidNumber: %s\\ngidNumber: 3000\\nhomeDirectory: /home/%s\\n\\n' $1 $2 $1
}
{ printf 'dn: dc=example,dc=org\\nobjectClass: domain\\n\\n'; account lin 3001
  printf 'dn: cn=research,dc=example,dc=org\\nobjectClass: posixGroup\\ngidNumber: 3000\\n'; } | slapadd -f site.conf
systemd-run -q slapd -d0 -f /etc/ldap/site.conf
(umask 077; printf 'p4ss #word\\r\\n' > /root/ldap-password)
cat ca
"""
DIRECTORY = """\
directory:
  servers: ldap://head1
  base: dc=example,dc=org
  ca_file: ca.pem
  bind_dn: cn=reader,dc=example,dc=org
  password_file: /root/ldap-password
"""


def test_a_user_from_ldap_runs_a_job_and_the_password_reaches_no_output(lab, tmp_path):
    lab.install("head1", "slapd", "openssl")
    (lab.file.parent / "ca.pem").write_text(lab.sh("head1", LDAP))
    with more(lab, DIRECTORY):
        applied = hpcdeploy("apply", lab.file, "--no-validate", "--json")
        assert (
            lab.sh(
                "head1", "su - lin -c 'srun -N2 id -un' | grep -v Creating; stat -c %U /home/lin"
            ).split()
            == ["lin"] * 3
        )
        lab.assert_in_step()
        hpcdeploy("render", lab.file, "-o", tmp_path)
    rendered = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "p4ss" not in applied.stdout + applied.stderr + rendered
    assert (
        lab.sh("node1", "grep -rl p4ss /etc /var/lib/hpcdeploy | xargs stat -c %a%U | sort -u")
        == "600root"
    )


MIRROR = """\
packages:
  exclusive: true
  proxy: http://10.77.0.1:8888
  repositories:
    mirror: {url: "http://127.0.0.1:8080", signed: false}
extras: {a: {nodes: node1, packages: [zip]}}
"""


def test_a_mirror_behind_a_proxy_replaces_the_hosts_own_repositories(lab):
    """The mirror listens on the proxy's loopback, so no other way leads to it."""
    lab.install("head1", "tinyproxy")
    lab.sh(
        "head1",
        "echo 'Allow 10.77.0.0/24' >> /etc/tinyproxy/tinyproxy.conf; systemctl restart tinyproxy",
    )
    lab.sh(
        "head1",
        "systemd-run -q -u mirror python3 -m http.server -b 127.0.0.1 -d "
        "/var/lib/lab-packages 8080",
    )
    with more(lab, MIRROR):
        lab.apply("--yes", "--limit", "node1")
    assert "GET /./zip_" in lab.sh("head1", "journalctl -u mirror")
    assert "file:" not in lab.sh("node1", "apt-cache policy")
    lab.apply("--yes", "--limit", "node1")
    assert "127.0.0.1" not in lab.sh("node1", "apt-cache policy")
