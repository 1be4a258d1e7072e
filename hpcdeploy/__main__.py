"""The `hpcdeploy` command."""

import gc
import os
import sys


def main() -> None:
    # Both only shorten start-up: imports make no garbage, and looking for plugins reads every
    # installed package.
    gc.disable()
    # A job would inherit the variable, and its commands have no use for it.
    if {"submit", "sweep"}.isdisjoint(sys.argv):
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    from hpcdeploy.cli.app import run

    gc.freeze()
    gc.enable()
    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


if __name__ == "__main__":
    main()
