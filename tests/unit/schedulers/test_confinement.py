import pytest

from hpcdeploy.deploy.support import unsupported

FILE = """\
os: ubuntu-24.04
nodes:
  head: {hosts: head1, roles: [controller]}
  new: {hosts: new1, memory: 8GiB}
  old: {hosts: old1, %s}
scheduler: {%s}
"""


@pytest.mark.parametrize(
    ("group", "lost", "saying_so"),
    [
        ("memory: 8GiB, os: ubuntu-22.04", "would be confined", "cgroups: false"),
        ("cpus: 8", "a limit on memory", "settings: {SelectTypeParameters: CR_Core}"),
    ],
)
def test_one_group_turns_a_limit_off_only_if_the_file_says_so(load, group, lost, saying_so):
    (refusal,) = unsupported(load(FILE % (group, "")))
    assert (refusal.path, lost in refusal.message) == ("nodes.old", True)
    assert unsupported(load(FILE % (group, saying_so))) == []
