"""Which settings of a load decide what is sent, so that only rows with the same ones compete.

A setting counts unless it is known not to. The concurrency and the request rate say only how hard a server is pushed,
so they are places on one curve; but arrivals at a set rate are other traffic than users who wait for their answers.
"""

import json
import math
import re

from srtslurm.results.files import Row

# These have columns of their own, by which workloads are told apart too.
_OWN_COLUMNS = {"type", "isl", "osl", "prefix_ratio", "prefix_ratios", "dataset_path", "trace_file"}
_NEUTRAL = re.compile(
    r"concurrency|max_concurrency|slo\..*"  # how hard
    r"|num_prompts_mult|num_requests|num_warmup_mult|warmup_req_rate|steady(\..*)?|seed"  # how long, and which sample
    r"|stall_timeout_seconds|(ttft|itl)_threshold_ms|eval_results"  # how it is judged
    r"|container_image|.*_package|placement\..*|colocate_with_frontend|custom_tokenizer|tokenizer_mode"  # the client
)
# A user's script is also told, through variables, where it runs and what it measures.
_NEUTRAL_VARIABLE = re.compile(
    r"env\.(.*_)?(CONC|CONCURRENCY|CONCURRENCIES|GPUS?|NODES?|WORKERS?|[TEPD]P|MULTINODE|DISAGG|FRAMEWORK|PRECISION"
    r"|MODEL|IMAGE|SPEC|OFFLOADING|ROUTING|SESSION|METRICS?|RESULTS?|WORKSPACE|DIR|HF|PORT|URLS?|KEY|TIMEOUT)(_.*)?"
)
_CONCURRENCY_FLAG = re.compile(r"(-concurrency[ =])\S+")
_RATES = ("req_rate", "request_rate")
# What sa-bench's relatives record of their load, each with the value that goes without saying.
_RECORDED = {"range_ratio": None, "random_range_ratio": None, "burstiness": 1, "dataset_name": "random"}


def of_settings(settings: Row) -> Row:
    """The settings of a recipe's load that decide what is sent."""
    traffic: Row = {}
    for name, value in settings.items():
        if value is None or name in _OWN_COLUMNS or _NEUTRAL.fullmatch(name) or _NEUTRAL_VARIABLE.fullmatch(name):
            continue
        if name in _RATES:
            traffic |= _arrivals(value)
        elif name == "command":
            traffic[name] = _CONCURRENCY_FLAG.sub(r"\1N", str(value))
        else:
            traffic[name] = value
    return traffic


def of_result(row: Row) -> Row:
    """The same, as far as a result tells it."""
    traffic = {name: row[name] for name, usual in _RECORDED.items() if row.get(name) not in (None, usual)}
    if traffic.get("dataset_name") == "random-ids":  # SGLang's random prompts, made without downloading a text
        del traffic["dataset_name"]
    return traffic | _arrivals(row.get("request_rate"))


def _arrivals(rate: float | str | None) -> Row:
    if rate is None or math.isinf(float(rate)):
        return {}
    return {"arrivals": "timed"}


def encode(traffic: Row) -> str | None:
    """The column `traffic`."""
    return json.dumps(traffic, sort_keys=True) if traffic else None


def decode(text: object) -> Row:
    return dict(json.loads(text)) if isinstance(text, str) else {}
