"""The commands that read results: results, report and compare."""

import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from srtslurm.errors import UserError
from srtslurm.text import counted

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Run directories, or other tools' results.")]
Format = Literal["table", "csv", "json", "parquet", "inferencex"]
CompareFormat = Literal["table", "markdown", "json"]


@contextmanager
def _naming_bad_files() -> Iterator[None]:
    """Print each unreadable file once, and end with status 1 if there was any."""
    from srtslurm.results import ResultsWarning

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResultsWarning)
        try:
            yield
        finally:
            for message in dict.fromkeys(str(each.message) for each in caught):
                print(message, file=sys.stderr)
    if any(each.category is ResultsWarning for each in caught):
        raise typer.Exit(1)


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def _emit(data: bytes, output: Path | None) -> None:
    from srtslurm.rundir.files import publish

    if output is None:
        sys.stdout.buffer.write(data)
        return
    try:
        if output.exists() and not output.is_file():  # a device or a pipe, which a rename would replace
            output.write_bytes(data)
        else:
            publish(output.resolve(), data)
    except OSError as error:
        raise UserError(f"{output}: {error.strerror}; give --output a file that you can write") from None


def results(
    paths: Paths,
    format: Annotated[Format, typer.Option("--format", "-f", help="How to print the rows.")] = "table",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write here rather than print.")] = None,
) -> None:
    """Print every measurement, with failures' causes, balance advice and GPU-hours.

    Exits 1 if a point failed or a file could not be read.

    \b
      srtslurm results outputs/my-run
      srtslurm results outputs/my-run --format csv > sweep.csv
    """
    from srtslurm.cli.results_text import results_text
    from srtslurm.report import words
    from srtslurm.results import export, load_results
    from srtslurm.results.load import records

    if format == "parquet" and output is None and sys.stdout.isatty():
        raise typer.BadParameter("Parquet is not text; add --output FILE", param_hint="--format")
    with _naming_bad_files():
        frame = load_results(paths)
        rows = records(frame)
        if format == "table":
            data = f"{results_text(frame, _width())}\n".encode()
        elif format == "inferencex":
            kept = export.inferencex_records(frame)
            if left_out := len(rows) - len(kept):
                print(
                    f"left out {counted(left_out, 'row')}: invalid, no GPU count, or another workload",
                    file=sys.stderr,
                )
            data = export.to_json(kept)
        elif format == "json":
            data = export.to_json(rows)
        else:
            data = export.to_csv(frame) if format == "csv" else export.to_parquet(frame)
        _emit(data, output)
    if words.failures(rows):
        raise typer.Exit(1)


def report(
    paths: Paths,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write one HTML page that opens offline. Several runs overlay.

    \b
      srtslurm report outputs/my-run
      srtslurm report outputs/monday outputs/tuesday --output review.html
    """
    from srtslurm.report.page import render
    from srtslurm.results import load_results

    with _naming_bad_files():
        _emit(render(load_results(paths)).encode(), output)
        print(output)


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < float("inf"):
        raise typer.BadParameter(f"{text} is not a percentage; give one such as 5 or 2.5%")
    return percent / 100


def compare(
    baseline: Annotated[Path, typer.Argument(help="The run to hold the other against.")],
    candidate: Annotated[Path, typer.Argument(help="The run to judge.")],
    threshold: Annotated[str, typer.Option(metavar="PERCENT", help="How much worse is a regression.")] = "5",
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=PERCENT]", help="Judge these, not throughput, TPOT and TTFT.")
    ] = None,
    format: Annotated[CompareFormat, typer.Option("--format", "-f", help="How to print it.")] = "table",
) -> None:
    """Hold one run against another. Exits 1 on a regression, or on a measurement that went missing.

    \b
      srtslurm compare outputs/release outputs/nightly --format markdown
      srtslurm compare A B --threshold 3 --metric tput_per_gpu --metric p99_ttft_ms=20
    """
    import srtslurm.results
    from srtslurm.cli.comparison_text import comparison_markdown, comparison_text
    from srtslurm.results.export import to_json
    from srtslurm.results.load import records

    chosen = {name: _share(own or threshold) for name, _, own in (text.partition("=") for text in metric or ())}
    with _naming_bad_files():
        found = srtslurm.results.compare(baseline, candidate, _share(threshold), chosen)
        if format == "json":
            tables = {
                name: records(getattr(found, name)) for name in ("changes", "differences", "missing", "unmatched")
            }
            _emit(to_json({"passed": found.passed, "simulated": found.simulated, **tables}), None)
        elif format == "markdown":
            print(comparison_markdown(found))
        else:
            print(comparison_text(found, _width()))
    if not found.passed:
        raise typer.Exit(1)


COMMANDS = [results, report, compare]
