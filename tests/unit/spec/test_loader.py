import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpcdeploy.base.problems import BadInput
from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.spec import cuda, loader

RICH = """\
version: 1
name: test
os: debian-12
ssh: {user: admin, network: a}
networks:
  a: {subnet: 10.0.0.0/24, mtu: 9000}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {a: 10.0.0.1}}
  gpu:  # café
    hosts: gpu[1-2]
    addresses: {a: 10.0.0.10 + n}
    cpus: {sockets: 2, cores: 4}
    memory: 512GiB
    gpus: [{model: h100-sxm, count: 8}]
sets: {fast: [gpu]}
nvidia: {driver: 580}
storage: {home: {kind: external, path: /home, nodes: all}}
users: {ada: {uid: 2001, groups: [video], account: a}}
scheduler:
  accounts: {a: {share: 1}}
  partitions: {batch: {nodes: fast, max_time: "12:00:00", settings: {OverSubscribe: "NO"}}}
environments: {torch: {recipe: pytorch, cuda: "12.9", nodes: [gpu]}}
images: {build: {torch: {environment: torch}}}
checks: {net.bandwidth: {min: 1GB/s}}
"""


def test_only_version_and_name_are_required(load):
    assert load("").hosts == {}


def test_values_keep_the_text_as_typed(load):
    cluster = load("""
        variables: {A: 3.10, B: 010, C: no, D: 12:00:00, E: 1e3, F: "", G: "null"}
        scheduler: {partitions: {p: {max_time: 12:00:00}}}
        nodes: {n: {hosts: 007, roles: [controller, compute], cpus: 010}}
    """)
    assert list(cluster.spec.variables.values()) == [
        "3.10",
        "010",
        "no",
        "12:00:00",
        "1e3",
        "",
        "null",
    ]
    assert cluster.partitions["p"].max_time == 12 * 3600
    assert cluster.hosts["007"].group.spec.cpu_count == 10


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "  \n").encode(),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: (
            text.replace("debian-12", "Debian 12.5").replace('"12:00:00"', "0-12").encode()
        ),
        lambda text: text.replace('"12:00:00"', "720:00").replace("512GiB", "512 GiB").encode(),
        lambda text: text.replace("[video]", "video").replace("512GiB", "512 G").encode(),
        lambda text: text.replace(
            "[{model: h100-sxm, count: 8}]", "{count: 8, model: h100-sxm}"
        ).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, saved):
    (tmp_path / "clean.yaml").write_text(RICH)
    (tmp_path / "saved.yaml").write_bytes(saved(RICH))
    assert (
        loader.load(tmp_path / "saved.yaml")[0].spec == loader.load(tmp_path / "clean.yaml")[0].spec
    )


@pytest.mark.parametrize("model", ["h100-sxm", "H100-SXM", "H100 SXM", "NVIDIA H100 80GB HBM3"])
def test_a_gpu_is_known_under_any_spelling(write, model):
    cluster, warnings = loader.load(
        write(f"manage: []\nnodes: {{g: {{hosts: g1, gpus: {{model: {model}}}}}}}")
    )
    assert ([gpu.name for _, gpu in cuda.known_gpus(cluster.groups.values())], warnings) == (
        ["h100-sxm"],
        [],
    )


def test_times_versions_zeros_and_no_reach_slurm_as_typed(load):
    conf = slurm_conf.files(
        load("""
        nodes: {n: {hosts: 010, roles: [controller, compute], settings: {Features: 12.10, Weight: 010}}}
        scheduler:
          partitions: {a: {max_time: 12:00:00, settings: {OverSubscribe: NO, DefaultTime: 30:00}}}
          settings: {PreemptMode: OFF}
        """)
    )["slurm.conf"]
    assert "NodeName=010 Features=12.10 Weight=010\n" in conf
    assert "MaxTime=12:00:00 DefaultTime=30:00 OverSubscribe=NO\n" in conf
    assert "PreemptMode=OFF\n" in conf


def test_of_several_merges_the_first_wins(load):
    assert load("variables: {<<: [{A: 1}, {A: 2, B: 2}]}").spec.variables == {"A": "1", "B": "2"}


