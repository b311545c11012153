"""The checks of the `verify` benchmark, and their Markdown."""

from __future__ import annotations

import json
import random
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError
from srtslurm.evals import report
from srtslurm.evals.common import chat
from srtslurm.evals.spec import Verification
from srtslurm.rundir.files import publish, read_json
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.old import OldPoint
from srtslurm.rundir.steps import Scrape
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
class Outcome:
    passed: bool
    detail: str
    figures: dict[str, float] | None = None


class Checks:
    """Each public method is a check of that name. One that the server refuses has failed."""

    def __init__(self, spec: Verification) -> None:
        self._spec = spec
        self._before = self._sample() if "acceptance_length" in spec.checks else []

    def long_context(self) -> Outcome:
        """A code in the middle of a prompt that fills nine tenths of the context or more."""
        limit, code = self._context(), str(random.randrange(100_000, 1_000_000))

        def prompt(lines: int) -> str:
            text = f"{_FILLER * (lines // 2)}The secret code is {code}. {_FILLER * (lines - lines // 2)}"
            return f"{text}\n\nWhat is the secret code?"

        # The server's own counts size the prompt, so that no tokenizer is needed.
        bare, padded = (self._ask(prompt(lines), max_tokens=1)[1].get("prompt_tokens", 0) for lines in (0, 8))
        if padded <= bare:
            return Outcome(False, "the server does not count prompt tokens")
        room = min(self._spec.max_tokens, limit // 16)
        lines = int((limit * 0.99 - room - bare) * 8 / (padded - bare))
        message, usage = self._ask(prompt(lines), max_tokens=room)
        sent = usage.get("prompt_tokens", 0)
        found = code in _content(message)
        outcome = (
            "the code in the middle was recalled" if found else f"asked for {code}, got {_quote(_content(message))}"
        )
        detail = f"{sent:,} of {limit:,} tokens; {outcome}"
        return Outcome(found and sent >= 0.85 * limit, detail, {"prompt_tokens": sent})

    def reasoning(self) -> Outcome:
        message, _ = self._ask(_SUM, chat_template_kwargs={"enable_thinking": True, "thinking": True})
        thought = _reasoning(message)
        detail = f"{len(thought):,} characters of reasoning; the answer was {_quote(_content(message))}"
        return Outcome(bool(thought) and _is_plain_answer(message), detail)

    def no_thinking(self) -> Outcome:
        message, usage = self._ask(_SUM, chat_template_kwargs={"enable_thinking": False, "thinking": False})
        spent = (usage.get("completion_tokens_details") or usage).get("reasoning_tokens") or 0
        thought = _reasoning(message)
        detail = f"{spent} reasoning tokens, {len(thought):,} characters; the answer was {_quote(_content(message))}"
        return Outcome(not spent and not thought and _is_plain_answer(message), detail)

    def tool_call(self) -> Outcome:
        tools = [{"type": "function", "function": _WEATHER}]
        message, _ = self._ask("What is the weather in Paris now?", tools=tools, tool_choice="auto")
        try:
            call = message["tool_calls"][0]["function"]
            right = call["name"] == _WEATHER["name"] and "paris" in json.loads(call["arguments"])["city"].lower()
        except (LookupError, TypeError, ValueError, AttributeError):
            return Outcome(False, f"no valid call in {_quote(str(message.get('tool_calls') or _content(message)))}")
        return Outcome(right, _quote(f"{call['name']}({call['arguments']})"))

    def kv_cache(self) -> Outcome:
        """Of the decoding worker that has least."""
        steps = OldPoint(PointDir(Path(self._spec.point)).path).read_state().get("steps", {}).values()
        workers = [step for step in steps if step.get("role") in ("decode", "agg") and "kv_cache_tokens" in step]
        if not workers:
            return Outcome(False, "no worker's log gives the size of its KV cache")
        least = min(workers, key=lambda step: step["kv_cache_tokens"])
        size = least["kv_cache_tokens"]
        most = least.get("max_concurrency") or size / self._context()
        detail = f"{size:,} tokens; maximum concurrency {most:.2f}x at full context"
        return Outcome(most >= 1, detail, {"kv_cache_tokens": size, "max_concurrency": most})

    def acceptance_length(self) -> Outcome:
        """Tokens for each step of the model, over the checks' requests and one longer answer."""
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
            return Outcome(False, "the workers' metrics show no drafts")
        return Outcome(length > 1, f"{length:.2f} tokens a step", {"acceptance_length": length})

    def _ask(self, question: str, **settings: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return chat(self._spec, question, **{"temperature": 0, "max_tokens": self._room(), **settings})

    def _room(self) -> int:
        try:
            return min(self._spec.max_tokens, self._context() // 2)
        except Refused:
            return self._spec.max_tokens

    def _context(self) -> int:
        try:
            return self._spec.context or int(
                json.loads(request(f"{self._spec.url}/v1/models"))["data"][0]["max_model_len"]
            )
        except (Refused, LookupError, TypeError, ValueError):
            raise Refused("the server does not tell its context length; set max_context_length") from None

    def _sample(self) -> list[dict[str, float]]:
        try:
            return [extract(request(scrape["url"]), Scrape(**scrape)) for scrape in self._spec.scrapes]
        except UserError:
            return []


def _content(message: dict[str, Any]) -> str:
    return str(message.get("content") or "")


def _reasoning(message: dict[str, Any]) -> str:
    return str(message.get("reasoning") or message.get("reasoning_content") or "").strip()


def _is_plain_answer(message: dict[str, Any]) -> bool:
    return "391" in _content(message) and "think>" not in _content(message)


def _quote(text: str) -> str:
    """As a code span that can neither end early nor break a table's row."""
    text = re.sub(r"[\s`|]+", " ", text).strip()
    return f"`{text[:160]}{'...' * (len(text) > 160)}`" if text else "nothing"


def evaluate(spec: Verification) -> dict[str, Any]:
    checks, outcomes = Checks(spec), {}
    for name in spec.checks:
        try:
            outcomes[name] = getattr(checks, name)()
        except Refused as error:
            outcomes[name] = Outcome(False, _quote(str(error)))
    text = _markdown(PointDir(Path(spec.point)), outcomes)
    publish(Path(spec.output, "verify.md"), text.encode())
    print(text, flush=True)
    failed = [name for name, outcome in outcomes.items() if not outcome.passed]
    return {
        "task": "verify",
        "metric": "passed",
        "score": 1 - len(failed) / len(outcomes),
        "samples": len(outcomes),
        "source_result": "verify.md",
        "tasks": {
            name: {"metrics": {"passed": float(one.passed), **(one.figures or {})}, "samples": 1, "detail": one.detail}
            for name, one in outcomes.items()
        },
        "error": f"checks failed: {', '.join(failed)}" if failed else None,
    }


def _markdown(point: PointDir, outcomes: dict[str, Outcome]) -> str:
    facts, found = read_json(point.facts), OldPoint(point.path).read_state().get("provenance", {})
    gpus = f"{facts['total_gpus']} x {facts['gpu_type'] or 'GPU'}"
    setting = {
        "Model": facts["model"],
        "GPUs found": ", ".join(found.get("gpus", ())),
        "Recipe": facts["total_gpus"] and f"{gpus}, {facts['topology']}, {facts['backend']}",
        "Image": ", ".join(found.get("images", ())),
        "Versions": ", ".join(f"{name} {version}" for name, version in found.get("versions", {}).items()),
    }
    lines = [f"### Verification: {sum(one.passed for one in outcomes.values())} of {len(outcomes)} checks passed", ""]
    lines += [f"- {name}: {_quote(value)}" for name, value in setting.items() if value]
    lines += ["", "| Check | Result | Detail |", "|---|---|---|"]
    lines += [
        f"| {name} | {'passed' if one.passed else '**failed**'} | {one.detail} |" for name, one in outcomes.items()
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.exit(report.main(Verification, "verify", lambda spec: None, evaluate))
