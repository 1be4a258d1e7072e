"""ClusterShell's real gateway, started by a shell in place of ssh."""

import hashlib
import os

import pytest

from hpcdeploy.remote.gateways import Work, relay
from tests.support import BIN

GATEWAY = ["env", f"PATH={BIN}:{os.defpath}", "sh", "-c"]


@pytest.mark.parametrize("at_once", [3, 64])
def test_each_command_gets_its_own_input(at_once):
    inputs = [f"{number} %h\n".encode() * 20_000 for number in range(40)]
    results = relay(GATEWAY, [Work(["sha256sum"], text, 60) for text in inputs], at_once)
    assert [(done.code, done.out.split()[0].decode()) for done in results] == [
        (0, hashlib.sha256(text).hexdigest()) for text in inputs
    ]


def test_a_command_that_fails_or_hangs_holds_up_no_other():
    scripts = [("echo '100% $(refused)' >&2; exit 255", 60), ("sleep 20", 1), ("wc -c", 60)]
    results = relay(
        GATEWAY,
        [Work(["sh", "-c", script], b"x" * 200_000, limit) for script, limit in scripts],
        64,
    )
    assert [(done.reached, done.code, done.out, done.err) for done in results] == [
        (True, 255, b"", b"100% $(refused)\n"),
        (True, None, b"", b""),
        (True, 0, b"200000\n", b""),
    ]


def test_a_gateway_that_fails_is_the_cause_for_every_command():
    results = relay(
        ["sh", "-c", "echo Permission denied >&2; exit 255"], [Work(["true"], b"x", 60)] * 3, 64
    )
    assert [(done.reached, done.err) for done in results] == [(False, b"Permission denied\n")] * 3
