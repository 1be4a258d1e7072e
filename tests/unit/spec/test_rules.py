import pytest

from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.spec import loader

NET = "networks: {a: {subnet: 10.0.0.0/24}}\n"
HEAD = "nodes: {h: {hosts: h1, roles: [controller, compute], cpus: 1}}\n"


def gpus(model, driver, cuda):
    return (
        f"nodes: {{g: {{hosts: g1, gpus: {{model: {model}}}}}}}\nnvidia: {{driver: {driver}}}\n"
        f"environments: {{e: {{recipe: pytorch, cuda: {cuda}}}}}"
    )


def volumes(second):
    first = "server: 192.0.2.9, lun: 1, nodes: h1"
    kind = "kind: iscsi, target: iqn.2020-01.org.example:a"
    return (
        f"{HEAD}storage:\n  a: {{{kind}, path: /a, {first}}}\n  b: {{{kind}, path: /b, {second}}}"
    )


MISTAKES = [
    (
        "nodes: {a: {hosts: 'n[1-3]'}, b: {hosts: 'n[2-4]'}}",
        "nodes.b.hosts",
        "n[2-3] is already in nodes.a",
    ),
    (HEAD + "sets: {s: [h9]}", "sets.s", "is named h9"),
    (HEAD + "sets: {s: [s]}", "sets.s", "includes itself"),
    (HEAD + "sets: {h: [h1]}", "sets.h", "already selects"),
    (HEAD + "ssh: {gateway: h2}", "ssh.gateway", "No host is named 'h2'"),
    (
        "ssh: {gateway: a}\nnodes: {a: {hosts: 'a,b'}, c: {hosts: c, ssh: {gateway: b}}}",
        "nodes.c.ssh.gateway",
        "behind",
    ),
    (HEAD + 'variables: {A: "one\\ntwo"}', "variables.A", "line"),
    (
        HEAD + 'scheduler: {settings: {MailDomain: "a\\nProlog=/x"}}',
        "scheduler.settings.MailDomain",
        "line",
    ),
    ("connection: local\nnodes: {a: {hosts: 'n[1-2]'}}", "connection", "has 2 hosts"),
    (
        "nodes: {g: {hosts: g1, gpus: {model: h100}}}",
        "nodes.g.gpus",
        "h100-nvl, h100-pcie, h100-sxm",
    ),
    (
        HEAD + "storage: {s: {kind: nfs, path: /s, server: h2}}",
        "storage.s.server",
        "No host is named h2",
    ),
    (HEAD + "storage: {s: {kind: nfs, path: /s}}", "storage.s", "needs `server`"),
    (
        NET + "nodes: {g: {hosts: g1, addresses: {b: 10.0.0.1}}}",
        "nodes.g.addresses.b",
        "No network is named 'b'",
    ),
    (
        NET + "nodes: {g: {hosts: 'g[1-2]', addresses: {a: 10.0.0.1}}}",
        "nodes.g.addresses.a",
        "both get 10.0.0.1",
    ),
    (
        NET + "nodes: {g: {hosts: 'g1,h1', addresses: {a: 10.0.0.0 + n}}}",
        "nodes.g.addresses.a",
        "h1 and g1",
    ),
    (
        NET + "nodes: {g: {hosts: g5, addresses: {a: 10.0.0.250 + n}}}",
        "nodes.g.addresses.a",
        "10.0.0.255",
    ),
    (
        NET + "nodes: {g: {hosts: g1, addresses: {a: '::1'}}}",
        "nodes.g.addresses.a",
        "not a host address",
    ),
    (
        NET + "nodes: {g: {hosts: oak, addresses: {a: 10.0.0.0 + n}}}",
        "nodes.g.addresses.a",
        "oak has none",
    ),
    (
        NET + "nodes: {g: {hosts: oak, addresses: {a: {oka: 10.0.0.1}}}}",
        "nodes.g.addresses.a",
        "mean 'oak'",
    ),
    (
        "networks: {a: {subnet: 10.0.0.0/16}, b: {subnet: 10.0.1.0/24}}",
        "networks.b.subnet",
        "overlaps",
    ),
    (
        "networks: {a: {subnet: 10.0.0.0/24}, b: {subnet: 10.0.1.0/24}}\n"
        "nodes: {g: {hosts: g, addresses: {a: 10.0.0.1}}}",
        "networks",
        "ssh.network",
    ),
    ("networks: {a: {subnet: 10.0.0.0/24, kind: infiniband, mtu: 9000}}", "networks.a.mtu", "4092"),
    (
        "networks: {a: {subnet: 10.0.0.0/24, mtu: 65520}}",
        "networks.a.mtu",
        "more than ethernet carries",
    ),
    ("networks: {a: {subnet: 'fd00::/64', mtu: 1000}}", "networks.a.mtu", "1280"),
    ("users: {a: {uid: 2001}, b: {uid: 2001}}", "users.b.uid", "a has uid 2001 too"),
    ("users: {a: {uid: 2001}, b: {uid: 2002, gid: 2001}}", "users.b.gid", "gid 2001"),
    (HEAD + "scheduler: {kind: slurm}\nusers: {a: {uid: 64030}}", "users.a.uid", "slurm has uid"),
    ("users: {a: {uid: 2001, account: x}}", "users.a.account", "No account"),
    ("nodes: {g: {hosts: g1}}\nscheduler: {kind: slurm}", "scheduler", "controller"),
    (
        HEAD + "scheduler: {partitions: {p: {nodes: hh}}}",
        "scheduler.partitions.p.nodes",
        "Did you mean 'h'",
    ),
    (
        "nodes: {h: {hosts: h1, roles: controller}}\nscheduler: {partitions: {p: {nodes: h}}}",
        "scheduler.partitions.p.nodes",
        "role `compute`",
    ),
    (
        HEAD + "scheduler: {partitions: {p: {default: yes}, q: {default: yes}}}",
        "scheduler.partitions.q.default",
        "p is",
    ),
    (HEAD + "scheduler: {partitions: {default: {}}}", "scheduler.partitions.default", "Rename"),
    (
        HEAD + "scheduler: {settings: {clustername: x}}",
        "scheduler.settings.clustername",
        "Set `name`",
    ),
    (
        HEAD + "scheduler: {settings: {StateSaveLocation: $(x)}}",
        "scheduler.settings.StateSaveLocation",
        "plain",
    ),
    (HEAD + "scheduler: {files: [prolog.sh]}", "scheduler.files.prolog.sh", "no file"),
    (
        HEAD + "scheduler: {files: [a/gres.conf, b/gres.conf]}",
        "scheduler.files",
        "would both become gres.conf",
    ),
    (HEAD + "scheduler: {kind: pbs}\nswitches: {s: {nodes: h}}", "switches", "Only Slurm"),
    (
        HEAD.replace("cpus: 1", "gpus: {model: h100-sxm, mig: 7g.80gb}") + "scheduler: {kind: pbs}",
        "nodes.h.gpus",
        "PBS cannot be given MIG",
    ),
    (
        HEAD + "scheduler: {health_check: 65534s}",
        "scheduler.health_check",
        "more than 65533 seconds",
    ),
    (HEAD + "scheduler: {health_check: 0.2s}", "scheduler.health_check", "zero"),
    (HEAD + "scheduler: {kind: pbs, health_check: 5m}", "scheduler.health_check", "kind: slurm"),
    (HEAD + "scheduler: {kind: none, health_check: 5m}", "scheduler.health_check", "no use"),
    (gpus("v100-sxm-32gb", 580, "13.0"), "environments.e.cuda", "cannot run on the v100-sxm-32gb"),
    (gpus("NVIDIA B200", 580, "12.4"), "environments.e.cuda", "Choose CUDA 12.8 or later"),
    (gpus("t4", 440, "null"), "environments.e", "No CUDA version suits"),
    ("environments: {e: {recipe: pytorch}}", "environments.e", "no nodes"),
    (HEAD + "environments: {e: {}}", "environments.e", "empty"),
    ("images: {build: {i: {environment: e}}}", "images.build.i.environment", "No environment"),
    ("software: {prefix: software}", "software.prefix", "full path"),
    ("software: {prefix: /opt/$USER}", "software.prefix", "cannot be used"),
    ("software: {channels: 'https://me:pw@example.org/c'}", "software.channels", "password"),
    ("checks: {net.mtu.paht: {skip: x}}", "checks.net.mtu.paht", "Did you mean 'net.mtu.path'"),
    ("checks: {net.bandwidth: {min: 300}}", "checks.net.bandwidth.min", "not a bandwidth"),
]


