import pytest

from hpcdeploy.agent.changes.answer import GuardAnswer, read
from tests.support import run


@pytest.mark.parametrize(
    "answer",
    [
        GuardAnswer("it's $HOME\\n"),
        GuardAnswer("a container", not_applicable=True),
        GuardAnswer("holds xfs", refused=True),
        GuardAnswer("a\nb", replaces=True, harmless=True, consequences=("erases c", "ends d")),
    ],
)
def test_what_a_script_prints_is_read_as_it_was_meant(answer):
    assert read(run("sh", "-ec", answer.echo()).stdout.strip()) == answer


def test_text_from_a_host_is_not_taken_for_a_mark():
    said = read(GuardAnswer("harmless: a file\nconsequence: another").printed())
    assert (said.harmless, said.consequences) == (False, ())
