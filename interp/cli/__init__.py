"""The `interp` command. Each subcommand is a thin call of the API.

Nothing here imports PyTorch, so `interp --help` is quick: `interp.evaluate` and the rest are
imported when a command first uses them.
"""

import sys

import typer

from interp.cli.commands import attack, evaluate, report, train, verify
from interp.cli.graph_search import ask
from interp.errors import InterpError

app = typer.Typer(
    help="Explain small algorithmic models, and find where they break.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (report, train, evaluate, attack, verify, ask):
    app.command()(command)


def main() -> None:
    """Run a command. An error that the package raises on purpose is one line, with no traceback."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except InterpError as error:
        sys.exit(f"Error: {error}")
