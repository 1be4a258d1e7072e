"""Programs that start one process for each GPU themselves, and how each learns where ranks meet."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_PYTHON = re.compile(r"python[\d.t]*")
# They run the command that follows their own arguments.
_WRAPPERS = re.compile(
    r"env|exec|time|timeout|nice|nohup|stdbuf|numactl|taskset|nsys|uv|poetry|pixi|pdm|hatch|"
    r"pipenv|conda|mamba|micromamba|if|then|else|do|[{!]|\w+=.*"
)
# Of theirs, with a value that may be a launcher's name.
_VALUE_FLAGS = ("--with", "--extra", "--group", "--name", "-n", "-e", "--python", "-p", "-o")
_SHELLS = ("sh", "bash", "dash", "zsh")
_SCRIPT_BYTES = 2**18
_DEEPEST = 3
_ONE_HOST = re.compile(
    r"--standalone|--nnodes[= ]1(?![\d:])|--(rdzv[-_]endpoint|master[-_]addr)[= ](localhost|127\.)"
)


class Launcher(NamedTuple):
    name: str
    # Where in the command its own flags begin. None if it is in a script of the shell.
    position: int | None
    # Its arguments.
    words: Sequence[str] = ()


def _direct(command: Sequence[str], start: int) -> Launcher | None:
    def at(name: str, position: int) -> Launcher:
        return Launcher(name, position, command[position:])

    program, second = [os.path.basename(command[start]), *command[start + 1 :], ""][:2]
    if _PYTHON.fullmatch(program):
        index = start + 1
        while index < len(command) and command[index].startswith("-"):
            flag = command[index]
            if module := re.fullmatch(r"-[a-bd-ln-zA-VYZ]*m(.*)", flag):
                index += 1 if module[1] else 2
                name = _MODULES.get(module[1] or "".join(command[index - 1 : index]))
                return at(name, index) if name else None
            if flag == "-c":
                return None
            index += 2 if flag in ("-X", "-W") else 1
        return None
    if program in ("torchrun", "deepspeed"):
        return at(program, start + 1)
    if (program, second) == ("accelerate", "launch"):
        return at(program, start + 2)
    # Its model has to follow `serve` at once.
    return at(program, len(command)) if (program, second) == ("vllm", "serve") else None


def is_running(words: Sequence[str]) -> str | None:
    """The name of the launcher that a process with this command line is."""
    if not words:
        return None
    # The kernel puts the interpreter before a script.
    scripts = [i for i, word in enumerate(words[1:3], 1) if "/" in word][:1]
    starts = [0, *(scripts if _PYTHON.fullmatch(os.path.basename(words[0])) else [])]
    return next((found.name for start in starts if (found := _direct(words, start))), None)


def _script(command: Sequence[str]) -> str:
    """The text that a shell would run for it."""
    is_shell = os.path.basename(command[0]) in _SHELLS
    path = command[0] if "/" in command[0] else shutil.which(command[0]) or ""
    if is_shell:
        words = [
            word
            for before, word in zip(command, command[1:])
            if not word.startswith("-") and not re.fullmatch(r"-\w*o", before)
        ]
        if words and any(
            re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in command[: command.index(words[0])]
        ):
            return words[0]
        path = "".join(words[:1])
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                text = file.read(_SCRIPT_BYTES).decode("utf-8-sig", "replace")
            return text if is_shell or re.match(r"#!.*\b(ba|da|z)?sh\b", text) else ""
    return ""


def _commands(script: str) -> Iterator[list[str]]:
    for line in re.sub(r"\\\r?\n", " ", script).splitlines():
        lexer = shlex.shlex(re.sub(r"(?<!\S)#.*", "", line), posix=True, punctuation_chars=";&|()")
        lexer.whitespace_split = True
        lexer.commenters = ""
        words: list[str] = []
        # A quote may go on in the next line.
        with contextlib.suppress(ValueError):
            for word in lexer:
                if word.strip(";&|()") or not word:
                    words.append(word)
                elif words:
                    yield words
                    words = []
        if words:
            yield words


def find(command: Sequence[str], depth: int = 0) -> Launcher | None:
    """Also behind `uv run` and its like, and in a script of the shell."""
    is_wrapped = bool(
        _WRAPPERS.fullmatch(command[0]) or _WRAPPERS.fullmatch(os.path.basename(command[0]))
    )
    for start, word in enumerate(command if is_wrapped else command[:1]):
        if start and command[start - 1] in _VALUE_FLAGS:
            continue
        if found := _direct(command, start):
            return found
        program = os.path.basename(word)
        if "=" not in word and (_PYTHON.fullmatch(program) or program.endswith(".py")):
            return None
        is_script = program in _SHELLS or program.endswith(".sh") or not is_wrapped
        if is_script and depth < _DEEPEST:
            inner = (find(words, depth + 1) for words in _commands(_script(command[start:])))
            return next((one._replace(position=None) for one in inner if one), None)
    return None


def keeps_to_one_host(launcher: Launcher) -> str | None:
    """What makes it do so."""
    script = next((i for i, word in enumerate(launcher.words) if word.endswith(".py")), None)
    own = " ".join(launcher.words[:script])
    if launcher.name == "torchrun":
        flag = _ONE_HOST.search(own)
        return f"torchrun has {flag[0].rstrip('.')}" if flag else None
    if launcher.position is None and not re.search(r"--(machine|node)[-_]rank|--config", own):
        return f"{launcher.name} is inside a script, where it cannot be told of the other hosts"
    return None


def rendezvous(
    launcher: Launcher, command: Sequence[str], nodes: int, gpus: int
) -> tuple[list[str], list[str]]:
    """Lines of bash to run first, and flags to insert. A flag that the user gave is not repeated."""
    processes = gpus or 1
    lines: list[str] = []
    flags: dict[str, object] = {}
    if launcher.name == "torchrun":
        # It takes these as the defaults of its flags.
        lines = [
            f"export PET_NNODES={nodes} PET_NPROC_PER_NODE={processes} PET_NODE_RANK=$NODE_RANK",
            "export PET_MASTER_ADDR=$MASTER_ADDR PET_MASTER_PORT=$MASTER_PORT",
        ]
    elif launcher.position is None:
        pass
    elif launcher.name == "accelerate":
        flags = {"--num_machines": nodes, "--num_processes": nodes * processes}
        flags |= {"--machine_rank": "$NODE_RANK", "--main_process_ip": "$MASTER_ADDR"}
        flags |= {"--main_process_port": "$MASTER_PORT"}
    elif launcher.name == "deepspeed":
        flags = {"--master_addr": "$MASTER_ADDR", "--master_port": "$MASTER_PORT"}
        if nodes > 1:
            # With --no_ssh the names in the file only count the hosts.
            lines = [
                f"hostfile=$(mktemp); seq -f 'host%g slots={processes}' {nodes} > \"$hostfile\""
            ]
            flags |= {"--hostfile": '"$hostfile"', "--node_rank": "$NODE_RANK", "--no_ssh": None}
    elif nodes > 1:
        lines = ['headless=; [ "$NODE_RANK" = 0 ] || headless=--headless']
        flags = {"--nnodes": nodes, "--node-rank": "$NODE_RANK", "--master-addr": "$MASTER_ADDR"}
        flags |= {"--master-port": "$MASTER_PORT", "$headless": None}
    given = {word.partition("=")[0].replace("-", "_") for word in command}
    kept = {flag: value for flag, value in flags.items() if flag.replace("-", "_") not in given}
    return lines, [flag if value is None else f"{flag}={value}" for flag, value in kept.items()]
