"""Gives modules bytecode that is valid whatever the files' times.

An image cannot cache any later. The argument is the folder that stands for /, or is empty.
"""

import importlib.util
import itertools
import os
import pathlib
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

# Python compares the hash with the source, or it would ignore a module that is patched later.
BY_HASH = importlib.util.MAGIC_NUMBER + b"\3\0\0\0"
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
    # A new file, since the old one is linked to the package's. A compiler may be reading it.
    new = cached.with_suffix(".new")
    new.write_bytes(BY_HASH + importlib.util.source_hash(source) + code[16:])
    new.replace(cached)
    return True


def compile_batch(modules):
    command = [
        sys.executable,
        "-sB",
        "-Wignore",
        "-m",
        "compileall",
        "-qqf",
        "--invalidation-mode=checked-hash",
    ]
    done = subprocess.run([*command, *modules], stderr=subprocess.PIPE, errors="replace")
    # Status 1 is also for syntax errors, which packages' test data and templates have.
    if done.returncode not in (0, 1) or (done.returncode and "Traceback" in done.stderr):
        sys.exit(f"the bytecode compiler failed with status {done.returncode}: {done.stderr}")


found = pathlib.Path(sys.argv[1] + sysconfig.get_path("stdlib")).rglob("*.py")
# The standard library first, so that each compiler starts from the same bytecode.
found = sorted(found, key=lambda module: ("site-packages" in module.parts, module.parts))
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
