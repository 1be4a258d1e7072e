import json
import textwrap

import pytest
import yaml

from hpcdeploy.base.problems import BadInput
from hpcdeploy.importers.added_keys import added_keys
from hpcdeploy.importers.slurm import from_slurm
from hpcdeploy.remote.route import route
from tests.importing import SLURM_SAMPLES, meaning, rendered, said, slurm_sample, written
from tests.support import NO_ROUTE, SAMPLES, hpcdeploy, hpcdeploy_json, problem

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="no samples")

HEAD = "ClusterName=site\nSlurmctldHost=head\n"
SITE = """\
# Café
ClusterName=site
SlurmctldHost=head(10.1.0.1)
GresTypes=gpu,shard
PriorityFavorSmall=NO
JobAcctGatherFrequency = 010
NodeName=DEFAULT Sockets=2 CoresPerSocket=4 ThreadsPerCore=2
NodeName=c[01-02] RealMemory=64000
NodeName=c03 RealMemory=64000
NodeName=g[1-2] RealMemory=498073 Gres=gpu:h100:8 \\
    Features=fast,ib  # the new ones
NodeName=odd CPUs=8 RealMemory=1000 Gres=gpu:l4:1,shard:4 Reason="fan \\#2 is loud" State=DRAIN
NodeSet=quick Feature=fast
PartitionName=DEFAULT MaxTime=720
PartitionName=all Nodes=ALL Default=YES
PartitionName=quick Nodes=quick MaxTime=12:00:00 OverSubscribe=NO
PartitionName=some Nodes=c[01,03],odd MaxTime=INFINITE
"""
# What hpcdeploy cannot deploy Slurm without.
ADDED = {"slurmctldparameters", "slurmuser", "statesavelocation"}
# The same as Slurm's own defaults.
HARMLESS = {"slurmdspooldir", "slurmctldpidfile", "slurmdpidfile"}


@pytest.fixture
def imported(tmp_path):
    def imported(text, **files):
        for name, content in {"slurm": text, **files}.items():
            (tmp_path / f"{name}.conf").write_text(textwrap.dedent(content).lstrip("\n"))
        site = from_slurm(tmp_path / "slurm.conf")
        return site, written(site, tmp_path)

    return imported


@pytest.fixture
def refused(imported):
    def refused(text, **files):
        with pytest.raises(BadInput) as refusal:
            imported(text, **files)
        (found,) = refusal.value.problems
        return found

    return refused


def assert_the_same_again(folder, scratch):
    site = from_slurm(folder)
    nodes, partitions, keys = meaning((folder / "slurm.conf").read_text(), folder)
    cluster = written(site, scratch)
    new_nodes, new_partitions, new_keys = meaning(rendered(cluster)["slurm.conf"])
    assert new_nodes == nodes
    assert new_partitions == partitions
    controller = keys.pop("slurmctldhost", None) or keys.pop("controlmachine")
    assert controller in new_keys.pop("slurmctldhost")
    # No Slurm that hpcdeploy deploys has the first, or this site's value of the second.
    gone = {key for key in ("fastschedule", "taskpluginparam") if key in keys.keys() - new_keys}
    keys = {key: value for key, value in keys.items() if key not in gone}
    assert {key: new_keys[key] for key in keys} == keys | {
        "clustername": keys["clustername"].lower()
    }
    # PrologFlags comes with `node_access: jobs`, which `init` names among its guesses.
    added = new_keys.keys() - keys.keys() - HARMLESS - {"prologflags"}
    assert added <= ADDED
    named = str(list(added_keys(site.slurm_source, cluster))).lower()
    assert all(key in named for key in added)
    left = said(site, "not-carried").lower()
    assert all(key in left for key in gone)
    assert bool(left) == bool(gone)


@pytest.mark.parametrize(
    "select", ["", "SelectType=select/linear\n", "SelectTypeParameters=CR_CPU\n"]
)
def test_memory_is_scheduled_as_the_source_has_it(imported, select):
    text = rendered(imported(SITE + select)[1])["slurm.conf"]
    assert [
        word for word in text.split() if word.startswith(("Select", "DefMem"))
    ] == select.split()


