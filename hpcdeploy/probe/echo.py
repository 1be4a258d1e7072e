"""Finds the largest don't-fragment packet that reaches another host. It needs no ping program."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct
import time
from dataclasses import dataclass

from hpcdeploy.probe.question import Question

_SMALL = 128
_TRIES = 3
# From <linux/in.h> and <linux/in6.h>. PROBE forbids fragments and ignores the path MTU that the kernel has learnt.
_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE = 10, 23, 3


@dataclass(frozen=True)
class LargestEcho(Question[int]):
    """The size of the largest IP packet, up to `size`, that is echoed; 0 if even a small one is lost."""

    address: str
    size: int

    def time_limit(self) -> float:
        return 60.0

    def answer(self) -> int:
        with self._socket() as link:
            if not self._echoes(link, _SMALL, wait=1.0):
                return 0
            if self._echoes(link, self.size, wait=0.7):
                return self.size
            passes, lost = _SMALL, self.size
            while lost - passes > 1:
                middle = (passes + lost) // 2
                passes, lost = (middle, lost) if self._echoes(link, middle, wait=0.1) else (passes, middle)
            return passes

    @property
    def _v6(self) -> bool:
        return ":" in self.address

    def _socket(self) -> socket.socket:
        # Ordinary users get the datagram kind, where net.ipv4.ping_group_range allows it.
        kind = socket.SOCK_RAW if os.getuid() == 0 else socket.SOCK_DGRAM
        if self._v6:
            link = socket.socket(socket.AF_INET6, kind, socket.IPPROTO_ICMPV6)
            link.setsockopt(socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE)
        else:
            link = socket.socket(socket.AF_INET, kind, socket.IPPROTO_ICMP)
            link.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _PMTUDISC_PROBE)
        return link

    def _echoes(self, link: socket.socket, size: int, wait: float) -> bool:
        request, reply, headers = (128, 129, 48) if self._v6 else (8, 0, 28)
        payload = os.urandom(size - headers)
        body = bytes(4) + payload
        packet = struct.pack("!BBH", request, 0, _checksum(bytes([request, 0]) + body)) + body
        for _ in range(_TRIES):
            try:
                link.sendto(packet, (self.address, 0))
            except OSError as error:
                if error.errno in (errno.EMSGSIZE, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOBUFS):
                    return False
                raise
            deadline = time.monotonic() + wait
            with contextlib.suppress(socket.timeout):
                while (left := deadline - time.monotonic()) > 0:
                    link.settimeout(left)
                    data = link.recv(65536)
                    if data.endswith(payload) and data[-len(packet)] == reply:
                        return True
        return False


def _checksum(data: bytes) -> int:
    data += bytes(len(data) % 2)
    total: int = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return ~total & 0xFFFF
