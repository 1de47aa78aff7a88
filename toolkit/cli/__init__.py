"""The `edgekit` command. Text goes to standard output, and progress and figures to standard error."""

import logging
import signal
import sys

import typer

from edgekit.cli.bench import bench
from edgekit.cli.export import export
from edgekit.cli.inspect import inspect
from edgekit.cli.profile import profile
from edgekit.cli.run import run
from edgekit.errors import EdgekitError

app = typer.Typer(
    help="Export a language model and decode it speculatively, without changing its text.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (run, export, bench, profile, inspect):
    app.command()(command)


def main() -> None:
    log = logging.getLogger("edgekit")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that an export cleans up
    try:
        app(prog_name="edgekit")
    except EdgekitError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: The machine ran out of memory. Use a smaller model or a smaller context.")