def test_init_names_a_script_of_the_sites_that_would_be_replaced(tmp_path):
    (tmp_path / "slurm.conf").write_text(f"{SITE}Prolog=/etc/slurm/job-prolog\n")
    document = hpcdeploy_json("init", "--from-slurm", "slurm.conf", cwd=tmp_path, prefix=NO_ROUTE)
    assert "writes its own /etc/slurm/job-prolog" in problem(document, "added")["message"]


def test_init_names_the_keys_that_will_differ(tmp_path):
    own = "SlurmUser=slurm\nUnkillableStepTimeout=90\nEpilog=/site/epilog\n"
    (tmp_path / "slurm.conf").write_text(SITE + own)
    document = hpcdeploy_json("init", "--from-slurm", "slurm.conf", cwd=tmp_path, prefix=NO_ROUTE)
    assert problem(document, "added")["message"] == (
        "Once `scheduler` is managed, hpcdeploy adds EpilogSlurmctld, HealthCheckInterval, "
        "HealthCheckNodeState, HealthCheckProgram, Prolog, PrologFlags, ReturnToService, "
        "SchedulerParameters, SlurmctldParameters, StateSaveLocation, and changes Epilog."
    )


def test_rendering_an_import_gives_the_same_again(tmp_path):
    (tmp_path / "slurm.conf").write_text(SITE)
    assert_the_same_again(tmp_path, tmp_path)


@needs_samples
@pytest.mark.parametrize("name", SLURM_SAMPLES)
def test_rendering_a_real_site_gives_the_same_again(tmp_path, name):
    assert_the_same_again(slurm_sample(name, tmp_path), tmp_path)


@needs_samples
@pytest.mark.parametrize("name", SLURM_SAMPLES[:3])
def test_a_real_site_imports_with_its_counts(tmp_path, name):
    folder = slurm_sample(name, tmp_path)
    summary = hpcdeploy_json(
        "init", "--from-slurm", folder / "slurm.conf", cwd=tmp_path, prefix=NO_ROUTE
    )["summary"]
    counts = {
        "nodes": summary["compute_nodes"],
        "gpus": summary["gpus"],
        "partitions": summary["partitions"],
    }
    assert counts == json.loads((folder / "expected.json").read_text())


def test_hosts_fold_into_groups_and_hardware_is_native(imported):
    _, cluster = imported(SITE)
    groups = {name: group.spec for name, group in cluster.groups.items()}
    assert {name: group.hosts for name, group in groups.items()} == {
        "controller": ("head",),
        "compute": ("c01", "c02", "c03"),
        "h100": ("g1", "g2"),
        "l4": ("odd",),
    }
    assert (groups["h100"].cpu_count, groups["h100"].memory, groups["h100"].settings) == (
        16,
        512 * 2**30,
        {"Features": "fast,ib"},
    )
    # `h100` could be three models, and `l4` is one.
    assert [(g.model, g.count, g.type) for name in ("h100", "l4") for g in groups[name].gpus] == [
        ("unknown", 8, "h100"),
        ("l4", 1, "l4"),
    ]
    assert (cluster.spec.manage, cluster.spec.os, str(cluster.controller.ssh_address)) == (
        (),
        None,
        "10.1.0.1",
    )
    assert route(cluster, cluster.controller).address == "head"
    assert cluster.partitions["all"].max_time == 12 * 3600


def test_any_yaml_reader_sees_times_zeros_and_no_as_text(imported, tmp_path):
    imported(SITE)
    scheduler = yaml.safe_load((tmp_path / "cluster.yaml").read_text())["scheduler"]
    assert scheduler["partitions"]["quick"] == {
        "nodes": ["quick"],
        "max_time": "12:00:00",
        "settings": {"OverSubscribe": "NO"},
    }
    assert [
        scheduler["settings"][key] for key in ("PriorityFavorSmall", "JobAcctGatherFrequency")
    ] == ["NO", "010"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", " \t\n").rstrip().encode(),
        lambda text: (
            text.replace("RealMemory", "realmemory").replace("NodeName", "NODENAME").encode()
        ),
        lambda text: text.replace("Features=", "Feature = ").replace(" Real", "\tReal").encode(),
    ],
)
def test_a_file_as_people_save_it_imports_like_the_clean_one(imported, tmp_path, saved):
    clean = imported(SITE)[1].spec
    (tmp_path / "slurm.conf").write_bytes(saved(SITE))
    assert written(from_slurm(tmp_path / "slurm.conf"), tmp_path).spec == clean


