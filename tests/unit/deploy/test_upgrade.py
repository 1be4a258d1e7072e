"""Who is upgraded when, and what is refused. A host's own phases are tested with the agent."""

import json
from dataclasses import asdict

import pytest

from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.slurm_upgrade.control import Begin, Sighting
from hpcdeploy.agent.slurm_upgrade.order import Progress
from hpcdeploy.agent.slurm_upgrade.rehearsal import OfferedPlugin, Outlook, RehearseUpgrade
from tests.fake.site import CLUSTER
from tests.support import problem

FILE = CLUSTER.replace("debian-12", "debian-13").replace(
    "  compute: {",
    "  login: {hosts: login1, roles: [login], addresses: {cluster: 192.0.2.5}}\n  compute: {",
)
RAISED = ("kind: slurm", 'kind: slurm\n  version: "26.05"')
PROGRESS = "/var/lib/hpcdeploy/test/slurm-upgrade/progress.json"


def has(host, release):
    host.outputs["dpkg-query -Wf '${db:Status-Status} ${Version}'"] = Output(
        0, f"installed {release}.1-1", ""
    )


def upgrading(site, host, error=""):
    def begin(question):
        site.log.append((host.name, "upgrade"))
        progress = Progress(question.old, question.new, "undone" if error else "done", error=error)
        has(host, question.old if error else question.new)
        host.write(PROGRESS, json.dumps(asdict(progress)))
        return Sighting(False, progress)

    host.answers[Begin] = begin


@pytest.fixture
def site(fake):
    site = fake(FILE).deployed()
    for host in site.hosts.values():
        has(host, "24.11")
        upgrading(site, host)
        host.answers[RehearseUpgrade] = lambda question: Outlook()
    site.edit(RAISED)
    return site


def upgraded(site):
    return [host for host, what in site.log if what == "upgrade"]


def test_the_controller_goes_first_and_each_node_is_claimed_with_its_jobs_running(site):
    job = site.scheduler.start_job("node1", "node2")
    assert "no way back" in site.apply(code=2)["problems"][0]["message"]
    site.apply("--yes", "--batch", "2")
    turns = [entry for entry in site.log if entry[1] in ("upgrade", "drain", "resume")]
    assert turns[:4] == [
        ("head1", "upgrade"),
        *(("node3", step) for step in ("drain", "upgrade", "resume")),
    ]
    # The hosts of a batch go at the same time.
    assert (set(upgraded(site)[2:4]), upgraded(site)[4:]) == ({"node1", "node2"}, ["login1"])
    assert (site.scheduler.jobs, site.scheduler.reasons()) == ([job], {})
    assert site.run("plan", "--exit-code")["problems"] == []


@pytest.mark.parametrize(("broken", "reached"), [("head1", 1), ("node1", 2)])
def test_a_failure_stops_it_and_the_next_run_goes_on(site, broken, reached):
    upgrading(site, site.hosts[broken], "disk full")
    said = problem(site.apply("--yes", code=1), "slurm-upgrade")["message"]
    assert said.startswith(f"{broken}: ")
    assert "disk full. It has Slurm 24.11, as before" in said
    assert (len(upgraded(site)), site.scheduler.reasons()) == (reached, {})
    assert "24.11" in problem(site.run("status"), "slurm-version")["message"]
    upgrading(site, site.hosts[broken])
    site.apply("--yes")
    assert sorted(set(upgraded(site))) == sorted(site.hosts)


def test_an_upgrade_that_has_begun_goes_before_any_other_change(site):
    site.hosts["head1"].write(PROGRESS, json.dumps(asdict(Progress("24.11", "26.05", "convert"))))
    site.edit(("ada: {uid: 2001}", "ada: {uid: 2001}\n  lin: {uid: 2002}"))
    document = site.apply("--yes")
    assert site.log[0] == ("head1", "upgrade")
    assert {"command:upgrade Slurm", "user:lin"} <= {c["resource"] for c in document["changes"]}
    assert document["problems"] == []


def test_it_does_not_begin_after_another_change_has_failed(site):
    site.edit(("ada: {uid: 2001}", "ada: {uid: 2001}\n  lin: {uid: 2002}"))
    site.hosts["node2"].failing["user:lin"] = "no space"
    site.apply("--yes", code=1)
    assert upgraded(site) == []


def test_no_host_gets_ahead_of_the_controller(site):
    for limit in ("node1", "head1"):
        assert (
            "--limit"
            in problem(site.apply("--yes", "--limit", limit, code=None), "slurm-version")["remedy"]
        )
    site.run("rotate-key", "--yes", code=None)
    assert upgraded(site) == []


def test_a_node_that_is_away_is_upgraded_by_a_later_run(site):
    site.hosts["node2"].reachable = False
    site.apply("--yes", code=None)
    site.hosts["node2"].reachable = True
    site.log.clear()
    site.apply("--yes")
    assert upgraded(site) == ["node2"]


def test_without_a_version_in_the_file_other_releases_are_only_named(site):
    site.edit(RAISED[::-1])
    has(site.hosts["node1"], "23.11")
    document = site.apply("--yes")
    said = problem(document, "slurm-version")["message"]
    assert (said, upgraded(site)) == ("node1: Slurm is 23.11, and the file declares 24.11.", [])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda site: has(site.hosts["node2"], "22.05"),
            "Upgrade to 23.11 and then to 25.05 first",
        ),
        (lambda site: site.edit(("26.05", "27.11")), "does not know"),
        (lambda site: site.edit(("node[1-3]", "node[1-4]")), "slurmd would be installed ahead"),
        (
            lambda site: site.edit(("kind: slurm", "settings: {MetricsType: metrics/openmetrics}")),
            "24.11 would stop at MetricsType",
        ),
        (
            lambda site: site.edit(("kind: slurm", "settings: {AccountingStorageHost: db}")),
            "slurmdbd does not answer",
        ),
        (
            lambda site: site.hosts["node3"].answers.update(
                {RehearseUpgrade: lambda _: Outlook(older_jobs="23.11")}
            ),
            "node3: jobs still run on Slurm 23.11",
        ),
    ],
)
def test_what_would_lose_jobs_is_refused(site, spoil, words):
    spoil(site)
    found = problem(site.apply("--yes", code=2), "slurm-upgrade")
    assert words in f"{found['message']} {found['remedy']}"
    assert site.log == []


def test_a_pyxis_for_another_slurm_is_refused_before_it_is_installed(fake):
    text = FILE.replace("kind: slurm", "containers: pyxis").replace("4GiB", "4GiB, scratch: /nvme")
    site = fake(text)
    for host in site.hosts.values():
        host.answers[OfferedPlugin] = lambda question: "23.11"
    assert (
        "built for Slurm 23.11, not 24.11" in problem(site.apply(code=2), "other-slurm")["message"]
    )
    assert site.log == []
