"""What each system is given for drivers, fabrics and storage, and the combinations that `lint`
refuses.
"""

import re

import pytest

from hpcdeploy import catalog
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import support
from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.spec import driver
from hpcdeploy.state.resources import Command, Program, Service
from tests.support import NO_ROUTE, ansible_lint, hpcdeploy, run

EVERYTHING = """
    os: debian-12
    ssh: {user: admin, network: mgmt}
    networks:
      mgmt: {subnet: 10.0.0.0/24, mtu: 9000}
      ib: {kind: infiniband, subnet: 10.1.0.0/24, interface: ib0, adapters: "mlx5_[0-1]", speed: 400Gb/s, mtu: 4092,
           subnet_manager: head}
      opa: {kind: omnipath, subnet: "fd00::/64", interface: ib1, subnet_manager: head}
    switches: {a: {nodes: gpu1}, b: {nodes: head}, top: {switches: [a, b]}}
    nodes:
      head: {hosts: head, roles: [controller, login, storage], addresses: {mgmt: 10.0.0.1}}
      gpu:
        hosts: gpu[1-2]
        addresses: {mgmt: 10.0.0.1 + n, ib: 10.1.0.0 + n, opa: "fd00::0 + n"}
        gpus: [{model: h100-sxm, count: 7}, {model: h100-sxm, mig: [3g.40gb, 2g.20gb, 2g.20gb]}]
        scratch: /local
        scratch_device: /dev/nvme1n1
        sysctls: {net.core.rmem_max: 5}
    packages:
      proxy: http://proxy.example.org:3128
      repositories: {site: {url: "https://packages.example.org/site", key: note}}
    nvidia: {driver: "580", repository: "https://mirror.example.org/cuda", dcgm: true}
    storage:
      home: {kind: nfs, server: head, path: /users}
      volume: {kind: iscsi, server: 10.0.0.200, target: iqn.2020-01.org.example:a, path: /users, nodes: head,
               initiator: iqn.2020-01.org.example:head}
      fast: {kind: lustre, server: 10.1.0.200@o2ib, export: fast, path: /fast, nodes: gpu}
      bee: {kind: beegfs, server: 10.1.0.201, path: /bee, nodes: gpu}
      nas: {kind: nfs, server: "fd00::99", export: /vol, path: /nas, options: nconnect=8}
    users: {ada: {uid: 2001, home: /users/ada}}
    directory: {servers: "ldaps://ldap.example.org", base: "dc=example", bind_dn: cn=a, password_file: /root/secret}
    scheduler: {accounts: {vision: {users: ada, max_gpus: 2}}, health_check: 5m}
    monitoring: {dcgm_exporter: true, scrapers: 10.0.0.250}
    extras: {site: {nodes: gpu, packages: [htop], files: {/etc/motd: note}, playbooks: note}}
"""
SOFTWARE = """
    software: {channels: ./channel}
    environments: {torch: {recipe: pytorch}}
    images: {registry: "oras://registry.example.org/a", build: {torch: {environment: torch}}}"""


@pytest.fixture
def everything(load, tmp_path):
    (tmp_path / "note").write_text("[]\n")
    return lambda old="", new="": load(EVERYTHING.replace(old, new))


def resources(cluster, host):
    return {
        r.id: r
        for part in desired_state(cluster, {}, [cluster.hosts[host]])
        for r in part.resources
    }


def renders_clean(cluster, folder):
    assert support.unsupported(cluster) == []
    for resource in {
        r for part in desired_state(cluster, {}, cluster.hosts.values()) for r in part.resources
    }:
        if isinstance(resource, Service) or (
            isinstance(resource, Command) and not isinstance(resource, Program)
        ):
            run("sh", "-n", input=f"{resource.guard}\n{getattr(resource, 'script', '')}")
    hpcdeploy("render", cluster.document.path, "-o", folder, prefix=NO_ROUTE)
    ansible_lint(folder / "ansible")


