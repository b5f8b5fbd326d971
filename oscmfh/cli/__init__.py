"""The command line: one thin module for each command, and the only package that prints or exits.

Commands import the library inside their functions, so that `--help` starts quickly.
"""

import gc
import io
import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

from oscmfh import __version__
from oscmfh.utils.errors import InputError
from oscmfh.utils.escaping import replace_control_characters
from oscmfh.utils.shutdown import skip_final_collection_at_exit, unwrap_interrupt

# Each is the function `command` of the module with its name.
_COMMANDS = [
    "run",
    "report",
    "tables",
    "published",
    "score",
    "codes",
    "export",
    "check",
    "inspect",
    "embed",
    "data",
    "methods",
    "configs",
    "index",
]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"oscmfh.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with unwrap_interrupt():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently when a reader such as `head` closes the pipe.
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except (InputError, OSError) as error:
            if ctx.meta.get("debug"):  # `run --debug` shows the traceback.
                raise
            click.echo("\n".join(map(replace_control_characters, f"Error: {error}".split("\n"))), err=True)
            ctx.exit(2)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(replace_control_characters(record.getMessage()), file=sys.stderr)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="oscmfh")
def main() -> None:
    """Online cross-modal hashing: run experiments, score codes, and keep a searchable index."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A pipe on Windows has no → or λ otherwise.
    # The default allocator of pyarrow, which pandas imports, reserves 1 GB, and `ulimit -d` counts that.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Imports allocate millions of objects, and collecting them takes a fifth of a short command.
    gc.set_threshold(100_000)
    skip_final_collection_at_exit()
    log = logging.getLogger("oscmfh")
    log.setLevel(logging.INFO)
    log.handlers = [_StderrHandler()]