def test_anchors_and_merges_work(load):
    cluster = load("""
        nodes:
          a: &common {hosts: a1, cpus: 4, memory: 8GiB}
          b: {hosts: b1, <<: *common, cpus: 8}
    """)
    assert (cluster.hosts["b1"].group.spec.cpu_count, cluster.hosts["b1"].group.spec.memory) == (
        8,
        8 * 2**30,
    )


def test_a_duplicate_key_gives_both_lines(errors):
    (found,) = errors("users:\n  ada: {uid: 2001}\n  lin: {uid: 2002}\n  ada: {uid: 2003}")
    assert (found.line, found.message) == (6, "'ada' is given twice, on lines 4 and 6.")


def test_all_problems_come_together_each_once_with_its_line(errors):
    found = errors("""
        nodes:
          a:
            hosts: a[1-2]
            memroy: 4GiB
            cpus: {cores: many}
            roles: [controller, comptue]
        users:
          ada: {uid: 2001}
          lin: {uid: 2001}
          max: {}
        environments:
          torch: {recipe: pytroch}
    """)
    assert [(problem.line, problem.path, problem.remedy) for problem in found] == [
        (6, "nodes.a.memroy", "Did you mean 'memory'?"),
        (7, "nodes.a.cpus.cores", "Give a whole number from 1 to 65535."),
        (8, "nodes.a.roles.1", "Did you mean 'compute'?"),
        (11, "users.lin.uid", "Choose another."),
        (12, "users.max.uid", "Add it."),
        (14, "environments.torch.recipe", "Did you mean 'pytorch'?"),
    ]


def test_a_broken_group_is_not_also_reported_as_unknown(errors):
    found = errors("nodes: {a: {hosts: 'a[2-1]'}}\nsets: {s: a}")
    assert [problem.path for problem in found] == ["nodes.a.hosts"]


def test_a_shared_mistake_in_an_anchor_is_found(errors):
    found = errors("nodes:\n  a: &x {hosts: a1, memory: 4}\n  b: {<<: *x, hosts: b1}")
    assert {(problem.line, problem.path) for problem in found} == {
        (4, "nodes.a.memory"),
        (4, "nodes.b.memory"),
    }


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("nodes:\n\ta: {}", 4, "tab"),
        ("os:\xa0debian-12\narch: x86_64", 3, "no-break space"),
        ("os: debian-12\r\tarch: x86_64", 4, "tab"),
        ("nodes:\n  a:\n    memory:4G\n    hosts: a1", 5, "No space follows"),
        ("nodes: {a: {hosts: a1, roles: 'controller, login'}}", 3, "as [controller, login]"),
        ("nodes: {a: {hosts: a1, gpus: 8}}", 3, "{model: h100-sxm, count: 8}"),
        ("nodes: {a: {hosts: 'n[1-999999999]'}}", 3, "more than 100,000 hosts"),
        ("sets: {s: 'n[1-999999999]'}", 3, "more than 100,000 hosts"),
        ("sets: {s: '" + "[1-9]" * 100_000 + "'}", 3, "too long"),
        (
            "sets:\n" + "".join(f"  s{i}: n[1-100000]\n" for i in range(99)),
            24,
            "2,000,000 names in all",
        ),
        (
            "extras:\n" + "".join(f"  e{i}:\n    nodes: n[1-100000]\n" for i in range(99)),
            45,
            "2,000,000 names in all",
        ),
        (
            f"variables:\n  A: &a {'x' * 10**6}\n" + "".join(f"  B{i}: *a\n" for i in range(99)),
            67,
            "aliases",
        ),
        ("```", 3, "Markdown fence"),
        ("sets: {s: [node[1-3]]}", 3, "put quotes"),
        ("variables: {A: *nothing}", 3, "No anchor"),
        ("variables: &loop {A: *loop}", 3, "No anchor"),
        ("variables: {A: !!python/name:os.system x}", 3, "tags"),
        ('variables: {A: "two\\nlines"}', 3, "line break"),
        ("os: debian-12\n---\nname: other", 5, "second document"),
        ("sets: " + "[" * 100_000, 3, "nest more than 32"),
        (
            "nodes: {a: {hosts: 'a[1-60000]'}, b: {hosts: 'b[1-60000]'}}",
            3,
            "more than 100,000 hosts",
        ),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25)),
            20,
            "aliases",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_cannot_be_read_names_the_cause_and_the_line(errors, text, line, cause):
    (found,) = errors(text)
    assert found.line == line
    assert cause in str(found)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a cluster file"),
        (b"version: 2\nname: x\nnovelty: 1", "Upgrade hpcdeploy"),
        ("version: 1\nname: caf\xe9".encode("latin-1"), "2: The value .* not UTF-8"),
        (b"#" * (16 * 2**20 + 1), "larger than 16 MiB"),
    ],
    ids=["empty", "newer", "latin-1", "huge"],
)
def test_a_whole_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "cluster.yaml").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        loader.load(tmp_path / "cluster.yaml")


