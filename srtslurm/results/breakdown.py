"""What happened within each measurement: its requests, and the engines' samples."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from srtslurm.results.columns import INDEX
from srtslurm.results.files import Problems
from srtslurm.results.load import Source, as_frame, flat, records, warn
from srtslurm.results.samples import PointSamples, Sample
from srtslurm.rundir.layout import PointDir

_LABELS = [*INDEX, "run", "name", "benchmark", "prefix_ratio", "repeat", "measurement_id", "status", "simulated"]
_REQUESTS = pa.schema(
    {
        "start_s": pa.float64(),
        "ttft_ms": pa.float64(),
        "tpot_ms": pa.float64(),
        "e2el_ms": pa.float64(),
        "input_tokens": pa.int64(),
        "output_tokens": pa.int64(),
        "error": pa.string(),
    }
)


def requests_file(result_file: str | None) -> Path | None:
    """The per-request records beside a measurement, if its client wrote any."""
    if result_file is None:
        return None
    result = Path(result_file)
    path = result.with_name(result.stem.replace("results_", "requests_", 1) + ".parquet")
    return path if path.exists() else None


def read_table(path: Path) -> pa.Table:
    """Read a Parquet file. pandas.read_parquet spends several times as long on each small one."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)


def load_requests(source: Source) -> pd.DataFrame:
    """A row for every request of every measurement, under the same index as load_results."""
    measurements = flat(as_frame(source))
    problems = Problems()
    tables = [_REQUESTS.empty_table()]
    sizes = [0] * len(measurements)
    for number, row in enumerate(records(measurements[["result_file"]])):
        if path := requests_file(row["result_file"]):
            with problems.reading(path):
                table = read_table(path)
                pa.unify_schemas([_REQUESTS, table.schema], promote_options="permissive")  # or it costs the others too
                tables.append(table)
                sizes[number] = len(table)
    warn(problems)
    return _labelled(pa.concat_tables(tables, promote_options="permissive").to_pandas(), measurements, sizes)


def load_metrics(source: Source) -> pd.DataFrame:
    """A row for every sample of every step during a measurement, with a column for each metric."""
    measurements = flat(as_frame(source))
    problems = Problems()
    by_point: dict[str, PointSamples] = {}
    samples: list[Sample[dict[str, float | None]]] = []
    sizes = []
    for row in records(measurements[["path", "concurrency", "start_time", "end_time"]]):
        if row["path"] not in by_point:
            by_point[row["path"]] = PointSamples(PointDir(Path(row["path"])), problems)
        own = [sample for step in by_point[row["path"]].during(row) for sample in step]
        samples += own
        sizes.append(len(own))
    warn(problems)
    times = np.array([sample.time for sample in samples], float)
    columns = {
        "time": pd.to_datetime(times, unit="s", utc=True),
        "elapsed_s": times - np.repeat(measurements["start_time"].to_numpy(), sizes),
        "step": [sample.step for sample in samples],
        "role": [sample.role for sample in samples],
    }
    values = pd.DataFrame([sample.values for sample in samples])
    return _labelled(pd.DataFrame(columns).join(values), measurements, sizes)


def _labelled(details: pd.DataFrame, measurements: pd.DataFrame, sizes: list[int]) -> pd.DataFrame:
    """Each measurement stands for that many rows of `details`. Repeating an index is quicker than making one."""
    labels = measurements[_LABELS].set_index(INDEX).take(np.repeat(np.arange(len(measurements)), sizes))
    return pd.concat([details.set_axis(labels.index), labels], axis=1)