def test_each_node_keeps_its_own_address_and_port(imported):
    _, cluster = imported(
        HEAD
        + (
            "NodeName=b[10,9],a1 NodeAddr=10.2.0.[7-9] Port=7001-7003\n"
            "NodeName=x[1-2] NodeHostname=x[1-2]-eth"
        )
    )
    conf = rendered(cluster)["slurm.conf"]
    assert "NodeName=a1,b[9-10] NodeAddr=10.2.0.[9,8,7] Port=7003,7002,7001" in conf
    assert "NodeName=x[1-2] NodeHostname=x1-eth,x2-eth" in conf
    assert route(cluster, cluster.hosts["b10"]).address == "10.2.0.7"
    assert cluster.hosts["x1"].group.ssh.host == "{name}-eth"


def test_includes_are_found_in_a_copy_of_the_folder(imported, tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/site.conf").write_text("NodeName=a1\nInclude more.conf")
    _, cluster = imported(HEAD + "include /etc/slurm/conf.d/%c.conf", more="NodeName=a2")
    assert list(cluster.hosts) == ["a1", "a2", "head"]


def test_a_file_with_no_controller_still_imports(imported):
    site, cluster = imported("NodeName=a[1-2]\nPartitionName=p Nodes=ALL")
    assert (cluster.controller, len(cluster.partition_hosts("p"))) == (None, 2)
    assert said(site, "no-controller")


def test_the_controller_may_be_a_node_under_its_full_name(imported):
    _, cluster = imported("ControlMachine=A1.example.org\nNodeName=a[1-2]")
    assert (list(cluster.hosts), cluster.controller.group.spec.roles) == (
        ["a1", "a2"],
        ("controller", "compute"),
    )


def test_gres_conf_is_shipped_only_if_it_says_more(imported):
    conf = HEAD + "GresTypes=gpu\nNodeName=g[1-2] Gres=gpu:2\nPartitionName=p Nodes=ALL"
    site, cluster = imported(conf, gres="Name=gpu File=/dev/nvidia[0-1]")
    assert (site.files, said(site, "inconsistent")) == ({}, "")
    assert "NodeName=g[1-2] Name=gpu File=/dev/nvidia[0-1]" in rendered(cluster)["gres.conf"]
    more = "NodeName=g[1-2] Name=gpu Type=NVIDIA_L40S File=/dev/nvidia[2-3] Cores=0-3\n"
    _, cluster = imported(
        conf, gres="include devices.conf", devices=more, topology="SwitchName=s Nodes=g[1-2]  # one"
    )
    assert (rendered(cluster)["gres.conf"], rendered(cluster)["topology.conf"]) == (
        more,
        "SwitchName=s Nodes=g[1-2]\n",
    )
    assert [(gpus.model, gpus.type) for gpus in cluster.hosts["g1"].group.spec.gpus] == [
        ("l40s", None)
    ]
    assert not cluster.spec.checks


def test_cgroups_confine_what_they_did_before(imported):
    conf = HEAD + "TaskPlugin=task/cgroup\nNodeName=a"
    site, cluster = imported(conf)
    assert ("cgroup.conf" in rendered(cluster), "no cgroup.conf" in said(site)) == (False, True)
    assert (
        rendered(imported(conf, cgroup="ConstrainCores=yes")[1])["cgroup.conf"]
        == "ConstrainCores=yes\n"
    )


@pytest.mark.parametrize(
    ("text", "files", "place", "words"),
    [
        ("NodeName=a[2-3] CPUs=9", {}, "slurm.conf:5", "a2 is defined again"),
        ("PartitionName=q Nodes=a[2-4]", {}, "slurm.conf:5", "No NodeName line defines a[3-4]"),
        ("PartitionName=q Nodes=a1 Default=YES", {}, "slurm.conf:4", "the last one is"),
        ("PartitionName=q Nodes=a1 MaxTime=soon", {}, "slurm.conf:5", "no time limit"),
        ("PartitionName=gpu Nodes=a1", {}, "slurm.conf:5", "has a GPU"),
        ("NodeName=b1 CPUs=8", {}, "slurm.conf:5", "b1 is in no partition"),
        (
            "NodeName=b1 CPUs=7 Sockets=2 CoresPerSocket=4",
            {},
            "slurm.conf:5",
            "CPUs=7 does not fit",
        ),
        ("NodeName=b1 Gres=gpu:1", {}, "slurm.conf:5", "GresTypes does not list gpu"),
        ("NodeName=b1 RealMemory=64G", {}, "slurm.conf:5", "RealMemory=64G is not a number"),
        (
            "NodeName=b1 Gres=gpu:4",
            {"gres": "NodeName=b1 Name=gpu File=/d[0-2]"},
            "gres.conf:1",
            "4 GPUs in slurm.conf and 3",
        ),
        (
            "NodeName=b1 Gres=gpu:x:1",
            {"gres": "NodeName=b1 Name=gpu Type=y File=/d"},
            "gres.conf:1",
            "other types",
        ),
        ("", {"gres": "NodeName=z Name=gpu File=/d"}, "gres.conf:1", "no node z"),
        ("", {"topology": "SwitchName=s Nodes=a[1-3]"}, "topology.conf:1", "no node a3"),
        ("", {"topology": "SwitchName=s Nodes=a1"}, "topology.conf", "a2 is on no switch"),
        ("", {"topology": "SwitchName=s Switches=t"}, "topology.conf:1", "no switch t"),
    ],
)
def test_an_inconsistency_is_a_warning_at_its_line(imported, text, files, place, words):
    base = HEAD + "NodeName=a[1-2]\nPartitionName=p Nodes=a[1-2] Default=YES\n"
    assert not said(imported(base)[0], "inconsistent")
    site, _ = imported(base + text, **files)
    assert [
        line
        for line in said(site, "inconsistent").splitlines()
        if f"{place}: warning" in line and words in line
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("DownNodes=a1 State=DOWN", "DownNodes=a1"),
        ("FastSchedule=1", "FastSchedule"),
        ("SlurmctldHost=a-spare", "is the primary controller"),
        ("SlurmUser=root", "SlurmUser=root"),
        ("Prolog=/a\nProlog=/b", "The first Prolog"),
        ('PartitionName=later Nodes=""', "partition later"),
        ("PartitionName=a+b Nodes=a1", "partition a+b"),
        ("NodeName=b[1-3] NodeAddr=x,y", "NodeAddr of b[1-3]"),
        ("NodeSet=warm Nodes=a1\nSuspendExcNodes=warm", "node set in SuspendExcNodes"),
        ("NodeName=ungrouped", "ungrouped"),
        ("MailProg=/a\\\\b", "MailProg"),
        ("include conf.d/*.conf", "conf.d/*.conf"),
    ],
)
def test_what_cannot_be_carried_is_listed_also_in_the_file(imported, tmp_path, text, words):
    site, _ = imported(HEAD + "NodeName=a1\n" + text)
    assert words in said(site, "not-carried")
    assert words in (tmp_path / "cluster.yaml").read_text()