@pytest.mark.slow
@pytest.mark.parametrize("system", catalog.systems())
def test_every_system_renders_every_component_and_passes_ansible_lint(
    everything, channel, tmp_path, system
):
    renders_clean(everything("os: debian-12", f"os: {system}{SOFTWARE}"), tmp_path / "tree")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gridengine", "pbs", "none"])
def test_every_system_renders_the_other_schedulers_and_passes_ansible_lint(load, tmp_path, kind):
    systems = [
        name
        for name, system in catalog.systems().items()
        if kind != "gridengine" or system.installer == "apt"
    ]
    groups = [f"g{n}: {{hosts: n{n}, os: {name}, cpus: 1}}" for n, name in enumerate(systems)]
    groups += [f"l{n}: {{hosts: l{n}, os: {name}, roles: login}}" for n, name in enumerate(systems)]
    for head in (systems[0], systems[-1]):
        text = f"""
            nodes: {{head: {{hosts: head, os: {head}, roles: controller}}, {", ".join(groups)}}}
            storage: {{home: {{kind: external, path: /home}}}}
            users: {{ada: {{uid: 2001}}}}
            scheduler: {{kind: {kind}}}
        """
        renders_clean(load(text), tmp_path / head)


@pytest.mark.parametrize(
    ("system", "nvidia", "gpus", "modules", "manager"),
    [
        (
            "ubuntu-24.04",
            "580",
            "h100-sxm, count: 8",
            "nvidia-headless-580-server-open",
            "nvidia-fabricmanager-580",
        ),
        ("ubuntu-24.04", "580", "h100-sxm, count: 4", "nvidia-headless-580-server-open", None),
        ("ubuntu-22.04", "580", "v100-sxm-32gb, count: 8", "nvidia-headless-580-server", None),
        ("ubuntu-22.04", "570", "some-old-card", "nvidia-headless-570-server", None),
        (
            "ubuntu-24.04",
            "570, repository: 'file:/a'",
            "b200, count: 8",
            "nvidia-driver-570-open",
            "nvidia-fabricmanager-570",
        ),
        (
            "ubuntu-24.04",
            "590, repository: 'file:/a'",
            "b200, count: 8",
            "nvidia-open",
            "nvidia-fabricmanager",
        ),
        (
            "rocky-9",
            "570, repository: 'file:/a'",
            "h200, count: 8",
            "kmod-nvidia-open-dkms",
            "nvidia-fabric-manager",
        ),
        ("debian-13", "550, modules: proprietary", "a10", "nvidia-kernel-dkms", None),
    ],
)
def test_the_drivers_packages_follow_from_system_branch_and_board(
    load, system, nvidia, gpus, modules, manager
):
    cluster = load(
        f"os: {system}\nnodes: {{g: {{hosts: g1, gpus: {{model: {gpus}}}}}}}\n"
        f"nvidia: {{driver: {nvidia}}}"
    )
    choice = driver.choice(cluster, cluster.groups["g"], cluster.groups["g"].system)
    assert (choice.modules, choice.manager, support.unsupported(cluster)) == (modules, manager, [])


@pytest.mark.parametrize(
    ("system", "version", "reason"),
    [
        ("rocky-9", 580, "no NVIDIA driver"),
        ("debian-12", 580, "has driver 535"),
        ("debian-12", 535, "no Fabric Manager"),
    ],
)
def test_a_driver_that_the_system_lacks_is_refused_before_any_change(load, system, version, reason):
    gpus = "nodes: {g: {hosts: g1, gpus: {model: h100-sxm, count: 8}}}"
    (refusal,) = support.unsupported(load(f"os: {system}\n{gpus}\nnvidia: {{driver: {version}}}"))
    assert (reason in refusal.message, "nvidia.repository" in refusal.remedy) == (True, True)


