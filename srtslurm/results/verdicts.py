"""What shows only once a result stands beside its labels: figures that cannot be right, and caveats."""

import numpy as np
import pandas as pd

from srtslurm.results.columns import positive
from srtslurm.results.files import JUDGED_HERE, Problems

_DATA_SET = r'(?:dataset|dataset_name|file|path)": '  # among the names in the column `traffic`
STARVED = "machine busy"
# A client this late was waiting for a core, and so were the simulated workers.
STARVED_LAG_MS = {"loop_lag_mean_ms": 2, "loop_lag_p99_ms": 20}


def check_figures(frame: pd.DataFrame, problems: Problems) -> None:
    hollow = (frame["status"] == "ok") & frame["result_file"].notna() & ~np.isfinite(frame["output_throughput"])
    if hollow.any():
        frame.loc[hollow, ["status", "error"]] = ["unreadable", "its throughput is not a number"]
        problems += [f"{path}: its throughput is not a number" for path in frame.loc[hollow, "result_file"]]


def check_lengths(frame: pd.DataFrame) -> None:
    """Fail another tool's result whose prompts or answers were cut short, which our own client does for itself.

    These clients draw both lengths from one range below the stated ones, so the prompts show what the answers should
    average. The allowance is a tenth, and four standard errors of that draw.
    """
    if JUDGED_HERE not in frame:
        return
    own_lengths = frame["dataset"].notna() | frame["traffic"].str.contains(_DATA_SET, na=False)
    rows = frame[frame[JUDGED_HERE].notna() & (frame["status"] == "ok") & ~own_lengths]
    isl = positive(rows["sent_isl"].fillna(rows["isl"]))
    osl = positive(rows["sent_osl"].fillna(rows["osl"]))
    prompt_share = rows["mean_isl"] / isl
    usual_share = prompt_share.clip(0.5, 1).fillna(0.9)
    # A summary has no counts, but its two rates are in the proportion of the lengths.
    input_throughput = positive(rows["total_token_throughput"] - rows["output_throughput"])
    mean_osl = rows["mean_osl"].fillna(rows["output_throughput"] / input_throughput * isl * usual_share)
    width = (2 * (1 - usual_share)).clip(lower=0.4)
    standard_error = width / usual_share * np.sqrt(2 / 12 / positive(rows["completed"]).fillna(10))
    least_share = 1 - (0.1 + 4 * standard_error).clip(upper=0.75)
    for row in rows.index[mean_osl < least_share * usual_share * osl]:
        _fail(frame, row, f"answers were cut short: {mean_osl[row]:,.0f} tokens on average, of {osl[row]:,.0f}")
    for row in rows.index[prompt_share < 0.25]:
        _fail(frame, row, f"prompts were cut short: {rows['mean_isl'][row]:,.0f} tokens on average, of {isl[row]:,.0f}")


def _fail(frame: pd.DataFrame, row: int, error: str) -> None:
    frame.loc[row, ["status", "error"]] = ["failed", error]


def caveats(frame: pd.DataFrame) -> pd.Series:
    """Why a row's figures are not a plain measurement of a real deployment, in words that travel with it."""
    late = frame[list(STARVED_LAG_MS)].gt(pd.Series(STARVED_LAG_MS)).any(axis=1)
    flags = {
        "simulated": frame["simulated"],
        "profiled": frame["profiled"],
        "prefill alone": frame["isolated"].fillna("") == "prefill",
        "decode alone": frame["isolated"].fillna("") == "decode",
        "replaced": frame["replaced"],
        STARVED: frame["simulated"] & (frame["client_limited"] | late),
        "accuracy check failed": frame["accuracy_error"].notna(),
        "server unverified": frame["unverified"],
        "identity mismatch": frame["mismatches"].notna(),
        "some requests failed": (frame["failed"].fillna(0) > 0) & (frame["status"] == "ok"),
    }
    # Each combination that occurs is put into words once.
    bits = pd.DataFrame(flags).to_numpy(dtype=int) @ (1 << np.arange(len(flags)))
    combination_of_row, combinations = pd.MultiIndex.from_arrays([bits, frame["caveat"].fillna("")]).factorize()
    texts = []
    for raised, from_client in combinations:
        words = [word for bit, word in enumerate(flags) if raised >> bit & 1]
        words += filter(None, from_client.split(", "))
        texts.append(", ".join(dict.fromkeys(words)) or None)
    return pd.Series(pd.array(texts, dtype="string").take(combination_of_row), frame.index)
