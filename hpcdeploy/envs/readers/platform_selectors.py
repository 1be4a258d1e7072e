"""The selectors of an environment.yml, as in `pywin32  # [win]` and `sel(linux): zlib`."""

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple


class _Platform(NamedTuple):
    # The selectors that hold on it.
    words: str
    # What pip calls it.
    system: str
    machine: str


_PLATFORMS = {
    "linux-64": _Platform("unix linux linux64 x86 x86_64", "linux", "x86_64"),
    "linux-aarch64": _Platform("unix linux aarch64", "linux", "aarch64"),
    "linux-ppc64le": _Platform("unix linux ppc64le", "linux", "ppc64le"),
    "osx-64": _Platform("unix osx osx64 x86 x86_64", "darwin", "x86_64"),
    "osx-arm64": _Platform("unix osx arm64", "darwin", "arm64"),
    "win-64": _Platform("win win64 x86 x86_64", "win32", "AMD64"),
}
_WORDS = {word for platform in _PLATFORMS.values() for word in platform.words.split()}
_WORDS |= {"linux32", "win32", "armv6l", "armv7l", "s390x"}
_LONGEST = 200


def in_comment(line: str) -> str | None:
    """The selector on a list item's line. Other brackets, as in `# for jax[cuda]`, are none."""
    comment = re.match(r"\s*-\s(?:.*?\s)?#(.*)", line)
    if not comment:
        return None
    for bracket in re.finditer(r"(?:^|(?<=[\s#]))\[([^\[\]]+)\]", comment[1]):
        words = re.findall(r"\w+", bracket[1].lower())
        if any(word in _WORDS or re.fullmatch(r"py[0-9]*k?", word) for word in words):
            return bracket[1].strip()
    return None


def in_key(key: str) -> str | None:
    """The selector of micromamba's `sel(linux):`."""
    match = re.fullmatch(r"sel\((.*)\)", key)
    return match[1].strip() if match else None


def select(selector: str, platforms: Iterable[str]) -> tuple[str, ...]:
    """The platforms on which it holds. Raises ValueError if it tests anything but the platform."""
    if len(selector) > _LONGEST:
        raise ValueError(selector)
    try:
        test = ast.parse(selector, mode="eval").body
    except SyntaxError:
        raise ValueError(selector) from None
    return tuple(name for name in platforms if _holds(test, _PLATFORMS[name].words.split()))


def _holds(test: ast.expr, words: list[str]) -> bool:
    match test:
        case ast.Name(id=word) if word in _WORDS:
            return word in words
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return not _holds(operand, words)
        case ast.BoolOp(op=ast.And(), values=parts):
            return all(_holds(part, words) for part in parts)
        case ast.BoolOp(op=ast.Or(), values=parts):
            return any(_holds(part, words) for part in parts)
    raise ValueError(ast.unparse(test))


def pip_marker(platforms: Iterable[str]) -> str:
    """The marker that keeps a pip requirement to these platforms."""
    return " or ".join(
        f'(sys_platform == "{platform.system}" and platform_machine == "{platform.machine}")'
        for platform in (_PLATFORMS[name] for name in platforms)
    )
