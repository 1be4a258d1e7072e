"""What a change to Slurm's files takes.

Numbers are those of the reports on deploying in the pitfalls reference.
"""

from dataclasses import asdict

import pytest

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import workload
from hpcdeploy.deploy.workload import Workload
from hpcdeploy.maintenance.rolling import batches
from hpcdeploy.remote.ask import Answers
from hpcdeploy.schedulers.interface import Edit, Impact
from hpcdeploy.schedulers.slurm import changes as slurm_changes
from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.schedulers.slurm import upgrades

SITE = """
    os: debian-12
    nodes:
      head: {hosts: head, roles: controller}
      cpu: {hosts: "c[1-2]", cpus: 4}
      gpu: {hosts: g1, cpus: 4, gpus: {model: l4, count: 4}}
    scheduler:
      settings: {MinJobAge: 300}
      partitions: {all: {default: true}, short: {nodes: cpu, max_time: 30m}}
"""
NODES = "c1|all|mixed|1|4|(null)|none\nc2|all|idle|1|4|(null)|none\ng1|all|mixed|1|4|gpu:4|none\n"
JOBS = "7|all|c1,g1|ada\n8_2|all|g1|ada\n9|short,all||ada\n"
EVERY = {"c1", "c2", "g1"}


def answers(replies):
    plain = {q: {"value": asdict(v) if isinstance(v, Output) else v} for q, v in replies.items()}
    return Answers(plain, 0, 0)


def running(cluster, slurm_answers=True, **daemons):
    said = {}
    for host in cluster.hosts:
        programs, *others = workload.questions(cluster, host)
        outputs = (
            [Output(0, NODES, ""), Output(0, JOBS, "")]
            if slurm_answers
            else [Output(1, "", "down")] * 2
        )
        own = daemons.get(host, "slurmctld" if host == "head" else "slurmd").split()
        said[host] = answers({programs: own, **dict(zip(others, outputs, strict=False))})
    return Workload(cluster, said)


def edit(old, new, name="slurm.conf"):
    texts = [one if isinstance(one, str) else slurm_conf.files(one)[name] for one in (old, new)]
    return Edit(f"/etc/slurm/{name}", *texts)


def conf(cluster):
    return slurm_changes.read(slurm_conf.files(cluster)["slurm.conf"])


@pytest.mark.parametrize(
    ("old", "new", "restarts"),
    [
        ("30m", "45m", []),
        ("MinJobAge: 300", "MinJobAge: 600", []),
        ("g1, cpus: 4", "g1, settings: {Weight: 5}, cpus: 4", []),
        ("MinJobAge: 300", "maxjobcount: 300", ["22.05"]),
        ("c[1-2]", "c[1-3]", ["22.05", "23.11"]),
        ("c[1-2]", "c1", ["22.05", "23.11", "24.11"]),
        ("MinJobAge: 300", "SlurmdPort: 7000", ["22.05", "23.11", "24.11"]),
    ],
)
def test_reconfigure_or_restart_follows_the_version(load, old, new, restarts):
    before, after = conf(load(SITE)), conf(load(SITE.replace(old, new)))
    assert [
        v
        for v in ("22.05", "23.11", "24.11")
        if not slurm_changes.takes_reconfigure(before, after, v)
    ] == restarts


@pytest.mark.parametrize(("version", "restarts"), [("22.05", True), ("24.11", False)])
def test_a_new_node_restarts_the_other_slurmds_only_where_slurm_needs_it(load, version, restarts):
    def revision(text):
        cluster = load(text.replace("    scheduler:", f"    scheduler:\n      version: {version}"))
        return [
            r.revision
            for p in desired_state(cluster, {}, [cluster.hosts["g1"]])
            for r in p.resources
            if r.id == "service:slurmd"
        ]

    assert (revision(SITE) != revision(SITE.replace("c[1-2]", "c[1-3]"))) == restarts
    assert (
        revision(SITE)
        == revision(SITE.replace("30m", "45m"))
        != revision(SITE.replace("g1, cpus: 4", "g1, cpus: 8"))
    )


@pytest.mark.parametrize(
    ("old", "new", "drains", "jobs"),
    [
        ("30m", "45m", set(), set()),
        ("c[1-2]", "c[1-3]", set(), set()),
        ("c[1-2]", "c1", {"c2"}, set()),
        (
            '2]", cpus: 4',
            '2]", settings: {CpuSpecList: 0}, cpus: 4',
            {"c1", "c2"},
            {"7"},
        ),
        ("count: 4", "count: 3", {"g1"}, {"7", "8_2"}),
        ("MinJobAge: 300", "SlurmdSpoolDir: /var/spool/other", EVERY, {"7", "8_2"}),
    ],
)
def test_only_the_nodes_that_a_change_harms_are_drained(load, old, new, drains, jobs):
    cluster = load(SITE)
    assert running(cluster).of_edit(edit(cluster, load(SITE.replace(old, new)))) == Impact(
        drains, jobs
    )


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("short:", "brief:", "without the partition short Slurm cancels job 9"),
        (
            "MinJobAge: 300",
            "SelectType: select/linear",
            "another selecttype makes Slurm forget jobs 7, 8_2, 9",
        ),
    ],
)
def test_what_would_lose_queued_jobs_is_held(load, old, new, said):
    cluster = load(SITE)
    assert said in running(cluster).of_edit(edit(cluster, load(SITE.replace(old, new)))).held[0]


