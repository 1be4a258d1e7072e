"""NodeName lines."""

import dataclasses
import re

from hpcdeploy import catalog
from hpcdeploy.base import hostlist
from hpcdeploy.base.hostlist import brief
from hpcdeploy.base.problems import BadInput
from hpcdeploy.catalog.slurm import conf_keys
from hpcdeploy.importers.gpu_kinds import PROFILE, split_gpus
from hpcdeploy.importers.reach import address_of
from hpcdeploy.importers.site import Gpus, Layout, Node, is_host, stem
from hpcdeploy.importers.slurm_includes import Reader
from hpcdeploy.importers.slurm_settings import carried, take_number
from hpcdeploy.schedulers.slurm.conf import PER_NODE_KEYS, as_range, usable_mebibytes
from hpcdeploy.schedulers.slurm.syntax import Record, Table, Value, number
from hpcdeploy.spec.models.hosts import USABLE_MEMORY
from hpcdeploy.spec.text import Place
from hpcdeploy.spec.values import NAME, UNKNOWN_GPU

_NUMBERS = (
    "boards",
    "corespersocket",
    "cpus",
    "realmemory",
    "sockets",
    "socketsperboard",
    "threadspercore",
)
# One spelling, so that hosts do not fall into different groups over it.
_SPELLINGS = {name: key.name for name, key in conf_keys("node").items()}
_LOGIN_NAME = re.compile(r"login|submit|front-?end", re.IGNORECASE)
_GPU = re.compile(
    r"gpu(?::(?!no_consume(?::|$))(?![0-9]+$)([^:]+))?(?::no_consume)?(?::([0-9]{1,9}))?",
    re.IGNORECASE,
)
# As in `gpu:4(S:0-1)`, which scontrol prints. Slurm passes over it in slurm.conf.
_SOCKETS = re.compile(r"\(S:[0-9,-]*\)", re.IGNORECASE)


