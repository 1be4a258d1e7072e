"""IPMI 2.0 over the network, through ipmitool."""

from __future__ import annotations

import contextlib
import re
import subprocess

from hpcdeploy.agent.power.bmc import Action, Bmc, BmcError, Client
from hpcdeploy.agent.power.identity import Identity, identity_of

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SECONDS = 30
# A full log is read record by record.
_LOG_SECONDS = 150
# Both encrypt. Left to choose, ipmitool waits 10 s for each BMC that does not list its suites.
_CIPHER_SUITES = ("17", "3")
_GET_SYSTEM_GUID = ("raw", "0x06", "0x37")


class Ipmi(Client):
    def __init__(self, bmc: Bmc) -> None:
        self._bmc = bmc
        self._suites = list(_CIPHER_SUITES)

    def _call(self, *words: str, seconds: int = _SECONDS) -> str:
        bmc = self._bmc
        # With -E the password comes from the environment, which only root can read.
        login = ["-I", "lanplus", "-H", bmc.address, "-p", str(bmc.port), "-U", bmc.user, "-E"]
        login += ["-C", self._suites[0], "-N", "2", "-R", "2"]
        try:
            done = subprocess.run(
                ["ipmitool", *login, *words],
                env={"PATH": _PATH, "LC_ALL": "C", "IPMI_PASSWORD": bmc.password()},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
            )
        except FileNotFoundError:
            raise BmcError("the controller has no ipmitool, which `apply` installs") from None
        except subprocess.TimeoutExpired:
            raise BmcError(f"no answer in {seconds} s") from None
        if "Error in open session response" in done.stderr and self._suites[1:]:
            del self._suites[0]
            return self._call(*words, seconds=seconds)
        if "Unable to establish" in done.stderr:
            raise BmcError("it does not answer, or refuses the user or the password")
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2]
            raise BmcError(said or f"ipmitool ended with {done.returncode}")
        return done.stdout

    def is_on(self) -> bool:
        said = self._call("chassis", "power", "status").strip()
        if not (state := re.search(r"Chassis Power is (on|off)$", said)):
            raise BmcError(f"ipmitool says {said!r}")
        return state[1] == "on"

    def identity(self) -> Identity:
        """Both commands are optional in IPMI."""
        uuid = ""
        serial = None
        with contextlib.suppress(BmcError):
            uuid = self._call(*_GET_SYSTEM_GUID)
        with contextlib.suppress(BmcError):
            serial = re.search(r"(?m)^ *Product Serial *:(.*)", self._call("fru", "print", "0"))
        return identity_of(uuid, serial[1] if serial else "")

    def switch(self, action: Action) -> None:
        self._call("chassis", "power", action)

    def events(self) -> str:
        return self._call("sel", "elist", seconds=_LOG_SECONDS)

    def inventory(self) -> str:
        text = self._call("mc", "info")
        try:
            return f"{text}\n{self._call('fru', 'print', '0')}"
        except BmcError as error:
            return f"{text}\nNo serial numbers: {error}\n"
