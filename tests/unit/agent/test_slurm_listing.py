import random

from hpcdeploy.agent.schedulers.slurm import read_nodes
from hpcdeploy.agent.schedulers.slurm_listing import MARK, rows, streamed_rows

PIECES = [
    "\n",
    "\r\n",
    "|",
    " ",
    "\x1e",
    "\u2028",
    "é",
    "%j",
    "n9|p|idle|1|1||none",
    "|" + "0" * 16,
]


def printed(table, mark=MARK):
    return "".join("".join(field + mark for field in row) + "\n" for row in table)


def test_any_text_comes_back_as_it_was():
    chance = random.Random(1)

    def text():
        return "".join(chance.choices(PIECES, k=chance.randrange(5)))

    table = [[str(number), text(), text()] for number in range(300)]
    assert rows(printed(table), 3) == table
    assert list(streamed_rows(printed(table).splitlines(keepends=True), 3)) == table


def test_a_reason_cannot_pass_for_another_node_in_a_listing_of_another_process():
    reason = "fan\nn9|p|idle|1|1||none"
    listing = printed([["n1", "p", "drained", "1", "1", "", reason]], f"|{'a' * 16}|")
    assert {name: node.reason for name, node in read_nodes(listing).items()} == {"n1": reason}
