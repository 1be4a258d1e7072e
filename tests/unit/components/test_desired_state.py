import pytest
import yaml

from hpcdeploy import catalog
from hpcdeploy.components import desired_state
from hpcdeploy.playbooks.tree import whole_tree
from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.spec import loader

SITE = """
    os: debian-12
    networks: {a: {subnet: 10.0.0.0/16, mtu: 9000}}
    nodes:
      head: {hosts: head, roles: [controller, login], addresses: {a: 10.0.0.1}}
      gpu:
        hosts: gpu[008-011]
        addresses: {a: 10.0.1.0 + n}
        cpus: {sockets: 2, cores: 8, threads: 2}
        memory: 100GiB
        gpus: [{model: a10, count: 2, type: small}, {model: h100-pcie}]
        settings: {Weight: 010}
    storage: {home: {kind: external, path: /home}}
    users: {ada: {uid: 2001}, lin: {uid: 2002}}
    scheduler:
      settings: {returntoservice: 0, MailDomain: "a#b"}
      partitions:
        long: {nodes: gpu, max_time: 36h, default: true}
        short: {nodes: gpu008, max_time: 30:00, settings: {OverSubscribe: NO, DefMemPerNode: 5}}
"""


def tree(cluster):
    return whole_tree(cluster, desired_state(cluster, {}, cluster.hosts.values())).files


def test_slurm_is_told_the_hardware_with_headroom_and_the_sites_settings_win(load):
    files = slurm_conf.files(load(SITE))
    lines = files["slurm.conf"].splitlines()
    assert lines[-4:] == [
        "NodeName=gpu[008-011] CPUs=32 Sockets=2 CoresPerSocket=8 ThreadsPerCore=2 "
        "RealMemory=97280 "
        "Gres=gpu:small:2,gpu:h100-pcie:1 Weight=010",
        "",
        "PartitionName=long Nodes=gpu[008-011] Default=YES MaxTime=1-12:00:00 DefMemPerCPU=3040 "
        "DefCpuPerGPU=10",
        "PartitionName=short Nodes=gpu008 MaxTime=00:30:00 DefCpuPerGPU=10 DefMemPerNode=5 "
        "OverSubscribe=NO",
    ]
    assert {"returntoservice=0", "MailDomain=a\\#b", "GresTypes=gpu"} <= set(lines)
    assert "ReturnToService=2" not in lines
    assert files["gres.conf"].splitlines()[1:] == [
        "NodeName=gpu[008-011] Name=gpu Type=small File=/dev/nvidia[0-1] Flags=nvidia_gpu_env",
        "NodeName=gpu[008-011] Name=gpu Type=h100-pcie File=/dev/nvidia2 Flags=nvidia_gpu_env",
    ]


@pytest.mark.parametrize(
    ("own", "levels"),
    [
        ("", ("info", "info")),
        ("slurmddebug: debug2, SlurmctldLogFile: /var/log/ctld, ", ("error", "debug2")),
    ],
)
def test_the_journal_gets_at_least_the_errors_of_both_daemons(load, own, levels):
    settings = slurm_conf.settings(
        load(SITE.replace("{returntoservice", f"{{{own}returntoservice"))
    )
    assert (settings["SlurmctldSyslogDebug"], settings["SlurmdSyslogDebug"]) == levels


@pytest.mark.parametrize(
    ("system", "confined"),
    [
        ("debian-12", True),
        ("rocky-9", True),
        ("ubuntu-22.04", False),
        ("debian-12\n    connection: lab", False),
    ],
)
def test_cgroups_confine_jobs_where_slurm_and_the_hosts_have_them(load, system, confined):
    files = slurm_conf.files(load(SITE.replace("debian-12", system)))
    assert ("ProctrackType=proctrack/cgroup" in files["slurm.conf"]) == confined
    assert ("ConstrainDevices=yes" in files.get("cgroup.conf", "")) == confined


def test_the_order_of_keys_means_nothing(write, tmp_path):
    def backwards(data):
        return (
            {key: backwards(value) for key, value in reversed(data.items())}
            if isinstance(data, dict)
            else data
        )

    file = write(SITE)
    first = tree(loader.load(file)[0])
    file.write_text(
        yaml.safe_dump(backwards(yaml.load(file.read_text(), yaml.BaseLoader)), sort_keys=False)
    )
    assert tree(loader.load(file)[0]) == first


def test_hosts_with_equal_resources_share_a_role(load):
    few, many = (tree(load(SITE.replace("008-011", span))) for span in ("008-011", "008-500"))
    assert few.keys() == many.keys()


def test_a_shared_home_is_made_by_one_host(load):
    files = tree(load(SITE))
    groups = yaml.safe_load(files["inventory.yml"])["all"]["children"]
    (role,) = [name.split("/")[1] for name, text in files.items() if b"Set up home of ada" in text]
    assert len(groups[f"hpcdeploy_{role}"]["hosts"]) == 1


@pytest.mark.parametrize(
    ("top", "components"),
    [
        ("manage: []", set()),
        ("manage: [users]", {"users"}),
        ("become: false", {"jobs"}),
        (
            "",
            {
                "links",
                "interfaces",
                "firewall",
                "old_openings",
                "variables",
                "names",
                "time",
                "limits",
                "users",
                "munge",
                "job_gate",
                "healing",
                "job_hooks",
                "node_access",
                "slurm",
                "ssh_jobs",
                "jobs",
            },
        ),
    ],
)
def test_only_what_is_managed_is_wanted(load, top, components):
    cluster = load(f"{SITE}    {top}")
    assert {
        part.component
        for part in desired_state(cluster, {}, cluster.hosts.values())
        if part.resources
    } == components


def test_an_omitted_section_has_no_part_and_an_empty_one_has_an_empty_part(load):
    def groups(text):
        cluster = load(f"os: debian-12\nnodes: {{a: {{hosts: a1}}}}\n{text}")
        return [
            p.resources
            for p in desired_state(cluster, {}, cluster.hosts.values())
            if p.component == "groups"
        ]

    assert (groups(""), groups("groups: {}"), groups("groups:")) == ([], [()], [()])


@pytest.mark.parametrize("system", catalog.systems())
def test_every_system_renders_with_its_own_package_manager(load, system):
    tasks = tree(load(SITE.replace("debian-12", system)))[
        "roles/slurm_head/tasks/main.yml"
    ].decode()
    on_debian = system.startswith(("debian", "ubuntu"))
    assert ("apt-install.sh" in tasks, "ansible.builtin.dnf:" in tasks) == (
        on_debian,
        not on_debian,
    )
