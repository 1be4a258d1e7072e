"""node evidence: what a vendor asks for, in one archive."""

import io
import json
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hpcdeploy.agent.healing.record import Record
from hpcdeploy.agent.health import smi
from hpcdeploy.agent.health.checks.gpus import remembered_gpus
from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.power.questions import ReadBmc
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base import effects
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.deploy.hiding import WITHHELD, hider
from hpcdeploy.maintenance import bmcs, node_history, pasts
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.bmcs import bmcs_of
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.typed_secrets import holds_secret

# Of each text, from its end.
_MOST_BYTES = 64 * 2**20
_DMI = "sys_vendor product_name product_serial product_uuid board_name board_serial bios_version"
_OF_ANY_HOST = {
    "kernel.log": Run("dmesg"),
    # A host that was power-cycled has the cause there.
    "kernel-last-boot.log": Run("journalctl -k -b -1 --no-pager -o short-iso -n 100000", 60),
    "machine.txt": Run(
        f"uname -a; cat /etc/os-release; cd /sys/class/dmi/id && grep -s . {_DMI} || true"
    ),
    "pci.txt": Run("lspci -vvnn", 60),
}
_OF_A_GPU_HOST = {
    "nvidia-smi.txt": Run("nvidia-smi -q", 60),
    # The safe mode leaves out what may hang a host that still has jobs.
    "nvidia-bug-report.log": Run(
        'folder=$(mktemp -d); trap \'rm -rf "$folder"\' EXIT; trap exit TERM; cd "$folder"\n'
        "nvidia-bug-report.sh --safe-mode >&2\n"
        f"zcat -f nvidia-bug-report.log* | tail -c {_MOST_BYTES}",
        600,
    ),
}
_SLOTS = Run("cd /sys/bus/pci/slots && grep -s . */address || true")
# Quicker than `holds_secret`, which then looks only at these lines.
_MAY_BE_SECRET = re.compile(r"(?i)token|secret|passw|pwd|credential|_key|apikey|://\S*@|hf_|gh\w+_")


@dataclass(frozen=True)
class EvidenceRequest:
    source: Source
    host: str
    output: Path


@dataclass(frozen=True)
class Gpu:
    bus: str
    serial: str
    # The board's name for its place, where the host tells.
    slot: str | None
    # `present`, `lost`, or `not seen` where only the node's record tells of it.
    state: str


@dataclass
class EvidenceResult(Outcome):
    archive: Path | None = None
    files: list[str] = field(default_factory=list)
    # What could not be had, each with the reason.
    missing: dict[str, str] = field(default_factory=dict)
    gpus: list[Gpu] = field(default_factory=list)


def evidence(request: EvidenceRequest, listener: Listener) -> EvidenceResult:
    result = EvidenceResult()
    with result.catching():
        cluster = request.source.load(result, listener)
        host, *others = selected_hosts(cluster, request.host, "HOST")
        if others:
            message = f"It selects {len(others) + 1} hosts."
            raise BadInput(Problem("usage", message, "Name one.", path="HOST"))
        output = request.output
        if os.path.lexists(output) or not output.parent.is_dir():
            message = "It exists." if os.path.lexists(output) else "Its folder does not exist."
            raise BadInput(Problem("output", message, "Name another file.", file=str(output)))
        # Only its owner can read such a file.
        with tempfile.NamedTemporaryFile(dir=output.parent, prefix=f".{output.name}.") as partial:
            texts = _Gathering(cluster, host, result, listener).texts()
            with tarfile.open(fileobj=partial, mode="w:gz", compresslevel=6) as archive:
                for name, text in texts.items():
                    _add(archive, f"{host.name}/{name}", text.encode())
            partial.flush()
            effects.changing(output.unlink)
            os.link(partial.name, output)
        result.archive = output
        result.files = list(texts)
        result.warn(
            Problem("evidence", f"The archive lacks {names}: {why}.", "Its summary.txt says so.")
            for why, names in _by_reason(result.missing).items()
        )
    return result


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    member.mode = 0o600
    member.mtime = int(time.time())
    archive.addfile(member, io.BytesIO(content))


def _by_reason(missing: Mapping[str, str]) -> dict[str, str]:
    alike: dict[str, list[str]] = {}
    for name, why in missing.items():
        alike.setdefault(why, []).append(name)
    return {why: ", ".join(names) for why, names in alike.items()}


