"""The `scalemul` command. It parses arguments; the work is in `_tools`."""

import argparse
import os
import sys
from collections.abc import Sequence

from scalemul._cli import bench, explain, generate, kernels, quantize, support, tune, verify
from scalemul._errors import ScalemulError
from scalemul._tools.versions import package_version

INTERRUPTED, PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        code = arguments.run(arguments)
        sys.stdout.flush()
    except ScalemulError as error:
        print("scalemul: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python's last flush would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scalemul",
        description="Low-precision matrix products for PyTorch.",
        epilog="`scalemul COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"scalemul {package_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (generate, quantize, bench, verify, tune, explain, support, kernels):
        command.add_to(commands)
    return parser
