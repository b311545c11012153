"""The commands that read results: results, report, compare and trend."""

import math
import os
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from srtslurm.cli.terminal import print_message
from srtslurm.errors import UserError
from srtslurm.text import counted, inert

if TYPE_CHECKING:  # --help must not wait for it
    import pandas as pd

Format = Literal["table", "csv", "json", "parquet", "inferencex"]
Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Run directories, or other tools' results.")]
Threshold = Annotated[str, typer.Option(metavar="PERCENT", help="How much worse is a regression.")]
Metrics = Annotated[
    list[str] | None, typer.Option(metavar="NAME[=PERCENT]", help="Judge these, not throughput, TPOT and TTFT.")
]
VerdictFormat = Annotated[Literal["table", "markdown", "json"], typer.Option("--format", "-f", help="How to print it.")]
Replaced = Annotated[bool, typer.Option("--replaced", help="Add the measurements that a later --extend replaced.")]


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
                print_message(inert(message))
    if any(each.category is ResultsWarning for each in caught):
        raise typer.Exit(1)


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def _emit(chunks: Iterable[bytes], output: Path | None) -> None:
    if output is None:
        sys.stdout.buffer.writelines(chunks)
        return
    try:
        if output.exists() and not output.is_file():  # a device or a pipe, which a rename would replace
            with output.open("wb") as file:
                file.writelines(chunks)
        else:
            _replace(output.resolve(), chunks)
    except OSError as error:
        raise UserError(f"{output}: {error.strerror}; give --output a file that you can write") from None