def test_a_sites_own_file_is_read_with_its_defaults_and_what_it_includes_counts_as_changed(load):
    cluster = load(SITE)
    ours = slurm_conf.files(cluster)["slurm.conf"]
    settings = ours[: ours.index("NodeName")]
    theirs = (
        f"{settings}nodename=DEFAULT cpus=4 # CPUs=8\nNodeName=c1,c2 \\\n Weight=3\n"
        "Include gpus.conf\n"
    )
    assert running(cluster).of_edit(edit(theirs, cluster)).drains == {"g1"}


def test_other_device_files_drain_their_node(load):
    cluster = load(SITE)
    gres = slurm_conf.files(cluster)["gres.conf"]
    assert (
        running(cluster).of_edit(
            edit(gres, f"{gres}NodeName=g2 Name=gpu File=/dev/nvidia0", "gres.conf")
        )
        == Impact()
    )
    assert running(cluster).of_edit(
        edit(gres, gres.replace("[0-3]", "[4-7]"), "gres.conf")
    ).drains == {"g1"}


def test_a_node_is_drained_if_it_has_a_job_or_could_get_one(load):
    now = running(load(SITE), c1="slurmstepd", c2="")
    assert now.of_stopping(["head", "c1", "c2", "g1"]) == Impact({"c1", "g1"}, {"7", "8_2"})


@pytest.mark.parametrize(("controller", "held"), [("", "on c1,"), ("slurmctld", "on c[1-2],")])
def test_while_slurm_is_silent_the_hosts_processes_decide(load, controller, held):
    now = running(load(SITE), slurm_answers=False, head=controller, c1="slurmstepd", g1="")
    assert held in now.of_stopping(EVERY).held[0]
    assert now.of_stopping(["g1"]) == Impact()


def test_a_host_of_another_scheduler_is_held(load):
    assert (
        "PBS is not the cluster file's"
        in running(load(SITE), c2="pbs_mom").of_stopping(["c2"]).held[0]
    )


def test_the_canary_is_a_node_that_is_empty_and_will_be_resumed():
    states = ["drained|1|1||fan", "mixed|1|1||none", *["idle|1|1||none"] * 7]
    nodes = slurm.read_nodes(
        "\n".join(f"n{number}|p|{state}" for number, state in enumerate(states))
    )
    assert list(batches(nodes, nodes, "apply", None)) == [
        ["n2"],
        ["n3", "n4", "n5"],
        ["n6", "n7", "n8"],
        ["n1", "n0"],
    ]
    assert [len(batch) for batch in batches(nodes, nodes, "apply", 100)] == [1, 8]


@pytest.mark.parametrize(
    ("protocol", "system", "remedy"),
    [
        ("38", "debian-12", None),
        ("", "debian-13", None),
        ("38", "ubuntu-24.04", None),
        ("38", "debian-13", "Upgrade to 23.11 first"),
        ("37", "ubuntu-24.04", "Upgrade to 23.02 first"),
        ("42", "debian-12", "Slurm cannot go back"),
    ],
)
def test_an_upgrade_outside_the_window_is_refused(load, protocol, system, remedy):
    cluster = load(SITE.replace("debian-12", system))
    outputs = (Output(0, f"  {protocol}\n", ""), Output(0, "test", ""))
    said = answers(dict(zip(upgrades.questions(cluster), outputs, strict=True)))
    assert [found.remedy[: len(remedy)] for found in upgrades.refusals(cluster, said)] == [
        remedy
    ] * bool(remedy)


def test_nodes_may_not_be_newer_than_their_controller(load):
    (found,) = upgrades.refusals(load(SITE.replace("g1,", "g1, os: ubuntu-24.04,")), None)
    assert (found.path, found.message) == (
        "nodes.gpu.os",
        "These hosts get Slurm 23.11, which cannot join a controller with 22.05.",
    )


def test_a_hosts_files_do_not_depend_on_which_hosts_are_in_the_run(load):
    cluster = load(SITE)
    alone = desired_state(cluster, {}, [cluster.hosts["c2"]])
    assert alone == [
        part for part in desired_state(cluster, {}, cluster.hosts.values()) if part.host == "c2"
    ]
    (ids,) = [
        [resource.id for resource in part.resources] for part in alone if part.component == "slurm"
    ]
    assert ids.index("user:slurm") < ids.index("package:slurmd")
