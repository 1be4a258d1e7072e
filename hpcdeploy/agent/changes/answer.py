"""What a guard says, as a type. Only this module knows how that is written on its output.

Stored states hold the guards of earlier releases, so the marks below can never change.
"""

from __future__ import annotations

import shlex
from typing import NamedTuple

_NOT_APPLICABLE = "not applicable: "
_REFUSED = "refused: "
_REPLACES = "there first: "
_HARMLESS = "harmless: "
_CONSEQUENCE = "consequence: "
_OUTDATED = "runs with other settings than its files have"
_MARKS = (_NOT_APPLICABLE, _REFUSED, _REPLACES, _HARMLESS, _CONSEQUENCE)


class GuardAnswer(NamedTuple):
    # What differs, or why it is refused or not applicable.
    text: str = ""
    # With exit status 0: the resource cannot apply on this host.
    not_applicable: bool = False
    # The rest come with exit status 1. The change must not be made.
    refused: bool = False
    # It replaces something of the site's.
    replaces: bool = False
    # It harms no job, though other changes of its resource do.
    harmless: bool = False
    # Only that a daemon runs with other settings than its files have.
    outdated: bool = False
    # What the admin has to agree to. Each goes on from "The plan".
    consequences: tuple[str, ...] = ()

    def printed(self) -> str:
        """A script may go on with text of its own."""
        flags = {
            _NOT_APPLICABLE: self.not_applicable,
            _REFUSED: self.refused,
            _REPLACES: self.replaces,
            _HARMLESS: self.harmless,
        }
        # Text from a host, such as a file's name, must not pass for a mark.
        lines = [f" {line}" if line.startswith(_MARKS) else line for line in self.text.splitlines()]
        lines += [_OUTDATED] if self.outdated else []
        lines += [_CONSEQUENCE + consequence for consequence in self.consequences]
        return "".join(mark for mark, is_set in flags.items() if is_set) + "\n".join(lines)

    def echo(self) -> str:
        """A shell command that prints it."""
        return f"printf '%s\\n' {shlex.quote(self.printed())}"


def read(printed: str) -> GuardAnswer:
    if printed.startswith(_NOT_APPLICABLE):
        return GuardAnswer(printed.removeprefix(_NOT_APPLICABLE), not_applicable=True)
    if printed.startswith(_REFUSED):
        return GuardAnswer(printed.removeprefix(_REFUSED), refused=True)
    rest = printed.removeprefix(_REPLACES)
    lines = rest.removeprefix(_HARMLESS).splitlines()
    return GuardAnswer(
        "\n".join(line for line in lines if not line.startswith(_CONSEQUENCE)),
        replaces=printed.startswith(_REPLACES),
        harmless=rest.startswith(_HARMLESS),
        outdated=lines[-1:] == [_OUTDATED],
        consequences=tuple(
            line.removeprefix(_CONSEQUENCE) for line in lines if line.startswith(_CONSEQUENCE)
        ),
    )


class AnsibleTests(NamedTuple):
    """The same reading, as Jinja expressions on a registered variable."""

    variable: str

    @property
    def refused(self) -> str:
        return f"{self.variable}.stdout.startswith('{_REFUSED}')"

    @property
    def harmless(self) -> str:
        return f"{self.variable}.stdout.startswith(('{_HARMLESS}', '{_REPLACES}{_HARMLESS}'))"

    @property
    def has_consequences(self) -> str:
        return f"'{_CONSEQUENCE}' in {self.variable}.stdout"
