"""Slurm's keys, which have no case, on their way into `settings`."""

import re
from collections.abc import Iterable

from hpcdeploy.importers.site import Site
from hpcdeploy.schedulers.slurm.rules import setting_fault
from hpcdeploy.schedulers.slurm.syntax import Table, Value
from hpcdeploy.spec.values import SETTING_NAME

_SECRET_KEY = re.compile(r"(pass|passwd|password|secret|token)$", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"(pass|passwd|password|secret|token)\s*=|://[^/\s]*@", re.IGNORECASE)


def is_secret(key: str, text: str) -> bool:
    # AccountingStoragePass often names munge's socket instead.
    is_socket = re.fullmatch(r"/[\w/.-]*munge[\w/.-]*", text)
    return bool(
        text and ((_SECRET_KEY.search(key) and not is_socket) or _SECRET_VALUE.search(text))
    )


def carried(site: Site, values: Iterable[Value]) -> dict[str, str]:
    """Those that `settings` can hold. The others are listed."""
    settings = {}
    for key, text, place in values:
        if is_secret(key, text):
            remedy = "Keep it in a file that only Slurm can read, and out of the cluster file."
            site.drop(place, key, "it holds a password", remedy)
        elif not re.fullmatch(SETTING_NAME, key) or len(key) > 80:
            site.drop(place, key[:80], "Slurm has no such key", "Remove it.")
        elif fault := setting_fault(key, text):
            site.drop(place, key, fault[1].rstrip("."), fault[2])
        elif text.strip():
            settings[key] = text
    return settings


def take_number(values: Table, key: str, largest: int = 65535) -> int | None:
    """Takes the key out if it is a plain number. Anything else stays, to be passed through."""
    value = values.get(key)
    if not value or not re.fullmatch("[1-9][0-9]{0,17}", value.text) or int(value.text) > largest:
        return None
    return int(values.pop(key).text)
