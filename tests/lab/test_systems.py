"""The first apply on the lab's stand-ins for EL and Ubuntu, and on Debian 13."""

import pytest

from tests.lab.harness import Lab
from tests.support import checks, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: {name}
os: {os}
connection: lab
networks:
  cluster: {{subnet: 10.77.0.0/24, mtu: 9000}}
nodes:
  head: {{hosts: head1, roles: [controller, login], addresses: {{cluster: 10.77.0.1}}}}
  compute: {{hosts: node1, addresses: {{cluster: 10.77.0.11}}, cpus: 2, memory: 4GiB}}
storage:
  home: {{kind: external, path: /home}}
users:
  ada: {{uid: 2001}}
scheduler:
  accounting: true
"""
# Holds apt's locks for a while, as unattended upgrades do.
LOCK = (
    "import fcntl, time; files = [open(f'/var/lib/{name}', 'w') for name in "
    "('apt/lists/lock', 'dpkg/lock-frontend')]; [fcntl.lockf(f, fcntl.LOCK_EX) for f in files]; "
    "time.sleep(40)"
)
# Ubuntu's packages of an old branch depend on a later one.
STUB = """
mkdir -p /srv/stubs/DEBIAN; cd /srv/stubs
make() {
  printf 'Package: %s\\nVersion: %s\\nArchitecture: all\\nMaintainer: lab\\nDescription: lab\\nDepends: %s\\n' \\
    "$@" > DEBIAN/control
  dpkg-deb -b . /srv/$1.deb >/dev/null
  { cat DEBIAN/control; echo Filename: ./$1.deb; echo Size: $(stat -c %s /srv/$1.deb); echo; } >> /srv/Packages
}
make nvidia-headless-570-server-open 570.211.01-0ubuntu1 nvidia-dkms-580-server-open
make nvidia-dkms-580-server-open 580.95.05-0ubuntu1 dpkg
echo 'deb [trusted=yes] file:/srv ./' > /etc/apt/sources.list.d/stubs.list
"""


def first_apply(lab):
    applied = lab.json("apply")
    assert checks(applied, "pass")["scheduler.job"] == ["node1"]
    assert lab.as_ada("srun hostname") == "node1"
    lab.assert_in_step()


def test_el(tmp_path):
    with Lab(tmp_path, FILE.format(name="el", os="rocky-9")) as lab:
        with lab.edited(("accounting: true", "accounting: true\n  version: '25.11'")):
            assert (
                "22.05, which is older"
                in problem(lab.json("plan", code=2), "old-package")["message"]
            )
        first_apply(lab)
        assert "10.77.0" in lab.sh("node1", "firewall-cmd --zone=trusted --list-sources")
        assert lab.sh("node1", "nmcli -g 802-3-ethernet.mtu connection show eth0") == "9000"
        assert "crb" in lab.sh("node1", "dnf -q repolist --enabled")
        lab.sh("node1", "dnf -qy reinstall slurm; timeout 5 scontrol ping")
        with lab.edited(("users:", "extras: {tools: {packages: [no-such]}}\nusers:")):
            refusal = problem(lab.json("plan", code=2), "no-package")
            assert refusal["message"] == "head1,node1: no repository has no-such."


def test_ubuntu(tmp_path):
    with Lab(tmp_path, FILE.format(name="ubuntu", os="ubuntu-24.04")) as lab:
        assert "127.0.1.1 node1" in lab.sh("node1", "cat /etc/hosts")
        lab.sh("node1", "cat > /root/lock.py; systemd-run -q python3 /root/lock.py", input=LOCK)
        first_apply(lab)
        lab.restart("node1")
        assert "manage_etc_hosts" in lab.sh("node1", "cloud-init status --wait; cat /etc/hosts")
        lab.assert_in_step()
        spared = (
            "do '/etc/needrestart/conf.d/hpcdeploy.conf'; "
            "print grep {'slurmd' =~ $_} keys %{$nrconf{override_rc}}"
        )
        assert "slurm" in lab.sh("node1", "perl", input=spared)

        lab.sh("node1", STUB)
        with lab.edited(
            (
                "memory: 4GiB}",
                "memory: 4GiB, gpus: {model: l40s, count: 1}}\nnvidia: {driver: '570'}",
            )
        ):
            refusal = problem(lab.json("apply", code=2), "other-branch")
            assert refusal["message"] == "node1: the packages of driver 570 now install driver 580."


def test_accounting_is_turned_on_under_a_job_and_a_sites_own_slurm_stays(tmp_path):
    text = FILE.format(name="trixie", os="debian-13").replace("accounting: true", "kind: slurm")
    with Lab(tmp_path, text) as lab:
        lab.apply()
        assert "|" in lab.sh("head1", "cat /var/spool/slurmctld/clustername")
        with lab.job() as job:
            lab.file.write_text(text.replace("kind: slurm", "accounting: true"))
            # slurmd cannot take a new way to gather usage under a job, so its node is drained.
            with lab.started("apply", "--yes") as run:
                run.until("Waiting for")
                lab.finish(job)
                run.end()
        assert "trixie" in lab.sh("head1", "sacctmgr -n show cluster; scontrol ping")

        # dpkg forgets them, so that they are as if built from source.
        forget = "sed -i '/^Package: slurm\\(d\\|-client\\)$/,/^$/d' /var/lib/dpkg/status"
        lab.sh("node1", f"{forget}; rm /var/lib/dpkg/info/slurm-client.*")
        lab.assert_in_step()
        with lab.edited(("accounting: true", "accounting: true\n  version: '25.05'")):
            refusal = problem(lab.json("plan", code=2), "conflict")
            assert "node1: its own Slurm is 24.11, not 25.05" in refusal["message"]
