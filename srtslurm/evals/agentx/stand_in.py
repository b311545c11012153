"""Under --simulate, short made-up sessions take the place of the official client, and leave files like its own."""

from __future__ import annotations

import json
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from srtslurm import web
from srtslurm.evals.agentx.record import CALLS, SUMMARY
from srtslurm.evals.spec import Agentic
from srtslurm.rundir import control
from srtslurm.rundir.files import publish, write_json
from srtslurm.rundir.state import Phase

_TURNS = 4
_WORDS_A_TURN = 256
_OUTPUT_TOKENS = 16


class StandInClient:
    def __init__(self, spec: Agentic, lanes: int, folder: Path) -> None:
        self._to = spec.to
        self._lanes = lanes
        self._folder = folder
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def measure(self) -> int:
        control.send(control.PhaseChange(Phase.MEASURE, self._lanes))
        with ThreadPoolExecutor(self._lanes) as pool:
            calls = [call for session in pool.map(self._play, range(self._lanes)) for call in session]
        control.send(control.PhaseChange(Phase.IDLE, self._lanes))
        publish(self._folder / CALLS, "".join(json.dumps(call) + "\n" for call in calls).encode())
        blocks = {"sum": sum(range(_TURNS)), "count": sum(range(_TURNS + 1))}
        write_json(
            self._folder / SUMMARY, {"theoretical_prefix_cache_hit": blocks, "metadata": {"submission_valid": False}}
        )
        return len(calls)

    def _play(self, lane: int) -> list[dict[str, Any]]:
        marker = os.urandom(6).hex()
        calls = []
        for turn in range(1, _TURNS + 1):
            try:
                calls.append(self._ask(marker + " word" * (_WORDS_A_TURN * turn)))
            except (OSError, ValueError, LookupError) as error:
                calls.append({"error": {"type": type(error).__name__}})
        return calls

    def _ask(self, prompt: str) -> dict[str, Any]:
        body = {
            "model": self._to.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_completion_tokens": _OUTPUT_TOKENS,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {web.api_key()}"}
        request = urllib.request.Request(f"{self._to.url}/v1/chat/completions", json.dumps(body).encode(), headers)
        start_ns = time.time_ns()
        arrivals_ms = []
        usage: dict[str, Any] = {}
        with self._opener.open(request, timeout=120) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    usage = chunk.get("usage") or usage
                    if any(choice["delta"].get("content") for choice in chunk["choices"]):
                        arrivals_ms.append((time.time_ns() - start_ns) / 1e6)
        return {
            "metadata": {"request_start_ns": start_ns, "request_end_ns": time.time_ns()},
            "metrics": {
                "time_to_first_token": arrivals_ms[0],
                "request_latency": arrivals_ms[-1],
                "inter_token_latency": (arrivals_ms[-1] - arrivals_ms[0]) / (_OUTPUT_TOKENS - 1),
                "input_sequence_length": usage["prompt_tokens"],
                "output_sequence_length": usage["completion_tokens"],
                "usage_prompt_cache_read_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            },
        }
