"""What needs a kernel of its own. The tests share three VMs, and run in order."""

import json
import shlex

import pytest

from tests.lab import drivers
from tests.lab.harness import Lab
from tests.support import changes, checks, finding, needs_root, problem

pytestmark = [needs_root, pytest.mark.vm]

NODES = ["node1", "node2"]
HOSTS = ["head1", *NODES]
TARGET = "iqn.2026-01.org.example:data"
FILE = f"""\
version: 1
name: metal
os: debian-12
connection: lab
ssh: {{network: mgmt}}
networks:
  mgmt: {{subnet: 10.77.0.0/24, mtu: 9000}}
  fabric: {{kind: roce, subnet: 10.78.0.0/24, interface: rail0, mtu: 9000}}
  tagged: {{subnet: 10.79.0.0/24}}
nodes:
  head: {{hosts: head1, roles: [controller, login, storage], addresses: {{mgmt: 10.77.0.1}}}}
  compute:
    hosts: node[1-2]
    addresses: {{mgmt: 10.77.0.10 + n, fabric: 10.78.0.0 + n, tagged: 10.79.0.0 + n}}
    cpus: 1
    memory: 2GiB
    scratch: /local
    scratch_device: /dev/vdb
sysctls: {{vm.swappiness: 7}}
storage:
  home: {{kind: nfs, server: head1, path: /users}}
  data: {{kind: iscsi, server: 10.77.0.1, target: "{TARGET}", lun: 1, path: /data, nodes: node1}}
  # more
software: {{prefix: /users/apps}}
users:
  ada: {{uid: 2001, home: /users/ada}}
scheduler: {{}}
environments:
  tools: {{packages: [bzip2], cuda: none}}
extras:
  san: {{nodes: head1, packages: [tgt]}}
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("metal"), FILE, "--vm") as lab:
        # head1 is also the SAN. The second volume has a file system of someone else's.
        lab.install("head1", "tgt")
        lab.sh("head1", "truncate -s 64M /srv/old; mkfs.ext4 -q /srv/old")
        volumes = f"<target {TARGET}>\nbacking-store /dev/vdb\nbacking-store /srv/old\n</target>\n"
        lab.sh("head1", "cat > /etc/tgt/conf.d/data.conf; systemctl restart tgt", input=volumes)
        lab.applied = lab.apply(timeout=3600)
        yield lab


def boots(lab):
    return {host: lab.sh(host, "cat /proc/sys/kernel/random/boot_id") for host in HOSTS}


def reboot(lab, *hosts):
    before = boots(lab)
    for host in reversed(hosts):
        lab.sh(host, "systemctl reboot", code=None)
        lab.wait_until(
            "switch",
            f"! ping -c1 -W1 10.77.0.{1 if host == 'head1' else 10 + int(host[-1])} >/dev/null",
        )
    for host in hosts:
        lab.wait_until(host, f"! grep -q {before[host]} /proc/sys/kernel/random/boot_id")
    for host in hosts:
        lab.wait_until(host, "systemctl is-system-running --wait | grep -qx 'running\\|degraded'")
    lab.wait_until("head1", "[ $(sinfo -hN -o %T | grep -cx idle) = 2 ]")


def assert_it_works(lab, word):
    lab.as_ada(f"echo {word} > word")
    assert (
        lab.as_ada(
            "module load tools; srun -N2 sh -c 'bzip2 < word | bzip2 -d; which bzip2'"
        ).count(word)
        == 2
    )
    assert lab.sh("node2", "su - ada -c 'module load tools; which bzip2'").startswith(
        "/users/apps/envs/tools/"
    )
    assert [lab.sh(node, "findmnt -no FSTYPE,SOURCE /users") for node in NODES] == [
        "nfs4   10.77.0.1:/users"
    ] * 2

    assert lab.sh("node1", "lsblk -no TRAN,FSTYPE $(findmnt -no SOURCE /data)").split() == [
        "iscsi",
        "xfs",
    ]
    assert lab.sh("node1", f"echo {word} >> /data/words; head -n 1 /data/words") == "applied"
    assert lab.as_ada("srun sh -c 'findmnt -no SOURCE -T $TMPDIR'") == "/dev/vdb"
    assert [lab.sh(host, "sysctl -n vm.swappiness") for host in HOSTS] == ["7"] * 3

    document = lab.json("validate", "--only", "net", "--only", "storage", "--only", "env")
    assert finding(document, "net.rdma", "pass")["hosts"] == NODES
    assert "with MTU 4096" in finding(document, "net.rdma", "pass")["message"]
    assert checks(document, "pass")["storage.shared"] == NODES
    assert "NCCL_IB_HCA==rxe0:1" in lab.sh("node1", "cat /etc/nccl.conf")

    def hog(megabytes):
        program = shlex.quote(f"data = b'x' * ({megabytes} << 20); print('survived')")
        return lab.as_ada(f"srun --mem=100M /usr/bin/python3 -c {program} 2>&1", code=None)

    assert hog(20) == "survived"
    assert "Out Of Memory" in hog(400)
    lab.assert_in_step()


def test_the_cluster_works_after_apply(lab):
    made = changes(lab.applied, status="done")
    assert made["command:install tools"] == made["command:home of ada"] == ["head1"]
    assert_it_works(lab, "applied")


def test_it_works_again_after_a_reboot(lab):
    reboot(lab, *HOSTS)
    assert_it_works(lab, "rebooted")


def test_only_the_clusters_hosts_may_mount(lab):
    stranger = (
        "ip netns add stranger; ip link add other link eth0 netns stranger type macvlan\n"
        "ip -n stranger address add 10.77.0.99/24 dev other; ip -n stranger link set other up"
    )
    with lab.broken("node2", stranger, "ip netns del stranger"):
        mount = (
            "nsenter --net=/run/netns/stranger mount -t nfs4 -o retry=0 10.77.0.1:/users /mnt 2>&1"
        )
        said = lab.sh("node2", mount, code=32)
    assert "access denied" in said


def test_a_volume_with_a_signature_is_never_formatted(lab):
    old = (
        f'old: {{kind: iscsi, server: 10.77.0.1, target: "{TARGET}", lun: 2, path: /old, '
        f"nodes: node1}}"
    )
    before = lab.sh("head1", "sha256sum /srv/old")
    with lab.edited(("# more", old)):
        assert (
            "holds ext4, not xfs"
            in problem(lab.apply("--yes", "--adopt", "storage", code=2), "conflict")["message"]
        )
    assert lab.sh("head1", "sha256sum /srv/old") == before


def test_a_mount_hides_data_only_with_adopt_and_its_removal_waits_for_jobs_and_shows_the_data_again(
    lab,
):
    lab.sh("node2", "mkdir /project; echo kept > /project/notes")
    with lab.edited(
        ("# more", "project: {kind: nfs, server: head1, export: /srv/project, path: /project}")
    ):
        refusal = problem(lab.apply("--yes", code=2), "adopt")
        assert refusal["message"].startswith("node2: the mount /project")
        assert "hides 'notes' in /project" in refusal["message"]
        lab.apply("--yes", "--adopt", "storage")
        lab.sh("head1", "touch /project/shared")
        assert lab.sh("node2", "ls /project") == "shared"
    with lab.job("-w", "node2") as job, lab.started("apply", "--yes", "--no-validate") as run:
        run.until(f"Waiting for job {job}")
        assert lab.sh("node2", "ls /project") == "shared"
        lab.finish(job)
        assert changes(run.end(), action="remove") == {"command:mount /project": HOSTS}
    assert lab.sh("node2", "cat /project/notes; grep project /etc/fstab || true") == "kept"
    assert lab.sh("head1", "ls /srv/project; exportfs | grep project || true") == "shared"


BOND = """\
cd /etc/systemd/network; rm 10-eth2.network; ip address flush eth2
printf '[NetDev]\\nName=bond0\\nKind=bond\\n[Bond]\\nMode=active-backup\\n' > 20-bond0.netdev
printf '[NetDev]\\nName=vlan7\\nKind=vlan\\n[VLAN]\\nId=7\\n' > 20-vlan7.netdev
printf '[Match]\\nName=eth2\\n[Network]\\nBond=bond0\\n' > 20-eth2.network
printf '[Match]\\nName=bond0\\n[Network]\\nVLAN=vlan7\\n' > 20-bond0.network
printf '[Match]\\nName=vlan7\\n[Network]\\nAddress=10.79.0.{}/24\\n' > 20-vlan7.network
networkctl reload
"""


def test_a_vlan_on_a_bond_gets_its_mtu_and_keeps_working(lab):
    for node in NODES:
        lab.sh(node, BOND.format(node[-1]))
        lab.sh("switch", f"ip link set {node}-tagged mtu 9004")
    lab.wait_until("node1", "ping -c1 -W1 10.79.0.2 >/dev/null")
    with lab.edited(("10.79.0.0/24", "10.79.0.0/24, mtu: 9000")):
        lab.apply("--yes")
        reboot(lab, "node1")
        sizes = {
            link["ifname"]: link["mtu"] for link in json.loads(lab.sh("node1", "ip -json link"))
        }
        assert [sizes[name] for name in ("eth2", "bond0", "vlan7")] == [9000] * 3
        lab.sh("node1", "ping -c2 -M do -s 8972 10.79.0.2")
        lab.assert_in_step()


def test_a_reboot_for_the_driver_is_planned_confirmed_and_made_only_where_nouveau_is_loaded(lab):
    drivers.serve(lab, *HOSTS)
    for host in HOSTS:
        lab.sh(host, "mkdir -p /lib/modules/$(uname -r)/build")
        lab.sh(host, "echo 'c /dev/nvidia0 0666 - - - 1:100' >> /etc/tmpfiles.d/lab.conf")
        lab.sh(
            host, "systemd-tmpfiles --create lab.conf" + "; modprobe nouveau" * (host != "node1")
        )
    gpus = [
        ("storage], ", "storage], gpus: {model: a10}, "),
        ("    cpus: 1\n", "    cpus: 1\n    gpus: {model: a10}\n"),
    ]
    before = boots(lab)
    with lab.edited(
        *gpus, ("sysctls:", f'nvidia: {{driver: "580", repository: "{drivers.URL}"}}\nsysctls:')
    ):
        assert changes(lab.json("plan"), cost="reboot") == {
            "command:reboot for the NVIDIA driver": ["head1", "node2"]
        }
        assert "reboots head1,node2" in problem(lab.apply(code=2), "confirm")["message"]
        assert boots(lab) == before
        assert lab.apply("--yes")["entry"]
        assert [host for host, boot in boots(lab).items() if boot != before[host]] == [
            "head1",
            "node2",
        ]
        assert lab.node_states() == dict.fromkeys(NODES, "idle")
        lab.assert_in_step()

        # The stand-in has no driver, so a job that may open it is told that there is no such
        # device.
        granted, other = (
            lab.as_ada(f"srun {gres} cat /dev/nvidia0 2>&1", code=1)
            for gres in ("--gres=gpu:1", "")
        )
        assert ("No such device" in granted, "not permitted" in other) == (True, True), (
            granted,
            other,
        )