class Nodes:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._site = reader, reader.site
        self._lower: set[str] = set()
        # Those whose own line declares no hardware.
        self._bare: set[str] = set()
        self.places: dict[str, Place] = {}
        self.with_feature: dict[str, set[str]] = {}
        # The key's text for each node that has one, since `settings` keeps it only where `gpus`
        # cannot say it.
        self.gres: dict[str, str] = {}

    def add(self, record: Record) -> None:
        _, hosts, place = record.head
        values = {
            key: value._replace(key=_SPELLINGS.get(key, value.key))
            for key, value in record.values.items()
            if value.text.strip()
        }
        if "procs" in record.own and record.own["procs"].text != record.values["cpus"].text:
            message = "The line's Procs differs from its CPUs. As in Slurm, CPUs counts."
            self._site.warn(place, "inconsistent", message, "Remove Procs.")
        if "weight" in values and not re.fullmatch(r"\w+", values["weight"].text, re.ASCII):
            self._site.drop(values.pop("weight").place, "Weight", "it is no number", "Correct it.")
        names = self._reader.names(hosts, place)
        if len(self.places) + len(names) > hostlist.MAX_HOSTS:
            message = f"The file names more than {hostlist.MAX_HOSTS:,} hosts."
            raise BadInput(place.problem("limit", message, "Check the ranges."))
        lists = {
            values[key].key: self._one_each(values.pop(key), names)
            for key in PER_NODE_KEYS
            if key in values
        }
        for value in filter(None, map(values.get, _NUMBERS)):
            if number(value.text.removesuffix("k").removesuffix("K")) is None:
                message = (
                    f"{value.key}={value.text[:80]} is not a number, "
                    "so it is passed through as it is."
                )
                self._site.warn(
                    value.place, "inconsistent", message, "Give a plain number; memory is in MiB."
                )
        gres = values["gres"].text if "gres" in values else None
        model = Node(
            "",
            {"compute"},
            cpus=self._cpus(values, place),
            memory=_memory(values),
            gpus=self._gpus(values),
        )
        model.settings = carried(self._reader, "node", values.values())
        kept, twice, unusable = [], [], []
        for index, name in enumerate(names):
            if not is_host(name):
                unusable.append(name[:64])
            elif name.lower() in self._lower:
                twice.append(name)
            else:
                kept.append(name)
                self._keep(
                    name, model, {key: each[index] for key, each in lists.items() if each}, place
                )
        if not record.own.keys() & {*_NUMBERS, "procs", "gres"}:
            self._bare.update(kept)
        self.gres |= dict.fromkeys(kept, gres) if gres else {}
        for feature in model.settings.get("Features", "").split(","):
            self.with_feature.setdefault(feature, set()).update(kept)
            self._reader.count(len(kept), place)
        if twice:
            message = f"{brief(twice)} is defined again. The first definition is kept."
            remedy = "Remove one; Slurm does not start with both."
            self._site.warn(place, "inconsistent", message, remedy, brief(twice))
        if unusable:
            self._site.drop(place, brief(unusable), "that cannot name a host", "Rename the node.")

    def make_logins(self, queued: frozenset[str]) -> None:
        """Configless sites declare a login host as a node in no partition, to get it slurm.conf."""
        stems = {stem(name) for name in queued}
        logins = []
        for name in self.places:
            node = self._site.nodes[name]
            is_called_so = _LOGIN_NAME.search(f"{name} {node.settings.get('Features', '')}")
            stands_apart = name in self._bare and stem(name) not in stems
            if name not in queued and (is_called_so or stands_apart):
                logins.append(name)
                node.roles = node.roles - {"compute"} | {"login"}
                # Without a NodeName line, nothing would read them.
                node.settings, node.own_settings = {}, {}
                if name in self._bare:
                    node.cpus, node.memory, node.gpus = None, None, ()
        if logins:
            self._site.guesses.append(
                f"{brief(logins)}: login, since it is in no partition, and is called so or has no "
                "hardware of its own. It gets a slurm.conf, and no longer a NodeName line."
            )

    def _keep(self, name: str, model: Node, own: dict[str, str], place: Place) -> None:
        address, hostname = own.get("NodeAddr"), own.get("NodeHostname")
        # A name in NodeAddr is often that of a fast network, which the admin's machine is not on.
        target = address if address_of(address) else hostname or address
        self._site.nodes[name] = dataclasses.replace(
            model,
            name=name,
            roles={"compute"},
            own_settings=own,
            target=target if target and (is_host(target) or address_of(target)) else None,
            addresses={},
            remarks=[],
            ssh={},
        )
        self._lower.add(name.lower())
        self.places[name] = place

    def _one_each(self, value: Value, names: list[str]) -> list[str]:
        words = self._reader.names(as_range(value.key, value.text), value.place)
        if len(words) not in (1, len(names)) or not all(
            re.fullmatch(r"[\w.:%-]+", w, re.ASCII) for w in words
        ):
            why = f"it does not give one {value.key} for each of the {len(names)} nodes"
            self._site.drop(
                value.place,
                f"The {value.key} of {brief(names)}",
                why,
                "Give one for each, or one for all.",
            )
            return []
        return words * len(names) if len(words) == 1 else words

    def _cpus(self, values: Table, place: Place) -> int | Layout | None:
        """As Slurm works them out. What `cpus` cannot say stays in `values`."""
        rest = dict(values)
        cpus, sockets, cores, threads, boards, per_board = (
            take_number(rest, key)
            for key in (
                "cpus",
                "sockets",
                "corespersocket",
                "threadspercore",
                "boards",
                "socketsperboard",
            )
        )
        cpu_keys = values.keys() - rest.keys()
        if per_board:
            sockets = per_board * (boards or 1)
        result: int | Layout | None = cpus
        if sockets or cores or threads:
            per_socket = (cores or 1) * (threads or 1)
            sockets = sockets or (
                cpus // per_socket if cpus and not cpus % per_socket else boards or 1
            )
            layout = Layout(sockets, cores or 1, threads or 1)
            if sockets > 65535 or cpus not in (None, sockets, sockets * layout.cores, layout.total):
                message = (
                    f"CPUs={cpus} does not fit {sockets} sockets of {layout.cores} cores with "
                    f"{layout.threads} threads, so Slurm counts {layout.total}."
                )
                self._site.warn(
                    place, "inconsistent", message, "Take the line from `slurmd -C` on the node."
                )
                cpu_keys &= {"cpus"}
            else:
                result = layout
                # Fewer CPUs than threads make Slurm hand out whole cores.
                cpu_keys -= {"cpus"} if cpus not in (None, layout.total) else set()
        for key in cpu_keys - ({"boards"} if boards != 1 else set()):
            del values[key]
        return result

    def _gpus(self, values: Table) -> tuple[Gpus, ...]:
        if not (gres := values.get("gres")):
            return ()
        entries = [entry for entry in _SOCKETS.sub("", gres.text).split(",") if entry]
        counts = gpu_counts(gres.text)
        if any(number > 256 for number in counts.values()):
            message = "A host cannot have more than 256 GPUs of one type, so `gpus` is left out."
            self._site.warn(gres.place, "inconsistent", message, "Check the count.")
            return ()
        gpus = tuple(
            Gpus(model_of(kind), n, kind if re.fullmatch(NAME, kind) else None)
            for kind, n in counts.items()
            if not re.search(PROFILE, kind)
        )
        if split := split_gpus(counts):
            if all(re.fullmatch(f"gpu:{PROFILE}:[0-9]+", entry) for entry in entries):
                del values["gres"]
            return (*gpus, *split)
        named = len(gpus) == 1 or all(entry.type for entry in gpus)
        if named and entries == [
            ":".join(filter(None, ("gpu", g.type, str(g.number)))) for g in gpus
        ]:
            del values["gres"]
        return gpus


def gpu_counts(gres: str) -> dict[str, int]:
    """By type, which is empty for GPUs that have none."""
    counts: dict[str, int] = {}
    for found in filter(None, map(_GPU.fullmatch, _SOCKETS.sub("", gres).split(","))):
        counts[found[1] or ""] = counts.get(found[1] or "", 0) + int(found[2] or 1)
    return {kind: number for kind, number in counts.items() if number}


def model_of(kind: str) -> str:
    """A site's `h100` may be any of three models, so only a full name counts."""
    return gpu.name if (gpu := catalog.gpu(kind)) else UNKNOWN_GPU


def _memory(values: Table) -> int | None:
    """The whole number of GiB that gives this RealMemory, or else the same amount, with the key
    kept.
    """
    text = values["realmemory"].text.lower() if "realmemory" in values else ""
    real = (number(text.removesuffix("k")) or 0) * (1024 if text.endswith("k") else 1)
    if not 0 < real <= 2**40:
        return None
    values["realmemory"] = values["realmemory"]._replace(text=str(real))
    whole = round(real / USABLE_MEMORY / 1024) * 2**30
    if whole and usable_mebibytes(whole) == real:
        del values["realmemory"]
        return whole
    return real * 2**20