class _Gathering:
    def __init__(
        self, cluster: Cluster, host: Host, result: EvidenceResult, listener: Listener
    ) -> None:
        self._cluster = cluster
        self._host = host
        self._result = result
        self._listener = listener
        self._texts: dict[str, str] = {}
        self._record = Record()
        # None if nvidia-smi gives no list.
        self._listed: tuple[smi.GpuState, ...] | None = None
        self._slots: dict[str, str] = {}

    def texts(self) -> dict[str, str]:
        """By the name of the file."""
        result = self._result
        hide = hider(self._cluster)
        if hide("any text") == WITHHELD:
            message = "The controller does not answer, so its secrets cannot be kept out."
            raise Failure(Problem("evidence", message, "Mend the controller, and try again."))
        self._from_the_controller()
        self._from_the_bmc()
        self._from_the_host()
        result.gpus = self._gpus()
        result.missing = {name: hide(why.rstrip(".")) for name, why in result.missing.items()}
        texts = {"summary.txt": self._summary(), **self._texts}
        return {name: _without_tokens(hide(text)) for name, text in texts.items()}

    def _from_the_controller(self) -> None:
        name = self._host.name
        try:
            if record := bmcs.stored_records(self._cluster).get(name):
                self._record = record
                self._texts["record.json"] = json.dumps(record, default=vars, indent=1) + "\n"
        except Unknown as error:
            self._result.missing["record.json"] = str(error)
        try:
            self._texts["history.txt"] = "".join(
                f"{one.time}  {one.event:8}  {one.check or '-'}  {one.message}\n"
                for one in node_history.read(self._cluster)
                if one.host == name
            )
        except Failure as failure:
            self._result.missing["history.txt"] = failure.problems[0].message

    def _from_the_bmc(self) -> None:
        name = self._host.name
        files = ("bmc-events.txt", "bmc-inventory.txt")
        if not (bmc := bmcs_of(self._cluster).get(name)):
            self._result.missing |= dict.fromkeys(files, f"the file gives {name} no `bmc`")
            return
        self._listener.doing(f"Asking the BMC of {name}")
        try:
            found, failures = bmcs.look(self._cluster, [name])
            if failures:
                failures = dict.fromkeys(files, f"its BMC: {failures[name]}")
            elif found[name].owner not in (None, name):
                failures = dict.fromkeys(files, f"its BMC address is that of {found[name].owner}")
            else:
                questions = {files[0]: ReadBmc(bmc, "events"), files[1]: ReadBmc(bmc, "inventory")}
                texts, failures = bmcs.ask_each(self._cluster, questions)
                doubt = "" if found[name].owner else f"This BMC is not shown to be {name}'s.\n"
                self._texts |= {file: doubt + text for file, text in texts.items()}
        except Failure as failure:
            failures = dict.fromkeys(files, failure.problems[0].message)
        self._result.missing |= failures

    def _from_the_host(self) -> None:
        name = self._host.name
        has_gpus = bool(self._host.group.spec.gpus)
        commands = _OF_ANY_HOST | (_OF_A_GPU_HOST if has_gpus else {})
        self._listener.doing(f"Reading {name}")
        questions = [*commands.values(), *((smi.STATE, _SLOTS) if has_gpus else ())]
        asked = ask(self._cluster, {name: questions})
        if name in asked.unreachable:
            why = f"{name} does not answer ({asked.unreachable[name].rstrip('.')})"
            self._result.missing |= dict.fromkeys(commands, why)
            return

        def answer(command: Run) -> Output:
            try:
                return asked.answers[name][command]
            except Unknown as error:
                return Output(1, "", str(error))

        for file, command in commands.items():
            output = answer(command)
            # nvidia-smi fails for a lost GPU, and what it prints then is the evidence.
            if output.out.strip():
                self._texts[file] = output.out + (output.err if output.code else "")
            else:
                self._result.missing[file] = output.gist() if output.err else "it is empty"
        if has_gpus:
            state = smi.read_state(answer(smi.STATE))
            self._listed = None if isinstance(state, str) else state.gpus
            places = re.findall(r"(?m)^(.+)/address:(\S+)$", answer(_SLOTS).out)
            self._slots = {_device(address): f"slot {slot}" for slot, address in places}

    def _gpus(self) -> list[Gpu]:
        had = pasts.kept_here(self._cluster).get(self._host.name, self._record.had)
        # It begins with a digest of what the file declared, which makes no difference here.
        places = had.get("gpu.count", "").partition(":")[2]
        unseen = "not seen" if self._listed is None else "lost"
        gpus = {
            bus: Gpu(bus, serial, self._slot(bus, module), unseen)
            for bus, serial, module in remembered_gpus(places)
        }
        for one in self._listed or ():
            slot = self._slot(one.bus, one.module)
            if not one.lost:
                gpus[one.bus] = Gpu(one.bus, one.serial, slot, "present")
            elif one.bus not in gpus:
                gpus[one.bus] = Gpu(one.bus, "unknown", slot, "lost")
        if (untold := self._host.group.spec.gpu_count - len(gpus)) > 0:
            why = f"{untold} of the declared GPUs have not been seen by any check"
            self._result.missing["serial numbers"] = why
        return [gpus[bus] for bus in sorted(gpus)]

    def _slot(self, bus: str, module: str) -> str | None:
        """SXM GPUs have a module id, and cards a PCI slot."""
        names = [f"module {module}" if module.isdigit() else None, self._slots.get(_device(bus))]
        return ", ".join(filter(None, names)) or None

    def _summary(self) -> str:
        record = self._record
        parts = {
            "Machine, as it last reported": [
                f"{key}: {value}" for key, value in vars(record.identity).items() if value
            ],
            "Open faults": [
                f"{timestamp(fault.since)}  {fault.check}: {fault.message}"
                for fault in record.faults.values()
            ],
            "GPUs (one that is not present is given as it was when the node last passed)": [
                f"{gpu.bus}  serial {gpu.serial}  {gpu.slot or 'slot unknown'}  {gpu.state}"
                for gpu in self._result.gpus
            ],
            "Not in this archive": [f"{name}: {why}" for name, why in self._result.missing.items()],
        }
        lines = [f"{self._host.name} of the cluster {self._cluster.name}, at {timestamp()}"]
        for title, rows in parts.items():
            lines += ["", title, *(f"  {row}" for row in rows)] if rows else []
        return "\n".join(lines) + "\n"


def _device(address: str) -> str:
    """nvidia-smi has a longer domain than sysfs, and adds the function."""
    return address.lower().partition(".")[0][-10:]


def _without_tokens(text: str) -> str:
    """A bug report has the command lines and the environments of processes."""
    return "".join(
        "(a line that may hold a secret)\n"
        if _MAY_BE_SECRET.search(line) and holds_secret(line)
        else line
        for line in text.splitlines(keepends=True)
    )
