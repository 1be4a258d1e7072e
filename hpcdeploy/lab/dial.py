"""An SSH ProxyCommand that hands ssh a connection made from the lab's switch. It runs as a script,
alone.

Usage: dial.py CGROUP_PROCS_FILE ADDRESS PORT
"""

import ctypes
import socket
import sys

_CLONE_NEWNET = 0x40000000


def dial(members: str, address: str, port: str) -> None:
    with open(members) as listing:
        pids = listing.read().split()
    if not pids:
        sys.exit("the lab is not running")
    with open(f"/proc/{pids[0]}/ns/net") as namespace:
        # Without this the connection would go to the real network, so a failure ends it.
        if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET):
            sys.exit("cannot enter the lab's network")
    connection = socket.create_connection((address, int(port)), timeout=10)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    socket.send_fds(socket.socket(fileno=sys.stdout.fileno()), [b"\0"], [connection.fileno()])


if __name__ == "__main__":
    try:
        dial(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"no connection through the lab's switch: {error.strerror or error}")
