"""The Redfish client against OpenStack's emulator, sushy-tools, on loopback."""

import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from hpcdeploy.agent.power.bmc import Bmc, BmcError
from hpcdeploy.agent.power.questions import ReadBmc, ReadPower, SwitchPower

pytest.importorskip("sushy_tools")
bcrypt = pytest.importorskip("bcrypt")

UUID = "27946b59-9e44-4fa7-8e91-f3527a1ef094"
# The emulator takes a random time of up to 11 s to switch.
EMULATOR = """\
import random
random.randint = lambda *_: 1
from sushy_tools.emulator.main import main
main()
"""


def certificate(folder, name, *options):
    made = folder / f"{name}.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{made}.key"]
    command = ["openssl", "req", "-x509", "-nodes", *key, "-subj", f"/CN={name}", "-out", made]
    subprocess.run([*command, *options], check=True, capture_output=True)
    return made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("redfish")


@pytest.fixture(scope="module")
def bmc(folder):
    """Its certificate is from the CA in ca.pem, and names `localhost` and not its address."""
    ca = certificate(folder, "ca", "-addext", "keyUsage=keyCertSign")
    issued = ["-CA", ca, "-CAkey", f"{ca}.key", "-addext", "subjectAltName=DNS:localhost"]
    own = certificate(folder, "own", *issued)
    (folder / "password").write_text("\ufeffopen sesame\r\n")
    (folder / "logins").write_text(
        f"admin:{bcrypt.hashpw(b'open sesame', bcrypt.gensalt(4)).decode()}"
    )
    settings = {"AUTH_FILE": str(folder / "logins"), "STATE_DIR": str(folder)}
    (folder / "conf").write_text(
        "".join(f"SUSHY_EMULATOR_{k}={v!r}\n" for k, v in settings.items())
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", EMULATOR, "--fake", "-i", "127.0.0.1", "-p", str(port)]
    command += ["--config", folder / "conf", "--ssl-certificate", own, "--ssl-key", f"{own}.key"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as emulator:
        try:
            while "Running on" not in (folder / "log").read_text():
                assert emulator.poll() is None, (folder / "log").read_text()
                time.sleep(0.2)
            yield Bmc("redfish", "127.0.0.1", port, "admin", str(folder / "password"), str(own))
        finally:
            emulator.kill()


def test_it_reads_and_switches_the_power(bmc):
    reading = ReadPower(bmc).answer()
    assert (reading.is_on, reading.identity.uuid) == (False, UUID.replace("-", ""))
    SwitchPower(bmc, "on").answer()
    assert ReadPower(bmc).answer().is_on
    SwitchPower(bmc, "cycle").answer()
    while not ReadPower(bmc).answer().is_on:
        time.sleep(0.5)
    SwitchPower(bmc, "off").answer()
    assert not ReadPower(bmc).answer().is_on
    assert UUID in ReadBmc(bmc, "inventory").answer()


@pytest.mark.parametrize("trusted", [None, "another", "ca"])
def test_nothing_is_sent_to_a_bmc_whose_certificate_is_not_trusted(bmc, folder, trusted):
    certificate(folder, "another")
    requests = (folder / "log").read_text().count("/redfish/")
    with pytest.raises(BmcError, match="certificate is not trusted"):
        ReadPower(replace(bmc, certificates=trusted and f"{folder}/{trusted}.pem")).answer()
    assert (folder / "log").read_text().count("/redfish/") == requests


def test_a_ca_vouches_for_the_name_in_the_certificate(bmc, folder):
    assert ReadPower(replace(bmc, address="localhost", certificates=f"{folder}/ca.pem")).answer()


def test_a_wrong_login_and_a_missing_file_are_named(bmc):
    with pytest.raises(BmcError, match="refuses the user or the password"):
        ReadPower(replace(bmc, user="guest")).answer()
    with pytest.raises(BmcError, match="/nowhere: No such file"):
        ReadPower(replace(bmc, password_file="/nowhere")).answer()


def test_a_bmc_with_no_log_says_so(bmc):
    with pytest.raises(BmcError, match="keeps no log"):
        ReadBmc(bmc, "events").answer()
