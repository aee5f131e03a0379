"""The command `informer`.

`arguments` parses the flags. Each command is a module of the same name with a function `run(options)`. That
module is imported only when its command runs, so that `--help` is quick.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from informer._cli import terminal
from informer._cli.arguments import parse
from informer._model.errors import InformerError

# A shell reports these exit statuses for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the process's exit status."""
    try:
        terminal.prepare()
        try:
            options = parse(argv)
            status: int = import_module(f"informer._cli.{options.command}").run(options)
            return status
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten_output()
        return _PIPE_CLOSED
    except (InformerError, ValueError, OSError) as error:
        _drop_unwritten_output()
        terminal.tell(f"error: {error}")
        return 1


def _drop_unwritten_output() -> None:
    """Flush standard output. If that fails, send the rest to /dev/null.

    Otherwise Python would try to flush again on exit, and print an error.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
