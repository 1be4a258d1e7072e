"""Has a ClusterShell gateway run many commands, over one connection to it."""

import contextlib
import shlex
import time
from collections.abc import Callable, Sequence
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
    def __init__(self, done: Done, start_next: Callable[[], None]) -> None:
        self.done, self._start_next = done, start_next

    def ev_written(self, worker: Any, node: str, sname: str, size: int) -> None:
        self._start_next()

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
    """`ssh` reaches the gateway.

    The names here stand for nothing: each command holds its own route.
    """
    graph = TopologyGraph()
    graph.add_route(NodeSet("here"), NodeSet("gateway"))
    graph.add_route(NodeSet("gateway"), NodeSet(f"work[0-{len(work) - 1}]"))
    task, results = task_self(), list[Done]()

    def start_next() -> None:
        # A gateway gives all input to its newest command, so each starts once the one before has
        # had its own.
        if len(results) == len(work):
            return
        one, name, done = work[len(results)], f"work{len(results)}", Done()
        results.append(done)
        # It outlives its input, which the gateway would otherwise write to a closed pipe.
        command = f"{shlex.join(one.command)}; code=$?; cat >/dev/null; exit $code".replace(
            "%", "%%"
        )
        options = {"timeout": one.seconds, "stderr": True, "tree": True, "remote": False}
        worker = task.shell(command, nodes=name, handler=_Listener(done, start_next), **options)
        worker.write(one.input)
        worker.set_write_eof()

    try:
        task.topology = graph.to_tree("here")
        task.set_info("ssh_path", shlex.join(["sh", "-c", shlex.join(["exec", *ssh, _GATEWAY])]))
        task.set_info("fanout", at_once)
        start_next()
        with contextlib.suppress(RouteResolvingError):
            task.resume()
    finally:
        task_terminate()
    # What never started shares the fate of the last that did.
    return results + [Done(err=results[-1].err)] * (len(work) - len(results))
