"""What the plan makes of a package manager's answers, and what differs between systems."""

import os

import pytest

from hpcdeploy import catalog
from hpcdeploy.agent.changes import driver
from hpcdeploy.agent.changes.steps import PATIENTLY, Refused
from hpcdeploy.agent.probe.rehearsal import Rehearse, Transaction
from hpcdeploy.components import desired_state
from hpcdeploy.components.component import template
from hpcdeploy.remote.transport import FIND_PYTHON
from tests.fake.site import CLUSTER
from tests.standins import write_programs
from tests.support import problem, run

GPUS = "memory: 4GiB, gpus: {model: b200, count: 8}}\nnvidia: {driver: '580'}"


def wanted(load, system, scheduler=""):
    cluster = load(
        f"os: {system}\nnodes: {{h: {{hosts: h1, roles: [controller, compute], cpus: 2}}}}\n"
        f"scheduler: {{accounting: true, {scheduler}}}\nenvironments: {{}}"
    )
    return {
        r.id: r
        for part in desired_state(cluster, {}, cluster.hosts.values())
        for r in part.resources
    }


def answering(site, plain, other=None):
    def answer(question):
        return [plain, *[other or Transaction()] * (len(question.requests) - 1)]

    site.hosts["node1"].answers[Rehearse] = answer
    return site


@pytest.mark.parametrize(
    ("transaction", "code", "words"),
    [
        (Transaction(missing=["slurmd"]), "no-package", "node1: no repository has slurmd."),
        (Transaction(error="a : Depends: b"), "no-package", "Depends: b"),
        (
            Transaction(removed=["slurm-smd", "systemd-timesyncd"]),
            "adopt",
            "would remove slurm-smd.",
        ),
        (Transaction(downgraded=["libc6"]), "adopt", "downgrade libc6"),
        (Transaction(installed={"slurmd": "23.11.4-1"}), "old-package", "older than 25.11"),
    ],
)
def test_nothing_changes_unless_every_host_can_have_its_packages(fake, transaction, code, words):
    site = answering(fake(CLUSTER + "  version: '25.11'\n"), transaction)
    assert words in problem(site.run("apply", code=2), code)["message"]
    assert site.log == []


def test_an_old_slurm_is_refused_though_its_repository_is_yet_to_be_added(fake):
    site = fake(CLUSTER.replace("debian-12", "rocky-9") + "  version: '25.11'\n")
    answering(site, Transaction(missing=["slurm-slurmd"]))
    assert "22.05, which is older" in problem(site.run("plan", code=2), "old-package")["message"]
    site.edit(("25.11", "22.05"))
    assert site.run("plan")["problems"] == []


def test_a_kernel_whose_headers_are_gone_is_refused_with_the_remedy(fake):
    text = CLUSTER.replace("debian-12", "ubuntu-24.04").replace("memory: 4GiB}", GPUS)
    site = answering(fake(text), Transaction(), Transaction(missing=["linux-headers-6.8.0-1-aws"]))
    assert "Update the kernel" in problem(site.run("plan", code=2), "no-package")["remedy"]
    answering(site, Transaction(missing=["nvlsm"]))
    assert "nvlsm" in problem(site.run("plan", code=2), "no-package")["message"]


def test_a_file_that_a_package_brings_in_the_same_run_is_removed(fake):
    site = fake()

    def unpack(host, resource):
        if resource.id == "package:slurm-client":
            site.hosts[host].write("/etc/slurm/slurm.conf", "an example")

    site.before_applying = unpack
    assert "/etc/slurm/slurm.conf" not in site.deployed().hosts["node1"].files


def test_ubuntu_22_04_gets_neither_pmix_nor_a_package_that_it_lacks(load):
    old, new = wanted(load, "ubuntu-22.04"), wanted(load, "ubuntu-24.04")
    assert b"MpiDefault=none" in old["file:/etc/slurm/slurm.conf"].content
    assert b"MpiDefault=pmix" in new["file:/etc/slurm/slurm.conf"].content
    assert "package:slurm-wlm-mysql-plugin" in new.keys() - old.keys()


@pytest.mark.parametrize("system", sorted(catalog.systems()))
def test_no_unit_runs_a_program_that_selinux_would_stop(load, system):
    units = b"".join(
        r.content for id, r in wanted(load, system).items() if id.startswith("file:/etc/systemd")
    )
    assert b"ExecStartPre=+/bin/bash" in units
    assert b"=+/var/" not in units
    assert b"=/var/" not in units


@pytest.mark.parametrize(
    ("system", "pattern", "names"),
    [
        ("ubuntu-24.04", "slurm-smd-{part}", ["slurm-smd-client", "slurm-smd-slurmdbd"]),
        ("rocky-9", "slurm-{part}-ohpc", ["slurm-ohpc", "slurm-slurmdbd-ohpc"]),
    ],
)
def test_a_site_names_its_own_packages(load, system, pattern, names):
    ids = wanted(load, system, f"version: '25.11', packages: '{pattern}'")
    assert {f"package:{name}" for name in names} <= ids.keys()
    assert not {"package:slurm", "package:slurmd", "package:slurm-slurmd"} & ids.keys()


