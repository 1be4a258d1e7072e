"""Has a ClusterShell gateway run many commands, over one connection to it."""

import contextlib
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import NodeSet
from ClusterShell.Propagation import RouteResolvingError
from ClusterShell.Task import task_self, task_terminate
from ClusterShell.Topology import TopologyGraph

# It would keep a log in /tmp, and a plan writes nothing.
_GATEWAY = "CLUSTERSHELL_GW_LOG_DIR=/nonexistent python3 -B -m ClusterShell.Gateway -Bu"


@dataclass(frozen=True)
class Work:
    command: list[str]
    input: bytes
    seconds: float


@dataclass
class Done:
    # Whether the gateway told of its end. If not, `err` is the gateway's own.
    reached: bool = False
    # None if it ran out of time.
    code: int | None = None
    out: bytes = b""
    err: bytes = b""
    ended: float = 0


class _Listener(EventHandler):  # type: ignore[misc]
    def __init__(self) -> None:
        self.done = Done()

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        if sname == "stdout":
            self.done.out += msg + b"\n"
        else:
            self.done.err += msg + b"\n"

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        self.done.reached, self.done.code, self.done.ended = True, rc, time.time()

    def ev_close(self, worker: Any, timedout: bool) -> None:
        self.done.reached |= timedout


def relay(ssh: list[str], work: Sequence[Work], at_once: int) -> list[Done]:
    """`ssh` reaches the gateway. The names here stand for nothing: each command holds its own route."""
    graph = TopologyGraph()
    graph.add_route(NodeSet("here"), NodeSet("gateway"))
    graph.add_route(NodeSet("gateway"), NodeSet(f"work[0-{len(work) - 1}]"))
    task, listeners = task_self(), [_Listener() for _ in work]
    try:
        task.topology = graph.to_tree("here")
        task.set_info("ssh_path", shlex.join(["sh", "-c", shlex.join(["exec", *ssh, _GATEWAY])]))
        task.set_info("fanout", at_once)
        for number, (one, listener) in enumerate(zip(work, listeners, strict=True)):
            options = {"handler": listener, "timeout": one.seconds, "stderr": True, "tree": True, "remote": False}
            worker = task.shell(shlex.join(one.command).replace("%", "%%"), nodes=f"work{number}", **options)
            worker.write(one.input)
            worker.set_write_eof()
        with contextlib.suppress(RouteResolvingError):
            task.resume()
    finally:
        task_terminate()
    return [listener.done for listener in listeners]
