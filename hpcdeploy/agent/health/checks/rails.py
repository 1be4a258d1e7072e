"""The host's RDMA rails are all there, active, and at their rate and MTU."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from hpcdeploy.agent.health.expected import ExpectedFabric
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.ports import LISTING, Port, ports_of, rails
from hpcdeploy.agent.health.result import Result, failed, not_judged, passed, warned
from hpcdeploy.agent.health.traits import Harm

CABLE = "Check the cable and the switch port."
SET_THE_MTU = (
    "On RoCE, 4096 needs an Ethernet MTU of 4192 or more. On InfiniBand the subnet manager sets it."
)
_ROCE_HEADERS = 96
# The rate of each rail in Gb/s, by its adapter and port.
Rates = dict[str, float]


@node_check(
    "net.rdma",
    "Every [rail](#rails) is active, at `speed` and with one `active_mtu`, and none is lost or "
    "slower since the host last passed. RoCE has a v2 GID that can be routed. A slow rail only "
    "slows jobs",
    asks=lambda expected: {"net.rdma": LISTING} if expected.fabrics else {},
    harm=Harm.BREAKS_JOBS,
)
def all_rails(node: Subject) -> Iterator[Result]:
    had: dict[str, Rates] = json.loads(node.had.get("net.rdma") or "{}")
    has: dict[str, Rates] = {}
    for fabric in node.expected.fabrics:
        if node.output("net.rdma").code:
            remedy = "Install ibverbs-utils (libibverbs-utils on EL)."
            yield not_judged(f"{fabric.name}: the ports cannot be read.", remedy=remedy)
            continue
        own = rails(fabric, node.expected.gpu_count, node.read(ports_of))
        has[fabric.name] = _rates(own)
        before = had.get(fabric.name, {})
        if own or fabric.kind or before:
            yield judge_rails(fabric, own, before)
    if has:
        node.has["net.rdma"] = json.dumps(has, separators=(",", ":"))


def _rates(ports: Sequence[Port]) -> Rates:
    return {
        f"{port.adapter}:{port.number}": port.gbits or 0 for port in ports if port.state == "active"
    }


def judge_rails(fabric: ExpectedFabric, own: Sequence[Port], had: Rates) -> Result:
    fault = _dead(fabric, own, had) or _unusable(fabric, own) or _slow(fabric, own, had)
    if fault := fault or _odd_mtu(fabric, own):
        return fault
    mtu = f", with MTU {own[0].mtu}" if own[0].mtu else ". ibstat does not tell the MTU or the GIDs"
    return passed(f"{fabric.name}: {len(own)} active at {own[0].gbits or 0:g} Gb/s{mtu}.")


def _dead(fabric: ExpectedFabric, own: Sequence[Port], had: Rates) -> Result | None:
    present = {port.adapter for port in own}
    if absent := [name for name in fabric.adapters if name not in present]:
        message = f"{fabric.name}: there is no adapter {', '.join(absent)}."
        return failed(message, remedy="Check its driver, or correct `adapters`.", devices=absent)
    if down := [port for port in own if port.state != "active"]:
        names = [port.adapter for port in down]
        remedy = "Start a subnet manager." if down[0].state.startswith("init") else CABLE
        return failed(
            f"{fabric.name}: {', '.join(names)} is {down[0].state}.",
            remedy=remedy if fabric.adapters else f"{remedy} If it is no rail, name `adapters`.",
            # That these are rails is a guess, unless the file or the host's past says so.
            harm=None if fabric.kind or len(_rates(own)) < len(had) else Harm.UNSURE,
            devices=names,
        )
    if len(own) < len(had):
        lost = [rail.partition(":")[0] for rail in had if rail not in _rates(own)]
        return failed(
            f"{fabric.name}: {len(own)} rails are active, and the host had {len(had)}. "
            f"It has lost {', '.join(lost)}.",
            measured=len(own),
            expected=len(had),
            remedy=f"{CABLE} If that is meant, name `adapters`.",
            devices=lost,
        )
    if not own:
        remedy = "Check the adapter's driver, its cable and the subnet manager."
        return failed(f"{fabric.name}: no RDMA port is active.", remedy=remedy)
    return None


def _unusable(fabric: ExpectedFabric, own: Sequence[Port]) -> Result | None:
    wrong = [port for port in own if (port.layer != "infiniband") != (fabric.kind == "roce")]
    if fabric.kind and wrong:
        names = [port.adapter for port in wrong]
        message = f"{fabric.name}: {', '.join(names)} is in {wrong[0].layer} mode."
        return failed(message, remedy="Set the port's type, or correct `kind`.", devices=names)
    if names := [p.adapter for p in own if p.layer == "ethernet" and p.mtu and not p.gids]:
        message = f"{fabric.name}: {', '.join(names)} has no RoCE v2 GID with a routable address."
        say = failed if fabric.kind else warned
        return say(message, remedy="Give its interface an address.", devices=names)
    return None


def _slow(fabric: ExpectedFabric, own: Sequence[Port], had: Rates) -> Result | None:
    rate = fabric.gbits or max([*_rates(own).values(), *had.values()])
    if not (slow := [port for port in own if port.gbits and port.gbits < rate]):
        return None
    names = [port.adapter for port in slow]
    return failed(
        f"{fabric.name}: {', '.join(names)} runs at {slow[0].gbits:g} Gb/s, not {rate:g}.",
        measured=slow[0].gbits,
        expected=rate,
        remedy=CABLE,
        harm=Harm.SLOWS_JOBS,
        devices=names,
    )


def _odd_mtu(fabric: ExpectedFabric, own: Sequence[Port]) -> Result | None:
    expected = max((port.mtu for port in own if port.mtu), default=None)
    if fabric.kind == "roce" and fabric.mtu:
        sizes = (256, 512, 1024, 2048, 4096)
        expected = max(size for size in sizes if size <= fabric.mtu - _ROCE_HEADERS)
    if fault := other_mtu(fabric, own, expected):
        return fault
    if expected and expected < 4096:
        message = f"{fabric.name}: active_mtu is {expected}, and parts of NCCL assume 4096."
        return warned(message, measured=expected, expected=4096, unit="bytes", remedy=SET_THE_MTU)
    return None


def other_mtu(fabric: ExpectedFabric, own: Sequence[Port], expected: int | None) -> Result | None:
    if not (odd := [port for port in own if port.mtu and port.mtu != expected]):
        return None
    return failed(
        f"{fabric.name}: {odd[0].adapter} has active_mtu {odd[0].mtu}, not {expected}, "
        "which can hang NCCL.",
        measured=odd[0].mtu,
        expected=expected,
        unit="bytes",
        remedy=SET_THE_MTU,
        harm=Harm.SLOWS_JOBS,
        devices=[port.adapter for port in odd],
    )