def test_no_password_reaches_any_output(tmp_path):
    (tmp_path / "in").mkdir()
    secrets = (
        "JobCompPass=hunter2 hunter2=x\nJobCompLoc=https://me:hunter2@db/x\n"
        "JobCompParams=a,password=hunter2\n"
    )
    (tmp_path / "in/slurm.conf").write_text(
        f"{HEAD}{secrets}AccountingStoragePass=/run/munge/second.socket"
    )
    (tmp_path / "in/acct_gather.conf").write_text("ProfileInfluxDBPass=hunter2")
    (tmp_path / "in/job_submit.lua").write_text("local token = 'hunter2'")
    done = hpcdeploy("init", "--from-slurm", "in", cwd=tmp_path, prefix=NO_ROUTE)
    text = (tmp_path / "cluster.yaml").read_text()
    left = ("JobCompPass", "JobCompLoc", "JobCompParams", "acct_gather.conf", "job_submit.lua")
    assert all(name in done.stderr for name in left)
    assert "second.socket" in text
    assert not (tmp_path / "cluster-slurm").exists()
    (tmp_path / "in/slurm.conf").write_text(f"{HEAD}JobCompPass=my hunter2")
    failed = hpcdeploy(
        "init", "--from-slurm", "in", "-o", "b.yaml", cwd=tmp_path, prefix=NO_ROUTE, code=2
    )
    assert "hunter2" not in text + done.stdout + done.stderr + failed.stderr


