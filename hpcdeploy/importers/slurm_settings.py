"""Slurm's keys, which have no case, on their way into `settings`."""

import re
from collections.abc import Iterable

from hpcdeploy import catalog
from hpcdeploy.catalog import slurm as facts
from hpcdeploy.importers.slurm_includes import Reader
from hpcdeploy.schedulers.slurm.rules import setting_fault
from hpcdeploy.schedulers.slurm.syntax import Table, Value, number
from hpcdeploy.spec import typed_secrets

_SECRET_KEY = re.compile(r"(pass|passwd|password|secret|token)$", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"(pass|passwd|password|secret|token)\s*=|://[^/\s]*@", re.IGNORECASE)


def is_secret(key: str, text: str) -> bool:
    # AccountingStoragePass often names munge's socket instead.
    is_socket = re.fullmatch(r"/[\w/.-]*munge[\w/.-]*", text)
    is_named_so = text and _SECRET_KEY.search(key) and not is_socket
    return bool(is_named_so or _SECRET_VALUE.search(text) or typed_secrets.is_secret(key, text))


def oldest_slurm() -> str:
    """Of those that the supported systems have. slurm.conf does not say which one reads it."""
    return min((system.slurm for system in catalog.systems().values()), key=catalog.version)


def carried(reader: Reader, scope: facts.Scope, values: Iterable[Value]) -> dict[str, str]:
    """Those that `settings` can hold and Slurm still reads. The others are listed."""
    site, settings = reader.site, {}
    for value in values:
        key, text, place = value
        if is_secret(key, text):
            remedy = "Keep it in a file that only Slurm can read, and out of the cluster file."
            if key.lower() == "jobcomppass":
                remedy = "Name a file with it under `scheduler.secret_settings`."
            site.drop(place, key, "it holds a password", remedy)
        elif fault := setting_fault(key, text):
            site.drop(place, key, fault[1].rstrip("."), fault[2])
        elif still_read(reader, scope, value) and (text := _current_words(reader, value)).strip():
            settings[key] = text
    return settings


def still_read(reader: Reader, scope: facts.Scope, value: Value) -> bool:
    """Whether the key is worth carrying. It says why not, or when that will end."""
    site, name, place = reader.site, value.key[:80], value.place
    if not (key := facts.conf_keys(scope).get(name.lower())):
        why = f"no Slurm up to {facts.releases()[-1].name} has such a key there"
        site.drop(place, name, why, "If yours has it, add it yourself.")
        return False
    remedy = f"Its successor is {key.instead}." if key.instead else "Do without it."
    state = key.state(reader.version)
    if state == "gone":
        site.drop(place, name, f"Slurm has not had it since {key.gone}", remedy)
    elif state == "ignored":
        site.drop(place, name, f"Slurm has ignored it since {key.ignored}", remedy)
    elif key.gone:
        message = f"Slurm {key.gone} and later do not start with {name}."
        site.warn(place, "outdated", message, "Remove it before you run one of those.", name)
    return state not in ("gone", "ignored")


def _current_words(reader: Reader, value: Value) -> str:
    """The value without the plugins and options that Slurm has dropped."""
    kept = []
    for word in value.text.split(","):
        what = f"{value.key}={word}"
        if gone := facts.gone_value(word) or facts.gone_value(what):
            release, remedy = gone[0], f"Its successor is {gone[1]}."
            if facts.has_reached(reader.version, release):
                reader.site.drop(value.place, what, f"Slurm has not had it since {release}", remedy)
                continue
            message = f"Slurm {release} and later do not start with {what}."
            reader.site.warn(value.place, "outdated", message, remedy)
        kept.append(word)
    return ",".join(kept)


def take_number(values: Table, key: str, largest: int = 65535) -> int | None:
    """Takes the key out if it is a number. Anything else stays, to be passed through."""
    found = number(values[key].text) if key in values else None
    if not found or found > largest:
        return None
    del values[key]
    return found