@pytest.mark.parametrize(
    ("text", "path", "words"), MISTAKES, ids=[f"{path}: {words}" for _, path, words in MISTAKES]
)
def test_a_mistake_is_caught_once_at_its_key(errors, text, path, words):
    (found,) = errors(text)
    assert found.path == path
    assert words in str(found)


def test_an_error_says_what_where_and_what_to_do(errors):
    (found,) = errors(gpus("h100-sxm", 550, "13.0"))
    assert str(found).endswith(
        "cluster.yaml:5: environments.e.cuda: CUDA 13.0 needs driver 580 or later, "
        "and nvidia.driver is 550. "
        "Raise the driver or choose CUDA 12."
    )


def test_a_dot_in_a_list_of_characters_does_not_end_the_message(errors):
    (found,) = errors("software: {prefix: '/opt/a b'}")
    assert found.message == "'/opt/a b' cannot be used as a path on hosts."
    assert found.remedy == "Use letters, digits and . _ + @ - / only."


@pytest.mark.parametrize(
    "text",
    [
        gpus("H100-SXM", 525, "12.9"),
        gpus("NVIDIA H100 80GB HBM3", "580.65.06", "13"),
        gpus("b200", 580, "12"),
        "nodes: {g: {hosts: g1}}\nscheduler: {kind: slurm}",
    ],
)
def test_what_would_work_has_no_problem(write, text):
    assert loader.load(write(f"manage: []\n{text}"))[1] == []


