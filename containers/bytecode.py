"""Gives modules bytecode that is valid whatever the files' times.

An image cannot cache any later.
"""

import importlib.util
import itertools
import os
import pathlib
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

UNCHECKED = importlib.util.MAGIC_NUMBER + b"\1\0\0\0"
BY_TIME = importlib.util.MAGIC_NUMBER + b"\0\0\0\0"
# Bytecode depends a little on what its process compiled before, so the batches must not depend on
# the number of CPUs.
BATCH = 250


def adopt(module):
    """Keep the package's own bytecode, unless the install changed the source.

    That saves most of the compiling.
    """
    cached = pathlib.Path(importlib.util.cache_from_source(module))
    if not cached.is_file():
        return False
    code, source = cached.read_bytes(), module.read_bytes()
    if code[:8] != BY_TIME or int.from_bytes(code[12:16], "little") != len(source):
        return False
    cached.unlink()
    cached.write_bytes(UNCHECKED + importlib.util.source_hash(source) + code[16:])
    return True


def compile_batch(modules):
    command = [
        sys.executable,
        "-sB",
        "-Wignore",
        "-m",
        "compileall",
        "-qqf",
        "--invalidation-mode=unchecked-hash",
    ]
    # Status 1 is for syntax errors, which packages' test data and templates have.
    if subprocess.run([*command, *modules]).returncode not in (0, 1):
        sys.exit("the bytecode compiler was killed")


found = sorted(pathlib.Path(sysconfig.get_path("stdlib")).rglob("*.py"))
# Packages' own test suites are much of the work, and no job imports them.
left = (
    module
    for module in found
    if module.is_file() and not adopt(module) and "tests" not in module.parts
)
# Each batch starts as soon as it is full.
batches = iter(lambda: list(itertools.islice(left, BATCH)), [])
with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
    list(pool.map(compile_batch, batches))
