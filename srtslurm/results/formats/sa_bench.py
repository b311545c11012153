"""The result of sa-bench, and of its relatives: ours, vLLM's, SGLang's and InferenceX's."""

from srtslurm.results.files import JsonObject, Row

_BULKY = ("input_lens", "output_lens", "ttfts", "itls", "generated_texts", "server_info", "backend")
_SGLANG_KEYS = {
    "total_throughput": "total_token_throughput",
    "concurrency": "achieved_concurrency",
    "random_input_len": "isl",
    "random_output_len": "osl",
}


def read(result: JsonObject) -> Row:
    if "output_throughput" not in result or "completed" not in result:
        raise ValueError("not a benchmark result")
    if isinstance(result["completed"], str):
        raise ValueError("its counts are text, not numbers")
    if "status" not in result and isinstance(result.get("errors"), list):
        result.setdefault("failed", sum(map(bool, result["errors"])))
    for key in _BULKY:
        result.pop(key, None)
    if "request_goodput:" in result:  # as vLLM's older clients spell it
        result["request_goodput"] = result.pop("request_goodput:")
    if "total_output_tokens_retokenized" in result:
        return _from_sglang(result)
    return result


def _from_sglang(result: JsonObject) -> Row:
    if result.get("dataset_name") not in (None, "random", "random-ids"):  # the random lengths are then unused
        result.update(random_input_len=None, random_output_len=None)
    return {_SGLANG_KEYS.get(key, key.replace("e2e_latency", "e2el")): value for key, value in result.items()}
