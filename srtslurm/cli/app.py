"""The `srtslurm` command."""

import gc
import importlib
import io
import os
import sys

import typer

from srtslurm import __version__
from srtslurm.cli.options import OrderedCommand
from srtslurm.errors import UserError

# The commands of each module, in the order that --help lists them.
MODULES = {
    "recipes": ("check", "dry-run", "migrate", "resolve-override", "schema"),
    "submit": ("submit",),
    "tune": ("tune",),
    "apply": ("apply",),
    "serve": ("serve",),
    "runs": ("status", "logs", "wait", "cancel", "resume"),
    "shell": ("shell",),
    "catalog": ("list",),
    "results": ("results", "report", "compare", "trend"),
    "bench": ("bench",),
    "imports": ("import",),
    "cache": ("cache",),
    "site": ("doctor", "setup"),
}


def _version(asked: bool) -> None:
    if asked:
        print(f"srtslurm {__version__}")
        raise typer.Exit


def _options(version: bool = typer.Option(False, "--version", callback=_version, help="Show the version.")) -> None:
    """Benchmark disaggregated LLM serving on Slurm, from one YAML file.

    \b
      srtslurm dry-run sweep.yaml                     see what would run
      srtslurm submit sweep.yaml --local --simulate   try it on this machine
      srtslurm submit sweep.yaml --wait               run it on Slurm
      srtslurm results RUN                            read the figures
    """


def build(command: str = "") -> typer.Typer:
    """Loads only the module of the command that is about to run."""
    app = typer.Typer(
        name="srtslurm",
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    modules = [name for name, commands in MODULES.items() if command in commands]
    for module in modules or MODULES:
        for function in importlib.import_module(f"srtslurm.cli.{module}").COMMANDS:
            name = function.__name__.strip("_").replace("_", "-")
            if modules and name != command:  # typer takes milliseconds to prepare each
                continue
            summary = function.__doc__.partition("\n")[0].partition(". ")[0].rstrip(".")  # or the list cuts it short
            app.command(name, cls=OrderedCommand, short_help=summary)(function)
    return app


def main() -> None:
    gc.set_threshold(100_000)  # start-up and planning make many objects and few cycles
    sys.stderr = sys.stderr or io.StringIO()  # it is None after `2>&-`
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the locale
    try:
        try:
            build(*sys.argv[1:2])(prog_name="srtslurm")
        finally:
            print(end="", flush=True)  # so that a failure to write is met here
    except UserError as error:
        from srtslurm.rundir.secrets import redact

        sys.exit(redact(str(error)))
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it flushes on exit
        if isinstance(error, BrokenPipeError):  # such as `| head`
            sys.exit(1)
        sys.exit(f"{error.filename or 'srtslurm'}: error: {error.strerror or error}")
    finally:
        gc.freeze()  # or the interpreter sweeps every object as it exits
