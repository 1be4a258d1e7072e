import pytest

from hpcdeploy.catalog import slurm


@pytest.mark.parametrize(
    ("scope", "key", "states"),
    [
        ("cluster", "slurmdtimeout", ["read", "read", "read", "read"]),
        ("cluster", "cachegroups", ["read", "gone", "gone", "gone"]),
        ("cluster", "hashplugin", ["too-new", "too-new", "too-new", "read"]),
        ("cluster", "extsensorstype", ["read", "read", "ignored", "ignored"]),
        ("node", "restrictedcorespergpu", ["too-new", "too-new", "too-new", "read"]),
        ("partition", "maxcpuspersocket", ["too-new", "too-new", "read", "read"]),
        ("cgroup", "constrainkmemspace", ["read", "read", "gone", "gone"]),
    ],
)
def test_a_key_has_a_state_in_each_release(scope, key, states):
    found = slurm.conf_keys(scope)[key]
    assert [found.state(version) for version in ("20.11", "22.05", "23.11.4", "24.11")] == states