@pytest.mark.parametrize(
    ("model", "arch", "codes"),
    [("gb200", "x86_64", ["arch"]), ("gb200", "aarch64", []), ("b200", "x86_64", [])],
)
def test_a_superchip_needs_an_arm_processor(write, model, arch, codes):
    group = f"{{hosts: g1, arch: {arch}, gpus: {{model: {model}}}}}"
    _, found = loader.load(write(f"os: debian-12\nnodes: {{g: {group}}}"))
    assert [problem.code for problem in found] == codes


def test_a_gpu_that_the_catalogue_lacks_is_a_warning(write):
    _, (found,) = loader.load(
        write("os: debian-12\nnodes: {g: {hosts: g1, gpus: {model: RTX A5000}}}")
    )
    assert (found.severity, found.code) == ("warning", "unknown-gpu")


def test_an_empty_setting_takes_a_generated_key_out(load):
    assert "MpiDefault" in slurm_conf.settings(load(HEAD + "scheduler: {kind: slurm}"))
    assert (
        "mpidefault"
        not in str(
            slurm_conf.settings(load(HEAD + "scheduler: {settings: {mpidefault: ''}}"))
        ).lower()
    )


def test_turning_configless_off_is_a_warning_once_slurm_is_managed(write):
    text = (
        HEAD + "os: debian-12\nscheduler: {settings: {SlurmctldParameters: idle_on_node_suspend}}"
    )
    assert [found.remedy for found in loader.load(write(text))[1]] == [
        "Add `enable_configless` to it."
    ]
    assert loader.load(write(f"{text}\nmanage: []"))[1] == []


def test_a_health_check_reaches_slurm(load):
    settings = slurm_conf.settings(load(HEAD + "scheduler: {health_check: 5m}"))
    assert {key: value for key, value in settings.items() if key.startswith("Health")} == {
        "HealthCheckProgram": "/etc/slurm/health-check",
        "HealthCheckInterval": "300",
        "HealthCheckNodeState": "ANY",
    }


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ("server: '192.0.2.9:3260', lun: 1, nodes: h1", "This volume is declared twice."),
        (
            "server: 192.0.2.9, lun: 2, nodes: h, initiator: iqn.2020-01.org.example:b",
            "A host has one initiator name.",
        ),
    ],
)
def test_volumes_conflict_however_their_portal_and_host_are_spelled(errors, second, said):
    assert {problem.message for problem in errors(volumes(second))} == {said}
