"""What a Python stack says of a rank: whose line it is at, and what kind of thing it does there."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str


# The innermost frame comes first.
Stack = Sequence[Frame]
# Gives the text of a source file, or none.
Sources = Callable[[str], str]
# `collective` waits for other ranks. `device` may do so too, or wait for its own GPU. `polling`
# waits for something else, and wakes now and then to look.
Doing = Literal["collective", "device", "polling", "other"]

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d[\d.t]*/|^<(?!string>)")
_COLLECTIVE = re.compile(
    r"/(torch/distributed/(distributed_c10d|c10d_logger|rendezvous|_functional_collectives)"
    r"|deepspeed/comm/\w+|horovod/\w+/mpi_ops|jax/experimental/multihost_utils)\.py$"
)
_DEVICE = re.compile(
    r"/(torch/(autograd/(graph|__init__)|cuda/(__init__|streams)|nn/parallel/distributed"
    r"|amp/grad_scaler|distributed/fsdp/[\w/]+)|tensorflow/python/eager/execute)\.py$"
)
# Calls that have no frame of their own.
_COLLECTIVE_CALL = re.compile(
    r"(?i)\.(barrier|all_?reduce|all_?gather|bcast|alltoall|reduce_scatter)\(|"
    r"\b(work|handle|request|req)\w*\.wait\("
)
_DEVICE_CALL = re.compile(r"\.(item|cpu|tolist|numpy|synchronize|block_until_ready)\(")
_POLLING = re.compile(
    r"/(threading|queue|selectors|multiprocessing/(queues|connection)|filelock/\w+)\.py$"
)
_LOADER = "/torch/utils/data/dataloader.py"
_LONG_WORK = re.compile(r"(?i)save|checkpoint|ckpt|compil|eval|validat|fsync")
_LONG_LIBRARY = re.compile(
    r"/torch/(serialization|distributed/checkpoint/|_inductor/(compile_fx|async_compile)"
    r"|utils/cpp_extension)|/(safetensors|triton/compiler|orbax)/|/jax/_src/compiler"
)
_CLOCK = re.compile(r"\b(time|monotonic|perf_counter|now)\(")


def is_own(frame: Frame) -> bool:
    return not _LIBRARY.search(frame.file)


def own_frame(stack: Stack) -> Frame:
    """The innermost in the user's code, if there is any."""
    return next(filter(is_own, stack), stack[0])


def source_line(frame: Frame, sources: Sources) -> str:
    return "".join(sources(frame.file).split("\n")[frame.line - 1 : frame.line]).strip()


def loads_data(stack: Stack) -> bool:
    return any(frame.file.endswith(_LOADER) for frame in stack)


def doing(stack: Stack, sources: Sources) -> Doing:
    top = stack[0]
    line = source_line(top, sources)
    if _COLLECTIVE.search(top.file) or _COLLECTIVE_CALL.search(line):
        return "collective"
    if _DEVICE.search(top.file) or _DEVICE_CALL.search(line):
        return "device"
    if _POLLING.search(top.file) or top.file.endswith(_LOADER) or _idle_loop(stack, sources):
        return "polling"
    return "other"


def settled(stack: Stack, sources: Sources) -> tuple[Frame, ...]:
    """The same for all stacks of one wait."""
    if loop := _idle_loop(stack, sources):
        start = stack.index(own := own_frame(stack))
        return (own._replace(line=loop), *stack[start + 1 :])
    return tuple(stack)


def spins_idly(stack: Stack, sources: Sources) -> bool:
    return bool(_idle_loop(stack, sources))


def is_long_work(stack: Stack, sources: Sources) -> bool:
    """By its names: a checkpoint, a compile or an evaluation, which may wait long for a disk."""
    own = [frame for frame in stack if is_own(frame)]
    names = [*(frame.function for frame in own), *(source_line(one, sources) for one in own[:1])]
    return any(map(_LONG_WORK.search, names)) or any(
        _LONG_LIBRARY.search(frame.file) for frame in stack
    )


def _idle_loop(stack: Stack, sources: Sources) -> int | None:
    frame = own_frame(stack)
    loops = _idle_loops(sources(frame.file)) if is_own(frame) else ()
    return next((first for first, last in loops if first <= frame.line <= last), None)


@lru_cache(maxsize=64)
def _idle_loops(source: str) -> tuple[tuple[int, int], ...]:
    """The first and last line of each `while` that only sleeps or spins, and has no deadline."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return tuple(
            (node.lineno, node.end_lineno or node.lineno)
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.While)
            and all(map(_is_idle, node.body))
            and not _CLOCK.search(ast.unparse(node.test))
            and not any(isinstance(one, ast.NamedExpr) for one in ast.walk(node.test))
        )
    return ()


def _is_idle(statement: ast.stmt) -> bool:
    return bool(
        re.fullmatch(r"pass|continue|\.\.\.|([\w.]+\.)?sleep\(.*\)", ast.unparse(statement))
    )