@pytest.mark.parametrize(
    ("text", "files", "line", "words"),
    [
        ("NodeName=n[1-999999999]", {}, 3, "more than 100,000 hosts"),
        ("NodeName=a[1-60000]\nNodeName=b[1-60000]", {}, 4, "more than 100,000 hosts"),
        ("NodeName=a\nPartitionName=p Nodes=r[1-9999]n[1-9999]", {}, 4, "more than 100,000 hosts"),
        ("NodeName=n[3-1]", {}, 3, "low to high"),
        (
            "include a.conf",
            {"a": "include b.conf", "b": "#\ninclude /etc/slurm/a.conf"},
            2,
            "includes itself",
        ),
        (
            "include f0.conf",
            {f"f{i}": f"include f{i + 1}.conf" for i in range(40)},
            1,
            "more than 32 deep",
        ),
        ("include a.conf\n" * 20, {"a": "#" * 2**20}, 19, "16 MiB"),
        ("include absent.conf", {}, 3, "no file absent.conf"),
        ("NodeName={{ name }}", {}, 3, "template"),
        ("NodeName=a Reason=two words", {}, 3, "quotes"),
        ("NodeName=a\xa0CPUs=2", {}, 3, "no-break space"),
        ("Nodes of the first rack", {}, 3, "# before a comment"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_read_is_refused_at_its_line(refused, text, files, line, words):
    found = refused(HEAD + text, **files)
    assert (found.line, words in str(found)) == (line, True)


def test_a_slip_on_every_line_is_told_a_few_times(tmp_path):
    lines = (f"NodeName=n{number} CPUs=7 Sockets=2 CoresPerSocket=4\n" for number in range(500))
    (tmp_path / "slurm.conf").write_text(HEAD + "".join(lines))
    told = hpcdeploy("init", "--from-slurm", ".", cwd=tmp_path, prefix=NO_ROUTE).stderr
    assert (told.count("does not fit"), told.count("and 489 more")) == (1, 1)


def test_another_kind_of_file_is_refused(refused):
    assert "not a slurm.conf" in refused("Name=gpu File=/dev/nvidia0").message


def test_init_overwrites_nothing_and_leaves_nothing_when_it_fails(tmp_path):
    (tmp_path / "slurm.conf").write_text(SITE)
    (tmp_path / "topology.conf").write_text("SwitchName=s Nodes=c[01-03],g[1-2],odd\n")
    (tmp_path / "cluster.schema.json").write_text("mine")
    (tmp_path / "cluster-slurm").mkdir()
    (tmp_path / "cluster-slurm/topology.conf").write_text("mine")
    command = {"cwd": tmp_path, "prefix": NO_ROUTE}
    refusal = hpcdeploy_json("init", "--from-slurm", "slurm.conf", code=2, **command)
    assert (problem(refusal, "output")["file"], refusal["file"]) == (
        "cluster-slurm/topology.conf",
        None,
    )
    assert not (tmp_path / "cluster.yaml").exists()
    assert (
        hpcdeploy_json("init", "--from-slurm", "slurm.conf", "-o", "b.yaml", **command)["file"]
        == "b.yaml"
    )
    shipped = (tmp_path / "b-slurm/topology.conf").read_text()
    assert shipped == (tmp_path / "topology.conf").read_text()
    assert [
        (tmp_path / name).read_text()
        for name in ("cluster.schema.json", "cluster-slurm/topology.conf")
    ] == ["mine"] * 2
