"""The checks of the `verify` benchmark, and their Markdown."""

from __future__ import annotations

import json
import random
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError
from srtslurm.evals import report
from srtslurm.evals.common import chat
from srtslurm.evals.spec import Verification
from srtslurm.rundir.files import publish
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.points import read_facts, read_state
from srtslurm.rundir.state import Provenance
from srtslurm.runtime.metrics import extract
from srtslurm.web import Refused, request

_SUM = "What is 17 times 23? Give the number."
_FILLER = "The river runs past the old mill, and the day goes on. "
_WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


class Checks:
    """Each public method is a check of that name. One that the server refuses has failed."""

    def __init__(self, spec: Verification) -> None:
        self._spec = spec
        self._before = self._sample() if "acceptance_length" in spec.checks else []

    def long_context(self) -> CheckResult:
        """Ask for a code in the middle of a prompt that fills nine tenths of the context or more."""
        limit = self._context()
        code = str(random.randrange(100_000, 1_000_000))

        def prompt(lines: int) -> str:
            text = f"{_FILLER * (lines // 2)}The secret code is {code}. {_FILLER * (lines - lines // 2)}"
            return f"{text}\n\nWhat is the secret code?"

        # The server's own counts size the prompt, so that no tokenizer is needed.
        bare = self._count_tokens(prompt(0))
        padded = self._count_tokens(prompt(8))
        if padded <= bare:
            return CheckResult(False, "the server does not count prompt tokens")
        room = min(self._spec.max_tokens, limit // 16)
        lines = int((limit * 0.99 - room - bare) * 8 / (padded - bare))
        message, usage = self._ask(prompt(lines), max_tokens=room)
        sent = usage.get("prompt_tokens", 0)
        found = code in _content(message)
        detail = f"{sent:,} of {limit:,} tokens; "
        if found:
            detail += "the code in the middle was recalled"
        else:
            detail += f"asked for {code}, got {_quote(_content(message))}"
        return CheckResult(found and sent >= 0.85 * limit, detail, {"prompt_tokens": sent})

    def reasoning(self) -> CheckResult:
        message, _ = self._ask(_SUM, chat_template_kwargs={"enable_thinking": True, "thinking": True})
        thought = _reasoning(message)
        detail = f"{len(thought):,} characters of reasoning; the answer was {_quote(_content(message))}"
        return CheckResult(bool(thought) and _is_plain_answer(message), detail)

    def no_thinking(self) -> CheckResult:
        message, usage = self._ask(_SUM, chat_template_kwargs={"enable_thinking": False, "thinking": False})
        spent = (usage.get("completion_tokens_details") or usage).get("reasoning_tokens") or 0
        thought = _reasoning(message)
        detail = f"{spent} reasoning tokens, {len(thought):,} characters; the answer was {_quote(_content(message))}"
        return CheckResult(not spent and not thought and _is_plain_answer(message), detail)

    def tool_call(self) -> CheckResult:
        tools = [{"type": "function", "function": _WEATHER}]
        message, _ = self._ask("What is the weather in Paris now?", tools=tools, tool_choice="auto")
        try:
            call = message["tool_calls"][0]["function"]
            right = call["name"] == _WEATHER["name"] and "paris" in json.loads(call["arguments"])["city"].lower()
        except (LookupError, TypeError, ValueError, AttributeError):
            return CheckResult(False, f"no valid call in {_quote(str(message.get('tool_calls') or _content(message)))}")
        return CheckResult(right, _quote(f"{call['name']}({call['arguments']})"))

    def kv_cache(self) -> CheckResult:
        """Judge the cache of the decoding worker that has least."""
        state = read_state(PointDir(Path(self._spec.point)))
        steps = state.steps.values() if state else ()
        decoding = [step.log_facts for step in steps if step.role in ("decode", "agg")]
        workers = [facts for facts in decoding if "kv_cache_tokens" in facts]
        if not workers:
            return CheckResult(False, "no worker's log gives the size of its KV cache")
        least = min(workers, key=lambda facts: facts["kv_cache_tokens"])
        size = int(least["kv_cache_tokens"])
        most = least.get("max_concurrency") or size / self._context()
        detail = f"{size:,} tokens; maximum concurrency {most:.2f}x at full context"
        return CheckResult(most >= 1, detail, {"kv_cache_tokens": size, "max_concurrency": most})

    def acceptance_length(self) -> CheckResult:
        """Count the tokens for each step of the model, over the checks' requests and one longer answer."""
        self._ask("Explain how a bicycle's gears work.", max_tokens=min(512, self._room()))
        after = self._sample()

        def growth(name: str) -> float:
            return sum(one.get(name, 0) for one in after) - sum(one.get(name, 0) for one in self._before)

        gauges = [one["accept_length"] for one in after if one.get("accept_length")]
        if (drafts := growth("spec_drafts_total")) > 0:
            length = 1 + growth("spec_accepted_total") / drafts
        elif gauges:
            length = sum(gauges) / len(gauges)
        else:
            return CheckResult(False, "the workers' metrics show no drafts")
        return CheckResult(length > 1, f"{length:.2f} tokens a step", {"acceptance_length": length})

    def _ask(self, question: str, **settings: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return chat(self._spec.to, question, **{"temperature": 0, "max_tokens": self._room(), **settings})

    def _count_tokens(self, prompt: str) -> int:
        _, usage = self._ask(prompt, max_tokens=1)
        return int(usage.get("prompt_tokens", 0))

    def _room(self) -> int:
        try:
            return min(self._spec.max_tokens, self._context() // 2)
        except Refused:
            return self._spec.max_tokens

    def _context(self) -> int:
        if self._spec.context:
            return self._spec.context
        try:
            models = json.loads(request(f"{self._spec.to.url}/v1/models"))
            return int(models["data"][0]["max_model_len"])
        except (Refused, LookupError, TypeError, ValueError):
            raise Refused("the server does not tell its context length; set max_context_length") from None

    def _sample(self) -> list[dict[str, float]]:
        try:
            return [extract(request(scrape.url), scrape) for scrape in self._spec.scrapes]
        except UserError:
            return []


def _content(message: dict[str, Any]) -> str:
    return str(message.get("content") or "")


def _reasoning(message: dict[str, Any]) -> str:
    return str(message.get("reasoning") or message.get("reasoning_content") or "").strip()


def _is_plain_answer(message: dict[str, Any]) -> bool:
    return "391" in _content(message) and "think>" not in _content(message)


def _quote(text: str) -> str:
    """Set text as a code span that can neither end early nor break a table's row."""
    text = re.sub(r"[\s`|]+", " ", text).strip()
    if not text:
        return "nothing"
    if len(text) > 160:
        text = text[:160] + "..."
    return f"`{text}`"


def evaluate(spec: Verification) -> report.Score:
    checks = Checks(spec)
    results: dict[str, CheckResult] = {}
    for name in spec.checks:
        try:
            results[name] = getattr(checks, name)()
        except Refused as error:
            results[name] = CheckResult(False, _quote(str(error)))
    text = _markdown(PointDir(Path(spec.point)), results)
    publish(Path(spec.to.output, "verify.md"), text.encode())
    print(text, flush=True)
    failed = [name for name, result in results.items() if not result.passed]
    return report.Score(
        task="verify",
        metric="passed",
        score=1 - len(failed) / len(results),
        samples=len(results),
        source_result="verify.md",
        tasks={
            name: {"metrics": {"passed": float(result.passed), **result.figures}, "samples": 1, "detail": result.detail}
            for name, result in results.items()
        },
        error=f"checks failed: {', '.join(failed)}" if failed else None,
    )


def _markdown(point: PointDir, results: dict[str, CheckResult]) -> str:
    passed = sum(result.passed for result in results.values())
    lines = [f"### Verification: {passed} of {len(results)} checks passed", ""]
    lines += [f"- {name}: {_quote(value)}" for name, value in _setting(point).items() if value]
    lines += ["", "| Check | Result | Detail |", "|---|---|---|"]
    for name, result in results.items():
        verdict = "passed" if result.passed else "**failed**"
        lines.append(f"| {name} | {verdict} | {result.detail} |")
    return "\n".join(lines) + "\n"


def _setting(point: PointDir) -> dict[str, str]:
    """What the checks ran on, by the label that each fact has in the Markdown."""
    facts = read_facts(point)
    state = read_state(point)
    found = state.provenance if state else Provenance()
    recipe = ""
    if facts.total_gpus:
        recipe = f"{facts.total_gpus} x {facts.gpu_type or 'GPU'}, {facts.topology}, {facts.backend}"
    return {
        "Model": facts.model,
        "GPUs found": ", ".join(found.gpus),
        "Recipe": recipe,
        "Image": ", ".join(found.images),
        "Versions": ", ".join(f"{name} {version}" for name, version in found.versions.items()),
    }


if __name__ == "__main__":
    sys.exit(report.main(Verification, "verify", lambda spec: None, evaluate))
