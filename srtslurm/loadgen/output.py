"""A measurement's files, and the lines that tell people about it."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from srtslurm.errors import UserError
from srtslurm.loadgen.metrics import Floats, input_tokens, latencies_ms
from srtslurm.loadgen.pool import TrafficLog
from srtslurm.loadgen.result import Result, figure
from srtslurm.loadgen.spec import Load
from srtslurm.rundir.files import publish, write_json
from srtslurm.rundir.status import Status


def result_file(load: Load, concurrency: int) -> Path:
    return Path(load.output) / f"results_concurrency_{concurrency}{load.file_suffix}.json"


def requests_file(load: Load, concurrency: int) -> Path:
    return Path(load.output) / f"requests_concurrency_{concurrency}{load.file_suffix}.parquet"


def save(load: Load, result: Result, log: TrafficLog, weights: Floats | None) -> None:
    """The result goes last, so that where it exists its records do too."""
    concurrency = result["max_concurrency"]
    try:
        publish(requests_file(load, concurrency), _parquet(log, weights))
        write_json(result_file(load, concurrency), result)
    except OSError as error:
        raise UserError(f"cannot save in {load.output}: {error.strerror}; measured: {describe(result)}") from None


def _parquet(log: TrafficLog, weights: Floats | None) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Built from buffers, because pyarrow.array imports pandas, which takes longer than all the rest.
    def column(kind: Any, valid: NDArray[np.bool_], *data: NDArray[Any]) -> Any:
        buffers = [np.packbits(valid, bitorder="little"), *data]
        return pa.Array.from_buffers(kind, len(valid), [pa.py_buffer(part.tobytes()) for part in buffers])

    records = log.records
    numbers = {
        "start_s": records["start"] - records["start"].min(),
        **{f"{name}_ms": values for name, values in latencies_ms(records).items()},
        "input_tokens": input_tokens(log),
        "output_tokens": records["output_tokens"],
    }
    if weights is not None:
        numbers["weight"] = weights
    columns = {name: column(pa.from_numpy_dtype(v.dtype), ~np.isnan(v), v) for name, v in numbers.items()}
    sizes = np.char.str_len(records["error"])
    letters = np.frombuffer(b"".join(records["error"][sizes > 0]), np.uint8)
    columns["error"] = column(pa.string(), sizes > 0, np.r_[0, np.cumsum(sizes)].astype(np.int32), letters)
    columns["timed"] = column(pa.bool_(), np.ones(len(records), bool), np.packbits(records["timed"], bitorder="little"))
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_arrays(list(columns.values()), names=list(columns)), sink)
    return bytes(sink.getvalue())


def describe(result: Result) -> str:
    """Say in one line how a measurement went."""
    label = f"concurrency {result['max_concurrency']}"
    if result["simulated"]:
        label += " (simulated)"
    if result["status"] != Status.OK:
        return f"{label}: {result['status']}: {result['reason']}"
    parts = [f"{result['output_throughput']:,.1f} output tokens/s"]
    for name, title in (("median_ttft_ms", "TTFT"), ("p99_ttft_ms", "p99 TTFT"), ("median_tpot_ms", "TPOT")):
        if (value := figure(result, name)) is not None:
            parts.append(f"{title} {value:,.2f} ms")
    parts.append(f"{result['completed']} completed, {result['failed']} failed")
    if result.get("steady"):
        parts.append(f"steady within {result['steady_interval']:.1%}")
    if result.get("search"):
        parts.append("meets the SLO" if result["slo_met"] else "misses the SLO")
    line = f"{label}: {', '.join(parts)}"
    return f"{line}; {result['caveat']}" if result["caveat"] else line
