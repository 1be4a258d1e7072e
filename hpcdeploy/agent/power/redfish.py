"""Redfish, which is JSON over HTTPS. It uses no proxy, and follows no redirect."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcdeploy.agent.power.bmc import Action, Bmc, BmcError, Client
from hpcdeploy.agent.power.identity import Identity, identity_of

if TYPE_CHECKING:
    from http.client import HTTPSConnection

_SECONDS = 20
_MOST_PAGES = 200
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", re.DOTALL)


class Redfish(Client):
    def __init__(self, bmc: Bmc) -> None:
        self._bmc = bmc

    def _connection(self) -> HTTPSConnection:
        """Nothing is sent until the certificate is trusted."""
        # Here, since the healer runs four times a minute and seldom needs them.
        import ssl
        from http.client import HTTPSConnection

        bmc = self._bmc
        try:
            checking = ssl.create_default_context(cafile=bmc.certificates)
        except OSError as error:
            raise BmcError(f"{bmc.certificates}: {error.strerror}") from None
        connection = HTTPSConnection(bmc.address, bmc.port, timeout=_SECONDS, context=checking)
        try:
            connection.connect()
            return connection
        except ssl.SSLCertVerificationError as error:
            why = error.verify_message.rstrip(".")
        if bmc.certificates:
            # A BMC's own certificate seldom has its address, so that one is compared whole.
            listed = _PEM.findall(Path(bmc.certificates).read_text(errors="replace"))
            checking.check_hostname = False
            checking.verify_mode = ssl.CERT_NONE
            connection = HTTPSConnection(bmc.address, bmc.port, timeout=_SECONDS, context=checking)
            connection.connect()
            shown = connection.sock.getpeercert(binary_form=True)
            if any(shown == base64.b64decode(one) for one in listed):
                return connection
            connection.close()
        raise BmcError(f"its certificate is not trusted ({why}): see `bmc.certificates`")

    def _call(self, path: str, body: dict[str, str] | None = None) -> Any:
        from http.client import HTTPException

        login = base64.b64encode(f"{self._bmc.user}:{self._bmc.password()}".encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Accept": "application/json"}
        if body:
            headers["Content-Type"] = "application/json"
        try:
            connection = self._connection()
            try:
                connection.request(
                    "POST" if body else "GET", path, json.dumps(body) if body else None, headers
                )
                response = connection.getresponse()
                content = response.read()
            finally:
                connection.close()
        except (OSError, HTTPException) as error:
            raise BmcError(getattr(error, "strerror", None) or str(error)) from None
        if response.status == 401:
            raise BmcError("it refuses the user or the password")
        if response.status >= 300:
            raise BmcError(f"it answers {path} with the status {response.status}")
        try:
            return None if body else dict(json.loads(content))
        except (ValueError, TypeError):
            raise BmcError(f"its answer to {path} is not Redfish") from None

    def _members(self, collection: str) -> Iterator[dict[str, Any]]:
        for _ in range(_MOST_PAGES):
            page = self._call(collection)
            yield from page.get("Members", ())
            if not (collection := page.get("Members@odata.nextLink")):
                return

    def _each(self, collection: str) -> list[dict[str, Any]]:
        return [self._call(member["@odata.id"]) for member in self._members(collection)]

    @cached_property
    def _system(self) -> dict[str, Any]:
        """An HGX baseboard is listed as a system too, and is not the host."""
        systems = [
            system
            for system in self._each("/redfish/v1/Systems")
            if "#ComputerSystem.Reset" in system.get("Actions", {})
            and not system.get("Id", "").startswith("HGX_")
        ]
        if len(systems) != 1:
            raise BmcError(f"it switches {len(systems)} systems, and not one")
        return systems[0]

    def is_on(self) -> bool:
        state = self._call(self._system["@odata.id"]).get("PowerState")
        if state not in ("On", "PoweringOn", "PoweringOff", "Paused", "Off"):
            raise BmcError(f"it gives the power state {state!r}")
        return bool(state != "Off")

    def identity(self) -> Identity:
        return identity_of(self._system.get("UUID") or "", self._system.get("SerialNumber") or "")

    def switch(self, action: Action) -> None:
        reset = self._system["Actions"]["#ComputerSystem.Reset"]
        if action == "cycle":
            kind = "PowerCycle" if "PowerCycle" in self._kinds(reset) else "ForceRestart"
        else:
            kind = "On" if action == "on" else "ForceOff"
        self._call(reset["target"], {"ResetType": kind})

    def _kinds(self, reset: dict[str, Any]) -> list[str]:
        if described := reset.get("@Redfish.ActionInfo"):
            parameters = self._call(described).get("Parameters", ())
            return [kind for one in parameters for kind in one.get("AllowableValues", ())]
        return list(reset.get("ResetType@Redfish.AllowableValues", ()))

    def events(self) -> str:
        """Makers keep the hardware's log under the system or under its manager."""
        managers = self._system.get("Links", {}).get("ManagedBy", ())
        keepers = [self._system, *(self._call(manager["@odata.id"]) for manager in managers)]
        logs = [
            log
            for keeper in keepers
            if "LogServices" in keeper
            for log in self._each(keeper["LogServices"]["@odata.id"])
            if "Entries" in log
        ]
        if not logs:
            raise BmcError("it keeps no log")
        lines = []
        for log in logs:
            lines.append(f"# {log['@odata.id']}")
            try:
                lines += map(json.dumps, self._members(log["Entries"]["@odata.id"]))
            except BmcError as error:
                lines.append(f"# It cannot be read: {error}")
        return "".join(f"{line}\n" for line in lines)

    def inventory(self) -> str:
        return json.dumps(self._system, indent=1) + "\n"
