"""The bounds of the cache of layers, and what goes into an image's top."""

import os
import time
from pathlib import Path

import pytest

from hpcdeploy.images import layers, top
from hpcdeploy.images.additions import Additions


@pytest.fixture
def keep(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(layers, "MOST_BYTES", 100)
    layers.folder().mkdir(parents=True)

    def keep(key, size, days_ago=0):
        (layers.folder() / ".new").write_bytes(bytes(size))
        then = time.time() - days_ago * 86400
        os.utime(layers.keep(layers.folder() / ".new", key), (then, then))
        return sorted(path.name.partition("-")[0] for path in layers.folder().iterdir())

    return keep


def test_the_layers_that_were_used_longest_ago_make_room(keep):
    keep("b", 40, days_ago=3)
    assert keep("a", 40, days_ago=1) == ["a", "b"]
    assert keep("c", 40) == ["a", "c"]
    assert keep("large", 200, days_ago=31) == ["large"]
    keep("unused", 1, days_ago=31)
    assert keep("d", 1) == ["d"]


def test_a_layer_that_has_lost_its_sha256_is_deleted_and_not_used(keep):
    keep("a", 40)
    next(layers.folder().iterdir()).write_bytes(b"other")
    assert layers.find("a") is None
    assert not any(layers.folder().iterdir())


@pytest.mark.parametrize(
    ("copies", "is_apart"),
    [
        ({"/opt/app": "/run.py", "/usr/local/bin/tool": ""}, True),
        ({"/opt/environment": "/run.py"}, True),
        ({"/etc/ld.so.preload": ""}, False),
        ({"/opt": "/env/bin/tool"}, False),
        ({"/opt": ""}, False),
        # The first may hold a link that the second would be written through.
        ({"/opt/app": "/link", "/opt/app/link/file": ""}, False),
    ],
)
def test_files_that_could_affect_the_rest_of_the_image_are_not_apart(copies, is_apart):
    files = {f"files/{index}{below}": Path() for index, below in enumerate(copies.values())}
    assert top.is_apart(Additions({}, files, list(copies), runs=False)) == is_apart


@pytest.mark.parametrize(
    ("path", "is_apart"),
    [
        ("lib/python3.12/site-packages/paper/data.pth", True),
        ("lib/python3.12/site-packages/paper.pth", False),
        ("lib/libm.so.6", False),
        ("etc/conda/activate.d/paper.sh", False),
    ],
)
def test_a_project_that_acts_without_being_imported_is_not_apart(tmp_path, path, is_apart):
    (tmp_path / "opt/env" / path).parent.mkdir(parents=True)
    (tmp_path / "opt/env" / path).touch()
    assert top.project_is_apart(tmp_path) == is_apart


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("")])
def test_steps_that_remove_or_change_a_file_give_no_top(tmp_path, harm):
    root = tmp_path / "root"
    (root / "etc").mkdir(parents=True)
    (root / "etc/secret").write_text("secret")
    os.utime(root / "etc/secret", (0, 0))
    before = top.stamps(root)
    (root / "etc/empty").mkdir()
    (root / "etc/link").symlink_to("/nowhere")
    assert top.copy_what_is_new(root, before, tmp_path / "top")
    assert set(top.stamps(tmp_path / "top")) == {"etc", "etc/empty", "etc/link"}
    harm(root / "etc/secret")
    assert not top.copy_what_is_new(root, before, tmp_path / "other")
