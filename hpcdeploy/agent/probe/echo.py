"""Finds the largest don't-fragment packet that reaches another host. It needs no ping program."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
import time
from collections.abc import Collection
from dataclasses import dataclass

from hpcdeploy.agent.probe.question import Question

_SMALL = 128
_HEADER_BYTES = 8
_TRIES = 3
_TIMINGS = 8
# From <linux/in.h> and <linux/in6.h>. PROBE forbids fragments and ignores the path MTU that the
# kernel has learnt.
_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE = 10, 23, 3


@dataclass(frozen=True)
class Echo:
    # The largest IP packet that came back; 0 if even a small one is lost.
    size: int
    # The shortest round trip of a small one.
    seconds: float


@dataclass(frozen=True)
class LargestEcho(Question[Echo]):
    """Sends small packets as a control, then ones of `size`, and on loss bisects."""

    address: str
    size: int

    def time_limit(self) -> float:
        return 60.0

    def answer(self) -> Echo:
        with _socket(self._v6) as link:
            if not (first := self._round_trip(link, _SMALL, wait=1.0)):
                return Echo(0, 0)
            seconds = min(
                self._round_trip(link, _SMALL, wait=0.1) or first for _ in range(_TIMINGS)
            )
            if self._round_trip(link, self.size, wait=0.2 + 4 * seconds):
                return Echo(self.size, seconds)
            passes, lost = _SMALL, self.size
            while lost - passes > 1:
                middle = (passes + lost) // 2
                came_back = self._round_trip(link, middle, wait=0.015 + 4 * seconds)
                passes, lost = (middle, lost) if came_back else (passes, middle)
            return Echo(passes, seconds)

    @property
    def _v6(self) -> bool:
        return ":" in self.address

    def _round_trip(self, link: socket.socket, size: int, wait: float) -> float | None:
        payload = os.urandom(size - (48 if self._v6 else 28))
        packet = _request(self._v6, payload)
        for _ in range(_TRIES):
            sent = time.monotonic()
            try:
                link.sendto(packet, (self.address, 0))
            except OSError as error:
                if error.errno in (
                    errno.EMSGSIZE,
                    errno.ENETUNREACH,
                    errno.EHOSTUNREACH,
                    errno.ENOBUFS,
                ):
                    return None
                raise
            deadline = sent + wait
            with contextlib.suppress(socket.timeout):
                while (left := deadline - time.monotonic()) > 0:
                    link.settimeout(left)
                    if _is_reply(self._v6, link.recv(65536), payload):
                        return time.monotonic() - sent
        return None


def answering(addresses: Collection[str], seconds: float) -> set[str]:
    """Those that return one small packet in that time."""
    heard: set[str] = set()
    payload = os.urandom(16)

    def listen(link: socket.socket, wait: float) -> None:
        while select.select([link], [], [], wait)[0]:
            data, sender = link.recvfrom(65536)
            if _is_reply(link.family == socket.AF_INET6, data, payload):
                heard.add(sender[0])
            wait = 0

    for v6 in {":" in address for address in addresses}:
        own = {address for address in addresses if (":" in address) == v6}
        with contextlib.suppress(OSError), _socket(v6) as link:
            for address in own:
                with contextlib.suppress(OSError):
                    link.sendto(_request(v6, payload), socket.MSG_DONTWAIT, (address, 0))
                # Or the replies of thousands would overflow the socket.
                listen(link, 0)
            deadline = time.monotonic() + seconds
            while not own <= heard and (left := deadline - time.monotonic()) > 0:
                listen(link, left)
    return heard.intersection(addresses)


def _socket(v6: bool) -> socket.socket:
    # Ordinary users get the datagram kind, where net.ipv4.ping_group_range allows it.
    kind = socket.SOCK_RAW if os.getuid() == 0 else socket.SOCK_DGRAM
    if v6:
        link = socket.socket(socket.AF_INET6, kind, socket.IPPROTO_ICMPV6)
        link.setsockopt(socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE)
    else:
        link = socket.socket(socket.AF_INET, kind, socket.IPPROTO_ICMP)
        link.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _PMTUDISC_PROBE)
    return link


def _request(v6: bool, payload: bytes) -> bytes:
    kind = 128 if v6 else 8
    body = bytes(4) + payload
    return struct.pack("!BBH", kind, 0, _checksum(bytes([kind, 0]) + body)) + body


def _is_reply(v6: bool, data: bytes, payload: bytes) -> bool:
    return data.endswith(payload) and data[-len(payload) - _HEADER_BYTES] == (129 if v6 else 0)


def _checksum(data: bytes) -> int:
    data += bytes(len(data) % 2)
    total: int = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return ~total & 0xFFFF