@pytest.fixture
def shell(tmp_path):
    def shell(script, code=0, **programs):
        path = f"{write_programs(tmp_path / 'bin', **programs)}:{os.defpath}"
        return run("sh", "-ec", script, code=code, env={"PATH": path}).stdout.split()

    return shell


@pytest.mark.parametrize(
    ("installer", "release", "expected"),
    [
        (
            "apt",
            "6.8.0-1-generic",
            ["linux-headers-6.8.0-1-generic", "linux-headers-generic-hwe-22.04"],
        ),
        ("dnf", "5.14.0-1.el9.x86_64", ["kernel-devel", "kernel-devel-5.14.0-1.el9.x86_64"]),
        (
            "dnf",
            "5.14.0-1.el9.aarch64+64k",
            [
                "kernel-64k-devel",
                "kernel-64k-devel-matched",
                "kernel-64k-devel-5.14.0-1.el9.aarch64",
            ],
        ),
    ],
)
def test_headers_follow_the_kernel(shell, installer, release, expected):
    programs = {
        "uname": f"echo {release}",
        "systemd-detect-virt": "exit 1",
        "dpkg-query": "echo installed linux-image-generic-hwe-22.04; "
        "echo not-installed linux-image-aws",
    }
    assert (
        shell(template("kernel-headers.sh", installer=installer, given=()), **programs) == expected
    )


@pytest.mark.parametrize(
    ("system", "package"),
    [("ubuntu-24.04", "linux-modules-extra-6"), ("rocky-9", "kernel-modules-6")],
)
def test_a_cloud_kernel_gets_the_modules_that_it_lacks(shell, system, package):
    script = template("kernel-modules.sh", modules="ib_umad", system=catalog.systems()[system])
    assert shell(script, uname="echo 6", modinfo="exit 1") == [package]
    assert shell(script, modinfo="exit 0") == []


def test_rhel_without_epel_is_refused_and_its_crb_is_enabled_under_its_own_name(shell):
    crb = "codeready-builder-for-rhel-9-rhui-rpms"
    dnf = (
        f'case "$*" in *--all) echo "{crb} Builder disabled";; *list*) exit 1;; *) echo "$@";; esac'
    )
    epel = template("epel.sh", write=False, rhel=True, refused="refused: ")
    assert shell(epel, code=1, dnf=dnf)[0] == "refused:"
    assert shell(template("crb.sh", write=True))[-2:] == ["--set-enabled", crb]


def test_a_command_that_meets_a_lock_is_tried_again(shell, tmp_path):
    apt = (
        f"[ -e {tmp_path}/free ] && exec echo done; touch {tmp_path}/free; "
        "echo Could not get lock; exit 100"
    )
    assert shell(f"{PATIENTLY}patiently apt", apt=apt, sleep="") == ["done"]
    shell(f"{PATIENTLY}patiently false", code=1)


def steps(monkeypatch, installer, installed, *names):
    found = driver.Installed(installed, held=frozenset(installed))
    monkeypatch.setattr(driver, "_read", lambda _: found)
    return list(driver.driver_steps(driver.Driver(installer, *names)))


def test_a_host_on_which_a_stub_has_installed_a_later_branch_is_not_rebooted_for_ever(monkeypatch):
    installed = {"nvidia-headless-570-server": "570.211.01", "nvidia-dkms-580-server": "580.95.05"}
    with pytest.raises(Refused, match=r"580\.95\.05"):
        steps(monkeypatch, "apt", installed, "570", "nvidia-headless-570-server", "", (), "", None)


def test_on_el_the_renamed_fabric_manager_replaces_the_old_one(monkeypatch):
    installed = {"kmod-nvidia-open-dkms": "580.95.05", "nvidia-fabric-manager": "570.86.15"}
    (step,) = steps(
        monkeypatch,
        "dnf",
        installed,
        "580",
        "kmod-nvidia-open-dkms",
        "",
        (),
        "",
        "nvidia-fabricmanager",
    )
    assert "swap nvidia-fabric-manager nvidia-fabricmanager-580.95.05" in step.script


def test_a_later_python_is_found_beside_an_old_python3(tmp_path):
    folder = write_programs(tmp_path / "bin", **{"platform-python3.6": "", "python3.11": ""})
    (folder / "python3").symlink_to("platform-python3.6")
    (folder / "readlink").symlink_to("/usr/bin/readlink")
    script = FIND_PYTHON.replace("/usr/bin/python3 ", "")
    assert (
        run("/bin/sh", "-c", script, env={"PATH": str(folder)}).stdout == f"{folder}/python3.11\n"
    )
    (folder / "python3.11").unlink()
    assert (
        "3.9 or later" in run("/bin/sh", "-c", script, env={"PATH": str(folder)}, code=127).stderr
    )
