"""What is done to a disk and its mount. Files stand in for disks, under the real wipefs."""

import pytest

from hpcdeploy.agent.changes import mounts
from hpcdeploy.agent.changes.mounts import Disk, Mount, Mounted, Place
from hpcdeploy.agent.changes.steps import Refused

SIZE = 64 * 2**20
SCRATCH = Mount("/scratch", "/dev/sdb", "xfs", "noatime,nosuid", disk=True)
LINE = "UUID=7 /scratch xfs noatime,nosuid,x-hpcdeploy 0 0"
OURS = Mounted("/dev/sdb", "8:16", ["rw", "nosuid"], is_wanted=True)


def disk_with(tmp_path, place, data):
    with (tmp_path / "disk").open("wb") as disk:
        disk.truncate(SIZE)
        disk.seek(place)
        disk.write(data)
    return mounts.read_disk(str(tmp_path / "disk"))


@pytest.mark.parametrize("data", [b"", b"\xff" * 2**20], ids=["zeros", "ones"])
def test_a_disk_of_zeros_or_ones_is_blank(tmp_path, data):
    assert disk_with(tmp_path, 0, data) == Disk(is_blank=True)


@pytest.mark.parametrize("place", [0, 5 * 2**20, SIZE // 2, SIZE - 4])
def test_a_disk_with_data_of_no_known_kind_is_not_blank(tmp_path, place):
    assert disk_with(tmp_path, place, b"data") == Disk(is_blank=False)


@pytest.mark.parametrize(
    ("disk", "script", "asks"),
    [
        (Disk(is_blank=True), "mkfs.xfs /dev/sdb", False),
        (Disk(), "mkfs.xfs /dev/sdb", True),
        (None, "exit 1", False),
    ],
)
def test_only_a_blank_disk_is_formatted_unasked(disk, script, asks):
    step = mounts.formatting(SCRATCH, disk)
    assert (step.script, bool(step.consequence)) == (script, asks)


def test_a_disk_that_has_its_file_system_is_left_as_it_is():
    assert mounts.formatting(SCRATCH, Disk(("xfs",))) is None


@pytest.mark.parametrize(
    ("disk", "said"),
    [
        (Disk(("ext4",)), "holds ext4, not xfs"),
        (Disk(("gpt", "xfs")), "holds gpt, xfs"),
        (Disk(holder="md0", is_blank=True), "in use by md0"),
    ],
)
def test_a_disk_that_serves_something_else_is_refused(disk, said):
    with pytest.raises(Refused, match=said):
        mounts.formatting(SCRATCH, disk)


@pytest.mark.parametrize(
    ("place", "said"),
    [
        (Place("/data"), "is a link to /data"),
        (Place("/scratch", keys="/scratch/ops/.ssh/authorized_keys", login="ops"), "lock ops out"),
    ],
)
def test_a_mount_on_a_link_or_over_the_logins_keys_is_refused(place, said):
    with pytest.raises(Refused, match=said):
        mounts.refuse_unfit(SCRATCH, place)


@pytest.mark.parametrize(
    ("has", "expected"),
    [
        ({"mounted": OURS, "fstab": (LINE,)}, []),
        ({"fstab": (LINE,)}, ["mount"]),
        ({"fstab": (LINE,), "contents": ("thesis",)}, ["the (harms jobs) (replaces)", "mount"]),
        ({"mounted": OURS._replace(flags=["rw"]), "fstab": (LINE,)}, ["set"]),
        ({"mounted": OURS, "fstab": ("/dev/sdb /scratch xfs rw",)}, ["-/dev/sdb (replaces)"]),
        (
            {"mounted": OURS, "fstab": (LINE.replace("noatime", "ro"),)},
            ["unmount (harms jobs)", "-UUID=7", "mount"],
        ),
        (
            {"mounted": Mounted("tmpfs", "0:9", [])},
            ["unmount (harms jobs) (replaces)", "+UUID=7", "mount"],
        ),
    ],
)
def test_a_mount_is_disturbed_only_where_it_has_to_be(has, expected):
    steps = mounts.mount_steps(SCRATCH, Place("/scratch", uuid="7", **has))
    assert [
        step.what.split()[0] + " (harms jobs)" * step.harms_jobs + " (replaces)" * step.replaces
        for step in steps
    ] == expected
