"""Today's code against what each release wrote and promised."""

import base64
import gzip
import json
import os
import re
import shutil
from itertools import accumulate
from pathlib import Path

import pytest

from hpcdeploy import __version__
from hpcdeploy.agent.healing import record as node_record
from hpcdeploy.agent.jobs.study import Study, Trial
from hpcdeploy.agent.probe import chunks
from hpcdeploy.agent.watch import record as job_record
from hpcdeploy.base.problems import BadInput
from hpcdeploy.deploy import snapshot
from hpcdeploy.deploy.records import read_records
from hpcdeploy.playbooks.tree import whole_tree
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec import loader
from tests import surface
from tests.compat import scenario
from tests.support import NO_ROUTE, hpcdeploy, hpcdeploy_json, needs_root, problem

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
# Their keys are the user's.
MAPS = ("partitions", "by_host", "parameters")
KEEPER = (
    "version: 1\nname: small\nconnection: local\nbecome: false\nnodes: {a: {hosts: h}}\n"
    "software: {prefix: p}\n"
)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


# CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {("scheduler", "node_access")}


def kept(release, name):
    return json.loads((release / f"{name}.json").read_text())


def offline(release, *arguments, code=0):
    variables = {**os.environ, "HPCDEPLOY_SITE": str(release / "head1/site.json")}
    return hpcdeploy_json(*arguments, cwd=release, prefix=NO_ROUTE, env=variables, code=code)


def breaks(old, new, path):
    """Where a program that reads `old` would fail on `new`."""
    if old is None or new is None or {type(old), type(new)} == {int, float}:
        return []
    if type(old) is not type(new):
        return [] if path.endswith((".measured", ".expected")) else [f"{path} has another type"]
    if isinstance(old, list):
        return [found for item in new for before in old for found in breaks(before, item, path)]
    if not isinstance(old, dict) or path.endswith(MAPS):
        return []
    gone = [f"{path}.{key} is gone" for key in old if key not in new]
    return gone + [
        found for key in old if key in new for found in breaks(old[key], new[key], f"{path}.{key}")
    ]


def assert_documents_hold(release, documents):
    old = kept(release, "documents")
    assert [
        found
        for name in old.keys() & documents.keys()
        for found in breaks(old[name], documents[name], name)
    ] == []


def test_this_version_has_its_folder():
    assert __version__ in [folder.name for folder in RELEASES]


def test_a_key_that_goes_or_changes_its_type_is_noticed():
    old = {"checks": [{"id": "a", "hosts": ["h"], "unit": None}]}
    assert breaks(old, {"checks": [{"id": "b", "hosts": [], "unit": "s", "new": 1}]}, "") == []
    assert breaks(old, {"checks": [{"hosts": "h", "unit": None}]}, "") == [
        ".checks.id is gone",
        ".checks.hosts has another type",
    ]


@pytest.mark.parametrize("kind", ["flags", "keys", "api"])
def test_every_name_is_still_there_with_its_default_and_nothing_new_is_required(release, kind):
    today = surface.whole()[kind]
    for owner, names in kept(release, "surface")[kind].items():
        for name, default in names.items():
            if (owner, name) not in CHANGED_DEFAULTS:
                assert default in (today[owner][name], surface.REQUIRED), (owner, name)
        assert {
            name for name, default in today[owner].items() if default == surface.REQUIRED
        } <= names.keys()


def test_documents_without_hosts_keep_their_shape(release, tmp_path):
    assert_documents_hold(release, scenario.without_hosts(tmp_path))


@needs_root
@pytest.mark.slow
def test_documents_with_hosts_keep_their_shape(tmp_path):
    documents = scenario.with_hosts(tmp_path)
    for release in RELEASES:
        assert_documents_hold(release, documents)


def test_its_cluster_files_load(release):
    files = sorted((release / "clusters").glob("*.yaml"))
    assert [loader.load(file)[0].name for file in files] == [
        re.search(r"(?m)^name: (\w+)", f.read_text())[1] for f in files
    ]


def test_its_lock_is_current_and_renders(release):
    assert [
        lock["status"] for lock in offline(release, "lock", "locked.yaml", "--check")["locks"]
    ] == ["current"]
    offline(release, "render", "locked.yaml", "-o", "out")
    assert (release / "out/locks/torch.conda-lock.yml").read_text() == next(
        release.glob("locks/locked/*.yml")
    ).read_text()


def with_history(release):
    (release / "keeper.yaml").write_text(KEEPER)
    shutil.copytree(release / "head1/history", release / "p/.state/small/history")
    return release / "p/.state/small/history"


def test_its_history_is_listed_whole(release):
    stored = [json.loads(file.read_text()) for file in sorted(with_history(release).glob("*.json"))]
    document = offline(release, "history", "keeper.yaml", "--show", "1")
    assert (document["problems"], document["file"]) == ([], (release / "lab.yaml").read_text())
    for before, entry in zip(stored, document["entries"], strict=True):
        assert all(entry[key] == value for key, value in before.items() if key != "format")
    assert_documents_hold(release, {"history": document})


