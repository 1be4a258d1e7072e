"""The types of single values, each parsed once from the text as typed.

A parser's ValueError is two sentences: what is wrong, then the remedy.
"""

import contextlib
import ipaddress
import posixpath
import re
from collections.abc import Callable
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypeVar

from pydantic import BeforeValidator, GetPydanticSchema
from pydantic_core import core_schema

from hpcdeploy import catalog
from hpcdeploy.base import durations, hostlist

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
IPNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network
Bytes = NewType("Bytes", int)
Seconds = NewType("Seconds", int)
BytesPerSecond = NewType("BytesPerSecond", float)
UNLIMITED = Seconds(durations.UNLIMITED)
UNKNOWN_GPU = "unknown"
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}"
SETTING_NAME = r"[A-Za-z][A-Za-z0-9_.]*"

_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([A-Za-z/]*)")
_SCALAR = {"type": ["string", "number", "boolean"]}


def parsed(parse: Callable[[Any], Any], schema: dict[str, Any] = _SCALAR) -> GetPydanticSchema:
    """Marks a type as made by `parse`, and as written in the form of `schema`."""
    return GetPydanticSchema(
        lambda _type, _handler: core_schema.no_info_plain_validator_function(parse),
        lambda _core, _handler: {**schema},
    )


def text(value: Any) -> str:
    if value is None:
        raise ValueError("The value is missing. Give one, or remove the key.")
    if not isinstance(value, str):
        raise ValueError(
            "A single value is expected here. Put quotes around text that starts with [ or {."
        )
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]", value):
        raise ValueError("The text holds a line break or a control character. Keep it on one line.")
    return value


def _word(value: Any) -> str:
    return text(value.strip() if isinstance(value, str) else value)


def matching(pattern: str, what: str, remedy: str) -> GetPydanticSchema:
    def parse(value: Any) -> str:
        if not re.fullmatch(pattern, word := _word(value)):
            raise ValueError(f"{word[:80]!r} is not {what}. {remedy}")
        return word

    return parsed(parse)


def whole(low: int, high: int) -> GetPydanticSchema:
    def parse(value: Any) -> int:
        word = _word(value)
        if not re.fullmatch(r"\+?[0-9]{1,18}", word) or not low <= int(word) <= high:
            raise ValueError(
                f"{word[:80]!r} is not allowed here. Give a whole number from {low} to {high}."
            )
        return int(word)

    return parsed(parse, {"type": "integer", "minimum": low, "maximum": high})


def size(value: Any) -> Bytes:
    match = _QUANTITY.fullmatch(_word(value))
    unit = match and re.fullmatch(r"([KMGTP])(I?B?)", match[2].upper())
    if not match or not unit or not float(match[1]):
        raise ValueError(f"{value!r} is not a size. Give a number and a unit, as 512GiB.")
    return Bytes(
        int(float(match[1]) * (1000 if unit[2] == "B" else 1024) ** ("KMGTP".index(unit[1]) + 1))
    )


def bandwidth(value: Any) -> BytesPerSecond:
    match = _QUANTITY.fullmatch(_word(value))
    unit = match and re.fullmatch(r"([KkMGT])(i?)(bit|b|B)(?:/s|ps)", match[2])
    if not match or not unit:
        raise ValueError(
            f"{value!r} is not a bandwidth. Write bits as 400Gb/s and bytes as 50GB/s."
        )
    scale = (1024 if unit[2] else 1000) ** ("KMGT".index(unit[1].upper()) + 1)
    return BytesPerSecond(float(match[1]) * scale / (1 if unit[3] == "B" else 8))


def duration(value: Any) -> Seconds:
    return Seconds(durations.parse(_word(value)))


def _duration_or_off(value: Any) -> Seconds | Literal["off"]:
    return "off" if _word(value).lower() in ("off", "false", "no") else duration(value)


def _subnet(value: Any) -> IPNetwork:
    word = _word(value)
    try:
        interface = ipaddress.ip_interface(word if "/" in word and "%" not in word else "")
    except ValueError:
        raise ValueError(f"{word!r} is not a subnet. Write it as 192.0.2.0/24.") from None
    if interface.ip != interface.network.network_address:
        raise ValueError(f"{word} is a host's address. Its subnet is {interface.network}.")
    return interface.network


