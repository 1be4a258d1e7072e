"""The real NCCL chooses its interface in each layout, and `nccl.interface` agrees. It needs no GPU."""

import re
import shlex
import sys

import pytest

from hpcdeploy.agent.health.links import LINKS, read_links
from hpcdeploy.checks.suites.transport import nccl_choice
from tests.standins import printed
from tests.support import BIN, needs_root, run

pytestmark = [needs_root, pytest.mark.slow]

OLD, NEW = "2.27.5", "2.28.3"
_MEET = (
    "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128))"
)
# Links in the order that they are made. `!` has no carrier, `-` is down, and `6` has only IPv6.
LAYOUTS = [
    ("eth0 eth1", None),
    ("eth0 ib0", None),
    ("eth0 !ib0", None),
    ("eth0 6ib0", None),
    ("6eth0 eth1", None),
    ("docker0 eth0", None),
    ("virbr0 eth0", None),
    ("br-0123456789ab eth0", None),
    ("!eth0 eth1", None),
    ("-eth0 eth1", None),
    ("virbr0 docker0", None),
    ("virbr0", None),
    ("docker0 eth0", "^docker"),
    ("virbr0 eth0", "^lo,docker"),
    ("eth01 eth0", "eth0"),
    ("eth01 eth0", "=eth0"),
    ("eth0 eth01", "^=lo,eth0"),
    ("eth0 eth1", "eth1,eth0"),
    ("!eth0 eth1", "eth"),
    ("!eth0 eth1", "=eth0"),
    ("docker0 eth0", "d"),
    ("eth0", "ib"),
]


@pytest.fixture(scope="module", params=[OLD, NEW])
def nccl(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")
    wheel = f"nvidia-nccl-cu12=={request.param}"
    run(BIN / "uv", "pip", "install", "--python", sys.executable, "--target", folder, wheel)
    yield request.param, next(folder.rglob("libnccl.so.2"))
    run("rm", "-rf", folder)


def making(layout):
    yield "ip link set lo up"
    for number, word in enumerate(layout.split(), 1):
        name = word.lstrip("!-6")
        address = f"fd00:{number}::1/64" if word[0] == "6" else f"10.{number}.0.1/24"
        yield f"ip link add {name} type veth peer name far{number}"
        yield f"ip link set far{number} addrgenmode none"
        yield f"ip address add {address} dev {name}"
        if word[0] != "-":
            yield f"ip link set {name} up"
        if word[0] not in "!-":
            yield f"ip link set far{number} up"
            # The kernel takes up to a second to call a link running.
            yield f"until ip link show {name} | grep -q 'state UP'; do sleep 0.1; done"


@pytest.mark.parametrize(("layout", "setting"), LAYOUTS)
def test_the_check_chooses_what_nccl_does(nccl, layout, setting):
    version, library = nccl
    variables = ["NCCL_DEBUG=INFO", *([f"NCCL_SOCKET_IFNAME={setting}"] if setting else [])]
    meet = shlex.join(["env", *variables, sys.executable, "-c", _MEET, str(library)])
    script = "\n".join([*making(layout), LINKS.script, meet])
    listing, _, log = run("unshare", "--net", "sh", "-ec", script).stdout.partition("\n")

    real = re.findall(r"Bootstrap ?: Using ([^:]+):", log)
    assert real or "no socket interface found" in log, log
    links = [link for link in read_links(printed(listing)) if link.addresses]
    assert [link.name for link in nccl_choice(setting, links, version == OLD)][:1] == real