def as_stored_today(old):
    """A resource of format 1."""
    new = json.loads(json.dumps(old), object_hook=_bytes_as_text)
    if "precious" in new:
        new["needs_adopt"] = new.pop("precious")
    if new["kind"] != "command":
        return new
    python, playbook, reboots, confirm = map(new.pop, ("python", "playbook", "reboots", "confirm"))
    if python:
        return new | {"kind": "program", "confirm": confirm}
    assert (playbook, reboots, confirm) == (None, False, None)
    return new


def _bytes_as_text(value):
    return {"bytes": base64.b64decode(value["base64"]).decode()} if "base64" in value else value


def _holds(new, old):
    """Later releases may add fields, at any depth."""
    if isinstance(old, dict):
        return all(key in new and _holds(new[key], value) for key, value in old.items())
    return new == old


def test_each_state_of_its_history_opens_whole_and_can_be_applied_again(release):
    for file in sorted(release.glob("head1/history/*.gz")):
        text = chunks.read_state(file)
        state = snapshot.unpack(gzip.compress(text))
        before = json.loads(text)
        again = json.loads(gzip.decompress(state.packed()))
        places = accumulate(step for part in again["parts"] for step in part["steps"])
        for old, new in zip(before["parts"], again["parts"], strict=True):
            if before["format"] == 1:
                new["resources"] = [next(places) for _ in new["steps"]]
                old["steps"] = new["steps"]
            assert old == new
        for old, new in zip(before["resources"], again["resources"], strict=True):
            assert _holds(new, as_stored_today(old) if before["format"] == 1 else old), old["name"]
        tree = whole_tree(loader.load_unchecked(release / "lab.yaml", state.file), state.parts)
        assert any(b"ClusterName=small" in content for content in tree.files.values())


def test_a_hosts_records_say_what_it_owns(release):
    texts = {str(file): file.read_text() for file in release.glob("node1/owned/*.json")}
    owned = {resource for record in read_records(texts) for resource in record.resources}
    assert owned == {
        resource for text in texts.values() for resource in json.loads(text)["resources"]
    }
    assert {"service:slurmd", "user:ada"} <= owned


def test_its_evidence_is_judged_as_it_was(release):
    document = offline(release, "validate", "lab.yaml", "--from-evidence", "evidence.json", code=1)
    findings = [[check["id"], check["status"], check["hosts"]] for check in document["checks"]]
    assert ["net.mtu.path", "fail", ["node2"]] in findings
    assert [finding for finding in kept(release, "findings") if finding not in findings] == []
    # A replay runs nothing on hosts, and so has no log.
    assert_documents_hold(release, {"validate": {"run_log": None, **document}})


def test_its_site_file_serves_users(release):
    assert [image["name"] for image in offline(release, "image", "list")["images"]] == ["tools"]
    variables = {**os.environ, "HPCDEPLOY_SITE": str(release / "head1/site.json")}
    line = "submit --env tools --nodes 3 --dry-run --json -- true"
    document = json.loads(hpcdeploy(*line.split(), prefix=NO_ROUTE, env=variables).stdout)
    assert "#SBATCH --nodes=3" in document["script"]
    assert_documents_hold(release, {"submit --dry-run": document})


def test_its_study_keeps_its_trials(release):
    study = Study(str(release / "head1/study"))
    assert study.search().command == ["echo", "loss={x}"]
    stored = kept(release, "documents")["sweep"]["trials"]
    assert [study.trial(number) for number in study.finished()] == [Trial(**row) for row in stored]


# The first two kept no records of jobs and nodes.
with_records = pytest.mark.parametrize("release", RELEASES[2:], ids=lambda folder: folder.name)


@with_records
def test_its_records_of_nodes_open_whole(release):
    text = (release / "head1/nodes.json").read_text()
    records = node_record.loads(text)
    assert _holds(json.loads(node_record.dumps(records)), json.loads(text))
    assert "net.mtu.path" in records["node2"].faults


@with_records
def test_its_jobs_record_opens_whole(release):
    (file,) = release.glob("head1/.*.log.json")
    stored = json.loads(file.read_text())
    opened = job_record.read(str(file.with_name(file.name[1 : -len(".json")])), stored["job"])
    assert (
        [(run.hosts, run.began, run.code) for run in opened.runs]
        == [(run["hosts"], run["began"], 0) for run in stored["runs"]]
        != []
    )


def newer(file):
    text = re.sub(r'("format": ?|(?m:^)version: )1', r"\g<1>2", file.read_text(), count=1)
    file.write_text(text)
    return text


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("lab.yaml", "lint lab.yaml"),
        ("locks/locked/torch.conda-lock.yml", "lock locked.yaml"),
        ("evidence.json", "validate lab.yaml --from-evidence evidence.json"),
        ("p/.state/small/history/000001.json", "history keeper.yaml"),
        ("head1/site.json", "image list"),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(release, file, command):
    with_history(release)
    text = newer(release / file)
    found = problem(offline(release, *command.split(), code=2), "newer-format")
    assert (found["remedy"], "has format 2" in found["message"]) == ("Upgrade hpcdeploy.", True)
    assert (release / file).read_text() == text


def test_a_newer_record_or_study_is_refused(release):
    with pytest.raises(Unknown, match="newer hpcdeploy"):
        read_records({"record": newer(next(release.glob("node1/owned/*.json")))})
    newer(release / "head1/study/search.json")
    with pytest.raises(BadInput, match="newer hpcdeploy"):
        Study(str(release / "head1/study")).search()