def test_slurm_gets_mig_instances_by_profile_and_one_tree_of_switches(everything):
    files = slurm_conf.files(everything())
    assert "Gres=gpu:h100-sxm:7,gpu:3g.40gb:1,gpu:2g.20gb:2" in files["slurm.conf"]
    assert files["gres.conf"].splitlines()[1:] == ["NodeName=gpu[1-2] AutoDetect=nvml"]
    assert files["topology.conf"].splitlines()[1:] == [
        "SwitchName=a Nodes=gpu1",
        "SwitchName=top Switches=a",
        "SwitchName=hpcdeploy-others Nodes=gpu2",
        "SwitchName=hpcdeploy-top Switches=hpcdeploy-others,top",
    ]


@pytest.mark.parametrize(
    ("speed", "size"), [("1Gb/s", 2**24), ("100Gb/s", 2**27), ("400Gb/s", 2**29)]
)
def test_tcp_buffers_follow_from_the_speed_and_the_sites_value_wins(everything, speed, size):
    tuning = resources(everything("400Gb/s", speed), "gpu1")[
        "file:/etc/sysctl.d/90-hpcdeploy-network.conf"
    ]
    assert tuning.content.decode().splitlines()[1:] == [
        f"net.core.wmem_max = {size}",
        f"net.ipv4.tcp_rmem = 4096 131072 {size}",
        f"net.ipv4.tcp_wmem = 4096 16384 {size}",
    ]


def test_an_export_names_its_clients_and_one_without_any_is_left_out(everything):
    def exports(cluster):
        content = resources(cluster, "head")[
            "file:/etc/exports.d/hpcdeploy-test.exports"
        ].content.decode()
        return re.findall(r"(?m)^(/\S+) -\S+ (.*)", content)

    assert exports(everything()) == [("/users", "10.0.0.2 10.0.0.3")]
    assert exports(everything("path: /users}", "path: /users, nodes: head}")) == []


def test_a_volume_that_is_exported_is_written_through_one_name(everything):
    cluster = everything()
    assert {cluster.storage_of(host, "/users/ada") for host in cluster.hosts.values()} == {"home"}


def test_ten_thousand_addresses_share_one_command(load):
    cluster = load(
        "networks: {a: {subnet: 10.0.0.0/16, interface: ib0}}\nmanage: [network]\n"
        "nodes: {g: {hosts: 'n[1-10000]', addresses: {a: 10.0.0.0 + n}}}"
    )
    first, last = (resources(cluster, host)["command:links"] for host in ("n1", "n10000"))
    assert first == last


