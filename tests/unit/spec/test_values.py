import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcdeploy.base import hostlist
from hpcdeploy.spec import values


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("12:00:00", 43200),
        ("30:00", 1800),
        ("2-00:00:00", 172800),
        ("1-12", 129600),
        ("1-00:30", 88200),
        ("30m", 1800),
        ("1h 30min", 5400),
        ("1.5 hours", 5400),
        ("INFINITE", values.UNLIMITED),
    ],
)
def test_durations_take_slurms_forms_and_units(text, seconds):
    assert values.duration(text) == seconds


@pytest.mark.parametrize("text", ["30", "0m", "1:2:3:4", "soon", "-5m"])
def test_a_duration_without_a_clear_meaning_is_refused(text):
    with pytest.raises(ValueError, match="duration"):
        values.duration(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512GiB", 2**39),
        ("512 GiB", 2**39),
        ("512G", 2**39),
        ("512gb", 512 * 10**9),
        ("1.5TiB", 3 * 2**39),
    ],
)
def test_sizes(text, size):
    assert values.size(text) == size


def test_bits_and_bytes_are_told_apart():
    assert (
        values.bandwidth("400Gb/s")
        == values.bandwidth("400 Gbps")
        == values.bandwidth("50GB/s")
        == 50e9
    )


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-10]", ["gpu08", "gpu09", "gpu10"]),
        ("n[9-10,12], oak elm", ["n9", "n10", "n12", "oak", "elm"]),
        ("r[1-2]n[1-2]-ib", ["r1n1-ib", "r1n2-ib", "r2n1-ib", "r2n2-ib"]),
    ],
)
def test_ranges_expand(text, names):
    assert hostlist.expand(text) == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[1-999999999]", "more than 100,000"),
        ("r[1-1000]n[1-1000]", "more than 100,000"),
        ("n[3-1]", "low to high"),
        ("n[1-3", "brackets"),
        ("-oProxyCommand=x", "not a host name"),
        ("@group", "not a host name"),
    ],
)
def test_bad_ranges_name_their_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        hostlist.expand(text)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.from_regex(r"[ab1][0-2-]{0,2}[089]{0,2}(-ib)?", fullmatch=True), max_size=30, unique=True
    )
)
def test_ranges_expand_to_the_same_names(names):
    assert hostlist.expand(",".join(hostlist.ranges(names))) == names
    assert sorted(hostlist.expand(",".join(hostlist.compact(names)))) == sorted(names)


def test_names_are_folded_by_their_last_number():
    names = ["n10", "n9", "g08.lan", "g09.lan", "g10.lan", "g12.lan", "oak"]
    assert hostlist.compact(names) == ["g[08-10,12].lan", "n[9-10]", "oak"]
