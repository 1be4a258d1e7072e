"""Files stand in for disks, under the real wipefs."""

import pytest

from hpcdeploy.agent.changes.mounts import Mount, _formatting
from hpcdeploy.agent.changes.steps import outcome
from hpcdeploy.deploy.compare import _by_guard

SIZE = 64 * 2**20


def difference(tmp_path, place, data):
    with (tmp_path / "disk").open("wb") as disk:
        disk.truncate(SIZE)
        disk.seek(place)
        disk.write(data)
    mount = Mount("/scratch", str(tmp_path / "disk"), "xfs", "noatime", disk=True)
    return _by_guard(outcome("guard", lambda: _formatting(mount))[1])


@pytest.mark.parametrize("data", [b"", b"\xff" * 2**20], ids=["zeros", "ones"])
def test_a_blank_disk_is_formatted_unasked(tmp_path, data):
    found = difference(tmp_path, 0, data)
    assert (found.diff.startswith("format the blank"), found.consequence) == (True, None)


@pytest.mark.parametrize("place", [0, 5 * 2**20, SIZE // 2, SIZE - 4])
def test_a_disk_with_data_of_no_known_kind_is_asked_about(tmp_path, place):
    assert "holds data of no known kind" in difference(tmp_path, place, b"data").consequence
