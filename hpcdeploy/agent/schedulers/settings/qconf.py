"""Grid Engine's objects.

They are `configuration global`, `scheduler global`, `resource NAME`, `submitter HOST`, `host HOST`,
`environment NAME` and `queue NAME`. The amount that a host has of a resource is an attribute of its
own, as `complex_values:gpu`.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpcdeploy.agent.schedulers.interface import SchedulerError, call
from hpcdeploy.agent.schedulers.settings.engine import Objects, Store

_COLUMNS = ("shortcut", "type", "relop", "requestable", "consumable", "default", "urgency")
# What follows -s, -A, -M and -d in qconf's options.
_LETTERS = {
    "configuration": "conf",
    "scheduler": "sconf",
    "host": "e",
    "environment": "p",
    "queue": "q",
}
_HOST = (
    "load_scaling",
    "complex_values",
    "user_lists",
    "xuser_lists",
    "projects",
    "xprojects",
    "usage_scaling",
)
_ENVIRONMENT = {
    **dict.fromkeys(
        ("user_lists", "xuser_lists", "start_proc_args", "stop_proc_args", "qsort_args"), "NONE"
    ),
    **dict.fromkeys(("control_slaves", "job_is_first_task", "accounting_summary"), "FALSE"),
    "slots": "0",
    "allocation_rule": "$pe_slots",
    "urgency_slots": "min",
}


def _lines(*options: str) -> list[list[str]]:
    try:
        printed = call(["qconf", *options])
    except SchedulerError as error:
        # As in `no submit host defined`.
        if not str(error).endswith(" defined"):
            raise
        return []
    return [
        line.split(None, 1)
        for line in printed.splitlines()
        if line.strip() and not line.startswith("#")
    ]


def _show(name: str) -> dict[str, str]:
    kind, own = name.split()
    shown = {
        key: rest[0].strip()
        for key, *rest in _lines(f"-s{_LETTERS[kind]}", *([own] if own != "global" else []))
        if rest
    }
    # Measured, and not to be written back.
    return {
        key: value
        for key, value in shown.items()
        if kind != "host" or key not in ("load_values", "processors")
    }


def _amounts(shown: Mapping[str, str]) -> dict[str, str]:
    pairs = (pair.split("=", 1) for pair in shown["complex_values"].split(",") if "=" in pair)
    return {f"complex_values:{resource}": amount for resource, amount in pairs}


def _load(option: str, lines: Mapping[str, str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # -Mconf takes the file's name for the configuration's.
        (path := Path(folder, "global")).write_text(
            "".join(f"{key} {value}\n" for key, value in lines.items())
        )
        call(["qconf", option, str(path)])


def _resources() -> dict[str, str]:
    return {line[0]: line[1] for line in _lines("-sc")}


class Qconf(Store):
    def __init__(self) -> None:
        os.environ["SGE_SINGLE_LINE"] = "1"

    def read(self, names: Collection[str]) -> Objects:
        found: Objects = {
            f"resource {name}": dict(zip(_COLUMNS, row.split()))
            for name, row in _resources().items()
        }
        listed = {"configuration global", "scheduler global"}
        for kind, option in (("submitter", "-ss"), ("host", "-sel")):
            # It lists a host as the resolver names it.
            known = {line[0].partition(".")[0].lower() for line in _lines(option)}
            listed |= {
                n
                for n in names
                if n.startswith(f"{kind} ") and n.split()[1].partition(".")[0].lower() in known
            }
        listed |= {f"environment {line[0]}" for line in _lines("-spl")} | {
            f"queue {line[0]}" for line in _lines("-sql")
        }
        found |= {name: {} for name in listed if name.startswith("submitter ")}
        shown = sorted(listed.intersection(names) - found.keys())
        with ThreadPoolExecutor(8) as pool:
            for name, own in zip(shown, pool.map(_show, shown)):
                found[name] = own | (_amounts(own) if name.startswith("host ") else {})
        return found

    def create(self, name: str, attributes: Mapping[str, str]) -> None:
        kind, own = name.split()
        if kind == "resource":
            _load("-Mc", _resources() | {own: " ".join(attributes[column] for column in _COLUMNS)})
        elif kind == "submitter":
            call(["qconf", "-as", own])
        elif kind == "host":
            _load("-Ae", {"hostname": own, **dict.fromkeys((*_HOST, "report_variables"), "NONE")})
        elif kind == "environment":
            _load("-Ap", {"pe_name": own, **_ENVIRONMENT})
        else:
            # Without a name, -sq prints the defaults.
            _load(
                "-Aq",
                {key: rest.strip() for key, rest in _lines("-sq")}
                | {"qname": own, "pe_list": "NONE"},
            )

    def change(self, name: str, attributes: Mapping[str, str | None]) -> None:
        kind, own = name.split()
        if kind == "resource":
            row = dict(zip(_COLUMNS, _resources()[own].split())) | dict(attributes)
            return _load("-Mc", _resources() | {own: " ".join(map(str, row.values()))})
        shown = _show(name)
        lines: dict[str, str | None] = {**shown}
        if kind == "host":
            amounts = {**_amounts(shown), **attributes}
            pairs = (
                f"{key.partition(':')[2]}={value}"
                for key, value in amounts.items()
                if ":" in key and value
            )
            lines["complex_values"] = ",".join(pairs) or "NONE"
        lines |= {key: value for key, value in attributes.items() if ":" not in key}
        _load(f"-M{_LETTERS[kind]}", {key: value for key, value in lines.items() if value})

    def delete(self, name: str) -> None:
        kind, own = name.split()
        if kind == "resource":
            _load("-Mc", {other: row for other, row in _resources().items() if other != own})
        else:
            call(["qconf", f"-d{_LETTERS.get(kind, 's')}", own])