def test_a_private_key_pasted_by_mistake_is_not_echoed(errors):
    (found,) = errors(
        "users: {ada: {uid: 2001, ssh_keys: '-----BEGIN OPENSSH PRIVATE KEY----- b3BlbnNzaC1r'}}"
    )
    assert "b3Blbn" not in str(found)


def test_numbered_addresses_follow_the_name_and_not_the_position(load):
    cluster = load("""
        networks: {a: {subnet: 10.0.0.0/23}}
        nodes: {g: {hosts: "gpu[07,200]", addresses: {a: 10.0.0.100 + n}}}
    """)
    assert [str(host.ssh_address) for host in cluster.hosts.values()] == ["10.0.0.107", "10.0.1.44"]


def test_selectors_take_groups_ranges_sets_and_all(load):
    cluster = load("""
        nodes: {a: {hosts: "a[1-3]"}, b: {hosts: "b[1-2]"}}
        sets: {some: ["a[1-2]"], more: "some,b"}
    """)
    assert [host.name for host in cluster.select(["more"])] == ["a1", "a2", "b1", "b2"]
    assert len(cluster.select(["all"])) == 5


def test_a_group_overrides_ssh_key_by_key(load):
    ssh = (
        load("ssh: {user: admin, port: 22}\nnodes: {a: {hosts: a1, ssh: {port: 2222}}}")
        .groups["a"]
        .ssh
    )
    assert (ssh.user, ssh.port) == ("admin", 2222)


def _places(data):
    for key, value in (
        data.items()
        if isinstance(data, dict)
        else enumerate(data)
        if isinstance(data, list)
        else ()
    ):
        yield data, key
        yield from _places(value)


_WORDS = st.sampled_from(
    ["", "all", "gpu", "a", "0", "10.0.0.1", "::1", "~x", "[key]", "hosts", "cpus", "local", "none"]
)
_TEXT = _WORDS | st.text(max_size=6)
_VALUES = st.recursive(
    st.none() | _TEXT, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=4
)


@settings(
    derandomize=True, max_examples=120, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def test_any_edit_gives_a_cluster_or_located_problems(tmp_path, data):
    document = yaml.safe_load(RICH)
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = data.draw(st.sampled_from(list(_places(document))))
        if isinstance(holder, dict) and data.draw(st.booleans()):
            holder[data.draw(_TEXT)] = holder.pop(key)
        else:
            holder[key] = data.draw(_VALUES)
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(document))
    try:
        _, problems = loader.load(tmp_path / "cluster.yaml")
    except BadInput as refused:
        problems = refused.problems
    assert all(problem.line and problem.remedy and len(problem.message) > 1 for problem in problems)


@settings(
    derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.integers(0, len(RICH)),
    st.integers(0, 8),
    st.binary(max_size=2) | st.sampled_from([b"\t", b"*", b"["]),
)
def test_any_damage_gives_a_cluster_or_located_problems(tmp_path, start, length, noise):
    (tmp_path / "cluster.yaml").write_bytes(
        RICH.encode()[:start] + noise + RICH.encode()[start + length :]
    )
    try:
        _, problems = loader.load(tmp_path / "cluster.yaml")
    except BadInput as refused:
        problems = refused.problems
    assert all(problem.line and problem.remedy for problem in problems)