@pytest.mark.parametrize(
    ("old", "new", "path", "reason"),
    [
        ("mtu: 4092", "mtu: 9000", "networks.ib.mtu", "4092 bytes at most in datagram mode"),
        ("path: /nas", "path: /home", "storage.nas.path", "would hide /home/admin/.ssh"),
        ("path: /nas", "path: /usr", "storage.nas.path", "the system's own files"),
        ("path: /nas", "path: /fast", "storage.nas.path", "storage.fast is mounted at /fast too"),
        ("scratch: /local", "scratch: /fast/tmp", "nodes.gpu.scratch", "lies on storage.fast"),
        ("scratch: /local", "", "nodes.gpu.scratch_device", "has no place"),
        ("/users, nodes: head", "/volume, nodes: gpu", "storage.volume.nodes", "destroys it"),
        ("server: 10.0.0.200", "server: san1", "storage.volume.server", "address"),
        ("export: fast, ", "", "storage.fast", "needs `export`"),
        ("path: /bee", "path: /bee, lun: 1", "storage.bee.lun", "has no `lun`"),
        (
            "head, path: /users",
            "head, network: ib, path: /users",
            "storage.home.network",
            "head has no address on ib",
        ),
        ("3g.40gb, 2g", "4g.40gb, 2g", "nodes.gpu.gpus", "8 of 7 slices"),
        ("3g.40gb, 2g", "3g.20gb, 2g", "nodes.gpu.gpus", "no profile 3g.20gb"),
        ("h100-sxm, mig", "l4, mig", "nodes.gpu.gpus", "has no MIG"),
        ('"580"', '"470"', "nvidia.driver", "older than the h100-sxm"),
        ("dcgm: true", "modules: closed", "nvidia.modules", "proprietary"),
        ("kind: omnipath", "kind: roce", "networks.opa.subnet_manager", "no subnet manager"),
        ("interface: ib1", "interface: ib0", "networks.opa.interface", "on networks.ib too"),
        ("switches: [a, b]", "switches: [a, c]", "switches.top.switches", "No switch is named 'c'"),
        ("b: {nodes: head}", "b: {switches: top}", "switches.top", "is below"),
        (", password_file: /root/secret", "", "directory", "go together"),
        ("key: note", "key: gone", "packages.repositories.site.key", "gone is not a file"),
        (
            "proxy.example.org",
            "me:secret@proxy.example.org",
            "packages.proxy",
            "readable by every user",
        ),
        ("{nodes: gpu, packages", "{nodes: gup, packages", "extras.site.nodes", "gup"),
        ("[htop]", "['htop; reboot']", "extras.site.packages", "not a package's name"),
        ("[htop]", "[openssh-server-]", "extras.site.packages", "not a package's name"),
    ],
)
def test_an_impossible_combination_is_refused_with_the_reason(
    everything, errors, old, new, path, reason
):
    assert old in EVERYTHING
    (problem,) = errors(EVERYTHING.replace(old, new))
    assert (problem.path.removesuffix(".0"), reason in f"{problem.message} {problem.remedy}") == (
        path,
        True,
    ), problem
    assert "secret@" not in str(problem)


@pytest.mark.parametrize(
    ("nvidia", "cuda", "reason"),
    [
        ("590", "none", "no longer runs"),
        ("580, modules: open", "none", "open modules"),
        ("580", "13", "cannot run on"),
    ],
)
def test_what_a_v100_cannot_take_is_refused(errors, nvidia, cuda, reason):
    (problem,) = errors(
        f"nodes: {{g: {{hosts: g1, gpus: {{model: v100-pcie-16gb}}}}}}\n"
        f"nvidia: {{driver: {nvidia}}}\n"
        f"environments: {{e: {{recipe: pytorch, cuda: {cuda}}}}}"
    )
    assert reason in problem.message


@pytest.mark.parametrize(("host", "path"), [("head", "/users"), ("gpu1", "/local")])
def test_a_disk_that_is_late_at_boot_is_waited_for_and_the_scheduler_waits_with_it(
    everything, host, path
):
    mount = resources(everything(), host)[f"command:mount {path}"]
    assert "x-systemd.device-timeout=10min,nofail,x-systemd.before=slurm" in mount.script


@pytest.mark.parametrize(
    ("statuses", "code", "asked"),
    [
        ("", 0, []),
        ("8 8 0", 0, ["--login"] * 3),
        ("8 15 0", 0, ["--login", "--login", "--rescan"]),
        ("8 " * 99, 1, ["--login"] * 60),
    ],
)
def test_a_login_that_failed_at_boot_is_made_anew_until_the_volume_is_there(
    everything, tmp_path, statuses, code, asked
):
    made = resources(everything(), "head")
    assert made["service:hpcdeploy-volume-volume"].cost == "live"
    script = made["file:/usr/local/sbin/hpcdeploy-volume-volume"].content.decode()
    script = re.sub(r"/dev/disk/by-path/\S+", "volume", script)
    # The volume appears once the stand-in has given all its statuses.
    stand_in = f"""
        leave() {{ left=$*; [ -n "$left" ] || touch volume; }}
        iscsiadm() {{ echo "$7"; set -- $left; status=$1; shift; leave "$@"; return $status; }}
        sleep() {{ :; }}
        leave {statuses}
    """
    assert run("sh", "-c", stand_in + script, cwd=tmp_path, code=code).stdout.split() == asked