def _address(value: Any) -> IPAddress:
    word = _word(value)
    try:
        return ipaddress.ip_address(word if "%" not in word else "")
    except ValueError:
        remedy = (
            "Give an address without a prefix length, a map from host to address, "
            "or `192.0.2.100 + n`."
        )
        raise ValueError(f"{word!r} is not an IP address. {remedy}") from None


class Numbered(NamedTuple):
    """`BASE + n`, where n is the number that ends a host's name."""

    base: IPAddress


def _addresses(value: Any) -> IPAddress | Numbered | dict[str, IPAddress]:
    if isinstance(value, dict):
        return {host: _address(address) for host, address in value.items()}
    base, plus, suffix = _word(value).partition("+")
    return Numbered(_address(base)) if plus and suffix.strip() in ("n", "N") else _address(value)


def _joined(value: Any) -> str:
    return ",".join(_word(item) for item in as_list(value))


def _hosts(value: Any) -> tuple[str, ...]:
    if not (names := hostlist.expand(_joined(value))):
        raise ValueError("No host is named. Name some, as node[01-16].")
    return tuple(names)


def _selector(value: Any) -> tuple[str, ...]:
    if not (terms := hostlist.terms(_joined(value))):
        raise ValueError("No host is selected. Name node groups, sets, host ranges or `all`.")
    return tuple(terms)


def plain_path(value: Any) -> str:
    path = _word(value)
    if not re.fullmatch(r"~?[\w./+@-]*", path) or not path:
        raise ValueError(
            f"{path!r} cannot be used as a path on hosts. Use letters, digits and . _ + @ - / only."
        )
    return posixpath.normpath(re.sub("/+", "/", path))


def _absolute_path(value: Any) -> str:
    if not (path := plain_path(value)).startswith("/") or path == "/":
        raise ValueError(f"{path!r} is not a folder below /. Give the full path, as /data/shared.")
    return path


def _system(value: Any) -> str:
    name = re.sub(r"[\s_]+", "-", _word(value).lower())
    # A point release, as rocky-9.4 or ubuntu-22.04.5.
    name = next(
        (
            known
            for known in catalog.systems()
            if re.fullmatch(rf"{re.escape(known)}(\.[0-9]+)?", name)
        ),
        name,
    )
    if name not in catalog.systems():
        raise ValueError(
            f"{value!r} is not a known system. Choose from {', '.join(catalog.systems())}."
        )
    return name


def _cuda(value: Any) -> str:
    if not re.fullmatch(r"none|[0-9]{1,2}(\.[0-9]{1,2})?", word := _word(value).lower()):
        raise ValueError(
            f"{value!r} is not a CUDA version. Give one as 12.9 or 12, or `none` for the CPU."
        )
    return word


def public_key(value: Any) -> str:
    # The value stays out of the message: the likeliest mistake is a private key.
    key = " ".join(value.split()) if isinstance(value, str) and "\n" not in value.strip() else ""
    if not re.fullmatch(r"(\S.* )?(ssh|ecdsa|sk)-[\w@.-]+ AAAA[A-Za-z0-9+/]+=*( .*)?", key):
        raise ValueError("This is not an SSH public key. Name a .pub file, or paste its one line.")
    return text(key)


class KeyFile(str):
    """The path of a file with public keys."""


def _key_or_file(value: Any) -> str:
    is_path = isinstance(value, str) and "AAAA" not in value
    if is_path and value.lower().endswith((".pub", ".keys")):
        return KeyFile(text(value))
    return public_key(value)


def _url(value: Any) -> str:
    # The value stays out of the message, since it may hold a password.
    if not re.fullmatch(r"(https?://[\w\[]|file:/)[\w.:/~%+@$=\[\]-]*", url := _word(value)):
        raise ValueError(
            "This is not an address. Write it as https://HOST/PATH, without spaces or quotes."
        )
    if "@" in url.split("//")[-1].partition("/")[0]:
        raise ValueError(
            "A login here would be readable by every user. "
            "Put it in apt's auth.conf or dnf's variables."
        )
    return url.rstrip("/")


