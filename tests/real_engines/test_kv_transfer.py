"""A real vLLM prefill and decode pair behind the real vLLM router."""

import json
import re

import pytest

import srtslurm

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]

SAVE_METRICS = "curl -sf http://$SRT_DECODE_ENDPOINTS/metrics > $SRT_LOG_DIR/decode.prom"


def role(kv_role):
    transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
    args = {"dtype": "bfloat16", "max-model-len": 512, "max-num-seqs": 4, "enforce-eager": True}
    return {"workers": 1, "gpus": 1, "args": args | {"kv-transfer-config": json.dumps(transfer)}}


def test_decode_gets_its_prompts_from_prefill(vllm_recipe, submit, tool):
    load = {"isl": 160, "osl": 4, "concurrency": 1, "num_requests": 2, "prefix_ratios": 0}
    recipe = vllm_recipe | {
        "roles": {"prefill": role("kv_producer"), "decode": role("kv_consumer") | {"nodes": "colocate"}},
        "frontend": {"type": "vllm-router"},
        "benchmark": {"type": "router", **load},
        "evaluations": [{"type": "custom", "command": SAVE_METRICS}],
    }
    run, process = submit(recipe, tool("routers") / "bin")
    assert process.returncode == 0, process.stderr

    [row] = srtslurm.load_results(run).to_dict("records")
    assert (row["status"], row["topology"], row["completed"], row["simulated"]) == ("ok", "1p1d", 2, False)
    page = (run / "points/smol/logs/decode.prom").read_text()

    def total(pattern):
        return sum(map(float, re.findall(rf"^vllm:{pattern}.* (\S+)$", page, re.M)))

    received = total('prompt_tokens_by_source_total.*"external_kv_transfer"')
    computed = total('prompt_tokens_by_source_total.*"local_compute"')
    size = total("nixl_bytes_transferred_sum")
    print(f"decode received {received:.0f} prompt tokens in {size:,.0f} bytes, and computed {computed:.0f}")
    assert received >= 0.9 * row["total_input_tokens"] and computed <= 0.05 * received and size > 0


def test_decode_alone_is_given_its_prompts_cache(vllm_recipe, submit):
    recipe = vllm_recipe | {
        "isolate": "decode",
        "roles": {"decode": role("kv_consumer")},
        "benchmark": {"type": "sa-bench", "isl": 300, "osl": 4, "concurrencies": 1, "num_prompts_mult": 2},
    }
    recipe["benchmark"] |= {"num_warmup_mult": 0}
    run, process = submit(recipe)
    assert process.returncode == 0, process.stderr

    [row] = srtslurm.load_results(run).to_dict("records")
    assert (row["status"], row["topology"], row["completed"]) == ("ok", "1d", 2)
    assert "DecodeBenchConnector" in (run / "points/smol/logs/decode-0.log").read_text().rpartition("\n# ")[2]
    print(f"TTFT {row['median_ttft_ms']:.0f} ms, TPOT {row['median_tpot_ms']:.0f} ms")
