"""Runs a Python program with PyTorch's attention sent to FlashCore."""

import argparse
import os
import runpy
import sys
from contextlib import ExitStack

from . import explain, install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m flashcore", description=__doc__, allow_abbrev=False)
    parser.add_argument("--explain", action="store_true", help="at the end, print which kernels ran and what did not")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="a program and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("expected a script")
    program = options.command[0]
    if not options.is_module and not os.path.exists(program):
        parser.error(f"cannot open {program!r}: there is no such file")

    sys.argv = options.command
    # It stays on for threads that outlive the script's last line.
    install()
    with ExitStack() as stack:
        if options.explain:
            lines = stack.enter_context(explain())
            stack.callback(lambda: print(*lines or ["no attention was called"], sep="\n", file=sys.stderr))
        if options.is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            _run_script(program)


def _run_script(path: str) -> None:
    # Python puts a script's folder where `-m` has put the working directory.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    main()