def _mode(value: Any) -> int:
    if not re.fullmatch(r"(0o?)?[0-7]{3,4}", word := _word(value)):
        raise ValueError(f"{word[:80]!r} is not a mode. Give it in octal, as 0644.")
    return int(word, 8)


def _date(value: Any) -> date:
    word = _word(value)
    if re.fullmatch(r"2[0-9]{3}-[0-9]{2}-[0-9]{2}", word):
        with contextlib.suppress(ValueError):
            return date.fromisoformat(word)
    raise ValueError(f"{word[:80]!r} is not a date. Give year, month and day, as 2030-06-30.")


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _one_or_list(schema: Any, handler: Any) -> dict[str, Any]:
    listed = handler(schema)
    return {"anyOf": [listed["items"], listed]}


_T = TypeVar("_T")
_TEXTS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}

Many = Annotated[
    tuple[_T, ...],
    BeforeValidator(as_list),
    GetPydanticSchema(get_pydantic_json_schema=_one_or_list),
]
Text = Annotated[str, parsed(text)]
Name = Annotated[str, matching(NAME, "a name", "Use up to 40 letters, digits and . _ - only.")]
UserName = Annotated[
    str,
    matching(
        r"[A-Za-z_][A-Za-z0-9_.-]{0,31}",
        "a user or group name",
        "Use up to 32 letters, digits and . _ -.",
    ),
]
FullName = Annotated[str, matching(r"[^:\t]{1,200}", "a person's name", "Leave out any colon.")]
Date = Annotated[date, parsed(_date, {"type": "string", "format": "date"})]
VariableName = Annotated[
    str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable name", "Use letters, digits and _.")
]
SettingName = Annotated[
    str, matching(SETTING_NAME, "a setting's name", "Give the key alone, without =.")
]
Dotted = Annotated[
    str,
    matching(
        r"[0-9]{1,4}(\.[0-9]{1,4}){0,2}", "a version", "Use digits and dots, as 580 or 24.11."
    ),
]
Server = Annotated[str, matching(r"\w[\w.:-]*", "a server", "Give a name or an address.")]
# apt would remove a package whose name is followed by a hyphen.
PackageName = Annotated[
    str, matching(r"[A-Za-z0-9]([\w.+-]*[\w.+])?", "a package's name", "Give the name alone.")
]
Url = Annotated[str, parsed(_url, {"type": "string"})]
Mode = Annotated[int, parsed(_mode, {"type": ["string", "integer"]})]
Address = Annotated[IPAddress, parsed(_address, {"type": "string"})]
Count = Annotated[int, whole(1, 65535)]
Id = Annotated[int, whole(1, 2**32 - 2)]
Size = Annotated[Bytes, parsed(size, {"type": "string"})]
Duration = Annotated[Seconds, parsed(duration, {"type": ["string", "integer"]})]
DurationOrOff = Annotated[
    Seconds | Literal["off"], parsed(_duration_or_off, {"type": ["string", "integer", "boolean"]})
]
Bandwidth = Annotated[BytesPerSecond, parsed(bandwidth, {"type": "string"})]
Subnet = Annotated[IPNetwork, parsed(_subnet, {"type": "string"})]
Addresses = Annotated[
    IPAddress | Numbered | dict[str, IPAddress], parsed(_addresses, {"type": ["string", "object"]})
]
Hosts = Annotated[tuple[str, ...], parsed(_hosts, _TEXTS)]
Selector = Annotated[tuple[str, ...], parsed(_selector, _TEXTS)]
HostPath = Annotated[str, parsed(_absolute_path, {"type": "string"})]
SystemName = Annotated[str, parsed(_system, {"enum": list(catalog.systems())})]
Cuda = Annotated[str, parsed(_cuda)]
PublicKey = Annotated[str, parsed(_key_or_file, {"type": "string"})]
