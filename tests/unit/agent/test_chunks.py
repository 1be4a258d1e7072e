import gzip
import json
import os
import random

import pytest

from hpcdeploy.agent.probe import chunks


@pytest.fixture(autouse=True)
def _umask_put_back():
    before = os.umask(0o022)
    yield
    os.umask(before)


def state(edit):
    lines = [f"{random.Random(number).random()}\n" for number in range(20_000)]
    lines.insert(edit, "an edit\n")
    return json.dumps({"format": 2, "file": "".join(lines)}).encode()


def stored(tmp_path, name, text):
    chunks.write_state(tmp_path / name, gzip.compress(text))
    return set((tmp_path / "chunks").iterdir())


def test_states_come_back_whole_and_an_edit_adds_little(tmp_path):
    first = stored(tmp_path, "1", state(100))
    both = stored(tmp_path, "2", state(15_000))
    assert len(first) > 8
    assert 1 <= len(both - first) <= 3
    assert [chunks.read_state(tmp_path / name) for name in "12"] == [state(100), state(15_000)]
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


def test_a_damaged_chunk_is_noticed_and_the_next_state_mends_it(tmp_path):
    min(stored(tmp_path, "1", state(0))).write_bytes(gzip.compress(b"other"))
    with pytest.raises(ValueError, match="is damaged"):
        chunks.read_state(tmp_path / "1")
    stored(tmp_path, "2", state(0))
    assert chunks.read_state(tmp_path / "1") == state(0)


def test_a_state_that_an_earlier_release_stored_whole_is_read(tmp_path):
    (tmp_path / "1").write_bytes(gzip.compress(b'{"format": 1, "file": ""}'))
    assert json.loads(chunks.read_state(tmp_path / "1")) == {"format": 1, "file": ""}
