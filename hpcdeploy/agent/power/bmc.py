"""A BMC, and what it can be asked over either protocol."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hpcdeploy.agent.power.identity import Identity

Action = Literal["on", "off", "cycle"]


class BmcError(OSError):
    """The text says why, and never holds the password."""


@dataclass(frozen=True)
class Bmc:
    protocol: Literal["ipmi", "redfish"]
    address: str
    port: int
    user: str
    password_file: str
    certificates: str | None = None

    def password(self) -> str:
        try:
            lines = Path(self.password_file).read_text("utf-8-sig").splitlines()
        except OSError as error:
            raise BmcError(f"{self.password_file}: {error.strerror}") from None
        except UnicodeError:
            raise BmcError(f"{self.password_file} is not UTF-8 text") from None
        if not lines or not lines[0]:
            raise BmcError(f"the first line of {self.password_file} is empty")
        return lines[0]


class Client(ABC):
    """Each method raises BmcError."""

    @abstractmethod
    def is_on(self) -> bool: ...

    @abstractmethod
    def identity(self) -> Identity:
        """Of the machine that it switches."""

    @abstractmethod
    def switch(self, action: Action) -> None:
        """With no shutdown. A cycle is one request, so no crash of ours leaves the host off."""

    @abstractmethod
    def events(self) -> str: ...

    @abstractmethod
    def inventory(self) -> str: ...