def _replace(path: Path, chunks: Iterable[bytes]) -> None:
    """Write, then rename, so that a full disk never leaves half an export under the real name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(chunks)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def results(
    paths: Paths,
    format: Annotated[Format, typer.Option("--format", "-f", help="How to print the rows.")] = "table",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write here rather than print.")] = None,
    pareto: Annotated[bool, typer.Option("--pareto", help="Only the rows on each workload's frontier.")] = False,
    best: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC=LIMIT", help="Only each workload's highest throughput within these limits."),
    ] = None,
    replaced: Replaced = False,
) -> None:
    """Print every measurement, with failures' causes, balance advice and GPU-hours.

    Exits 1 if a point failed, a file could not be read, or nothing is within the limits.

    \b
      srtslurm results outputs/my-run
      srtslurm results outputs/my-run --format csv > sweep.csv
      srtslurm results outputs/* --best p99_ttft_ms=2000 --best interactivity=50
    """
    from srtslurm.cli.results_text import results_text, winners_text
    from srtslurm.report import words
    from srtslurm.results.files import Scope
    from srtslurm.results.load import read_frame
    from srtslurm.results.select import winners

    if format == "parquet" and output is None and sys.stdout.isatty():
        raise typer.BadParameter("Parquet is not text; add --output FILE", param_hint="--format")
    limits = dict(map(_limit, best or ()))
    choosing = pareto or bool(limits)
    with _naming_bad_files():
        frame = read_frame(paths, Scope(replaced, brief=format == "table" and not choosing))
        failed = words.failures(frame)
        if choosing:
            frame = winners(frame, limits, frontier=pareto)
        if format != "table":
            _emit(_exported(frame, format), output)
        elif not choosing:
            _emit([results_text(frame, _width()).encode(), b"\n"], output)
        elif not frame.empty:
            _emit([winners_text(frame, _heading(limits, pareto), _width()).encode(), b"\n"], output)
    if choosing and failed:
        print_message(f"{counted(len(failed), 'failure')} left out; `srtslurm results` alone gives the causes")
    if frame.empty:
        print_message("no valid measurement is within those limits" if limits else "no valid measurement to rank")
    if failed or frame.empty:
        raise typer.Exit(1)


def _limit(text: str) -> tuple[str, float]:
    metric, _, given = text.partition("=")
    try:
        limit = float(given)
    except ValueError:
        limit = math.nan
    if math.isnan(limit):
        raise typer.BadParameter(f"{text} is not METRIC=NUMBER, such as p99_ttft_ms=2000", param_hint="--best")
    return metric.strip(), limit


def _heading(limits: dict[str, float], frontier: bool) -> str:
    from srtslurm.results.columns import limit_text

    heading = "The frontier of throughput against speed for each user" if frontier else "The highest throughput"
    if limits:
        heading += f", within {', '.join(limit_text(metric, limit) for metric, limit in limits.items())}"
    return heading


def _exported(frame: "pd.DataFrame", format: Format) -> Iterable[bytes]:
    from srtslurm.results import export, pool_repeats
    from srtslurm.results.select import is_agentic

    if format == "csv":
        return export.csv_chunks(frame)
    if format == "json":
        return export.json_chunks(frame)
    if format == "parquet":
        return [export.to_parquet(frame)]
    kept = export.inferencex_records(frame)
    agentic = is_agentic(frame)
    if left_out := len(pool_repeats(frame[~agentic])) + int(agentic.sum()) - len(kept):
        print_message(f"left out {counted(left_out, 'row')}: invalid, no GPU count, or another workload")
    return [export.to_json(kept)]


def report(
    paths: Paths,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    merge: Annotated[bool, typer.Option("--merge", help="Draw one frontier over all the runs.")] = False,
    replaced: Replaced = False,
) -> None:
    """Write one HTML page that opens offline. Several runs overlay.

    \b
      srtslurm report outputs/my-run
      srtslurm report outputs/monday outputs/tuesday --merge --output review.html
    """
    from srtslurm.report.page import render
    from srtslurm.results import load_results

    with _naming_bad_files():
        _emit([render(load_results(paths, replaced=replaced), merge=merge).encode()], output)
        print(output)


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < math.inf:
        raise typer.BadParameter(f"{text} is not a percentage; give one such as 5 or 2.5%")
    return percent / 100


def _thresholds(metrics: list[str] | None, threshold: str) -> dict[str, float]:
    named = [text.partition("=") for text in metrics or ()]
    return {name: _share(own or threshold) for name, _, own in named}


def compare(
    baseline: Annotated[list[Path], typer.Argument(metavar="BASELINE...", help="The runs to hold the last against.")],
    candidate: Annotated[Path, typer.Argument(help="The run to judge.")],
    threshold: Threshold = "5",
    metric: Metrics = None,
    format: VerdictFormat = "table",
) -> None:
    """Hold a run against one or more others. Exits 1 on a regression, or on a measurement that went missing.

    \b
      srtslurm compare outputs/release outputs/nightly --format markdown
      srtslurm compare A B --threshold 3 --metric tput_per_gpu --metric p99_ttft_ms=20
    """
    import srtslurm.results
    from srtslurm.cli.comparison_text import comparison_markdown, comparison_text
    from srtslurm.results.export import to_json
    from srtslurm.results.load import records

    with _naming_bad_files():
        found = srtslurm.results.compare(baseline, candidate, _share(threshold), _thresholds(metric, threshold))
        if format == "json":
            names = ("changes", "differences", "missing", "unmatched")
            tables = {name: records(getattr(found, name)) for name in names}
            _emit([to_json({"passed": found.passed, "simulated": found.simulated, **tables})], None)
        elif format == "markdown":
            print(comparison_markdown(found))
        else:
            print(comparison_text(found, _width()))
    if not found.passed:
        raise typer.Exit(1)


def trend(paths: Paths, threshold: Threshold = "5", metric: Metrics = None, format: VerdictFormat = "table") -> None:
    """Follow each measurement over many runs. Exits 1 if the newest has drifted, or has lost a measurement.

    \b
      srtslurm trend outputs/nightly-*
      srtslurm trend outputs/nightly --threshold 3 --format markdown
    """
    import srtslurm.results
    from srtslurm.cli.trend_text import trend_markdown, trend_text
    from srtslurm.results.export import to_json
    from srtslurm.results.load import records

    with _naming_bad_files():
        found = srtslurm.results.trend(paths, _share(threshold), _thresholds(metric, threshold))
        if format == "json":
            tables = {"runs": found.runs, "drifts": records(found.drifts), "history": records(found.history)}
            _emit([to_json({"passed": found.passed, "simulated": found.simulated, **tables})], None)
        elif format == "markdown":
            print(trend_markdown(found))
        else:
            print(trend_text(found, _width()))
    if not found.passed:
        raise typer.Exit(1)


COMMANDS = [results, report, compare, trend]
