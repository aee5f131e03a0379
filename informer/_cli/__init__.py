"""The command `informer`. A command's module is imported only to run it, so that `--help` is quick."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from informer._cli import terminal
from informer._cli.arguments import parse
from informer._model.errors import InformerError

# What a shell reports for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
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
    """Python would try it again on its way out, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
