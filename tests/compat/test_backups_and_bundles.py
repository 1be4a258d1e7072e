"""The backup, the bundle and the node events of each release that had them open whole."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from hpcdeploy.agent import archive
from hpcdeploy.agent.schedulers.slurm_settling import HEADER
from hpcdeploy.envs import cache
from hpcdeploy.operations import bundle
from hpcdeploy.operations.listener import Listener
from hpcdeploy.spec import loader
from hpcdeploy.state import backup_file
from tests.compat.test_releases import KEEPER, offline
from tests.support import needs_root

pytestmark = pytest.mark.parametrize(
    "release",
    [path.parent for path in sorted(Path(__file__).parent.glob("*/backup.tar.gz"))],
    ids=lambda folder: folder.name,
)


def test_its_backup_is_read(release):
    text = (release / "lab.yaml").read_text()
    cluster = loader.load_unchecked(release / "lab.yaml", text)
    backup = backup_file.read(release / "backup.tar.gz", cluster)
    assert backup.last_entry == len(list(release.glob("head1/history/*.json")))
    assert (len(backup.cluster_id), backup.last_file) == (32, text)
    version, _, saved, next_id = HEADER.unpack_from(backup.members["scheduler/job_state"])
    assert version.endswith(b"PROTOCOL_VERSION\0")
    assert abs(saved - backup.covers) < 600
    assert 4 < next_id < 20


@needs_root
def test_every_file_of_its_backup_comes_back(release, tmp_path, monkeypatch):
    own, state, aside = (str(tmp_path / name) for name in ("own", "scheduler", "aside"))
    # The controller's other files come back by their paths, which are made relative here.
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")
    monkeypatch.setattr(archive, "FILES", "files/")
    orders = archive.Orders(own, aside, ["etc/slurm/slurm.conf"], {}, state, [], False, "true", "m")
    with (release / "backup.tar.gz").open("rb") as file:
        archive.unpack(file, orders)
    with tarfile.open(release / "backup.tar.gz") as opened:
        for member in opened.getmembers()[1:]:
            back = tmp_path / member.name
            assert (back.stat().st_mode & 0o777, back.stat().st_uid) == (member.mode, member.uid)
            assert member.isdir() or back.read_bytes() == opened.extractfile(member).read()


def test_its_bundle_fills_the_cache(release, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bundle.take_in(release / "bundle", Listener())
    digests = json.loads((release / "bundle/bundle.json").read_text())["sha256"]
    assert len(digests) > 1
    assert {name: cache.sha256(cache.folder() / name) for name in digests} == digests


def test_its_node_events_are_listed_whole(release, tmp_path):
    (tmp_path / "keeper.yaml").write_text(KEEPER)
    (tmp_path / "p/.state/small").mkdir(parents=True)
    events = shutil.copy(release / "head1/node-events.jsonl", tmp_path / "p/.state/small")
    stored = [json.loads(line) for line in Path(events).read_text().splitlines()]
    listed = offline(tmp_path, "node", "history", "keeper.yaml")["events"]
    assert len(listed) == len(stored) > 0
    for event, before in zip(listed, stored, strict=True):
        assert before.items() <= event.items()
