"""Accuracy, through lm-eval: its own tasks, and the data sets that recipes name."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import EVAL_RESULTS, Listed, destination, evaluation_steps, seen_by_client, tool
from srtslurm.errors import Problem
from srtslurm.evals.spec import Evaluation, Questions, TaskChoice
from srtslurm.fields import Count
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step

_PACKAGES = ("lm-eval[api]>=0.4.13,<0.5", "transformers")

Category = Literal[
    "single_document_qa",
    "multi_document_qa",
    "long_in_context_learning",
    "long_dialogue_history",
    "code_repo_understanding",
    "long_structured_data",
]


@dataclass(frozen=True)
class _Defaults:
    """What a type does when the recipe does not say. The figures are srt-slurm's."""

    max_tokens: int = 16384
    num_threads: int = 64
    repeat: int = 1
    num_examples: int | None = None


class _Accuracy(Benchmark):
    num_examples: Count | None = Field(None, description="Questions to ask; by default the type's usual number.")
    max_tokens: Count | None = Field(None, description="For each answer, reasoning included.")
    num_threads: Count | None = Field(None, description="Requests in flight.")
    repeat: Count | None = Field(None, le=1000, description="Passes over the questions, whose scores are averaged.")
    temperature: NonNegativeFloat | None = Field(None, description="By default the task's, which is usually 0.")
    top_p: float | None = Field(None, ge=0, le=1, description="Sent with each request.")
    top_k: int | None = Field(None, ge=-1, description="Sent with each request.")
    use_chat_template: bool = Field(True, description="Ask through /v1/chat/completions.")
    metric: str | None = Field(None, description="The headline, such as `exact_match,flexible-extract`.")
    min_score: float | None = Field(None, ge=0, le=1, description="From 0 to 1. Below it, the point fails.")
    lm_eval_package: str | None = Field(None, description="Install this, even if lm_eval is on the PATH.")
    container_image: str | None = Field(None, description="Where lm-eval runs; by default the model's image.")
    eval_results: bool = Field(False, description="Copy lm-eval's files to logs/eval_results/, as InferenceX expects.")

    zero_is_default = ("isl", "osl", "num_examples", "max_tokens", "num_threads", "repeat", "max_context_length")
    usual: ClassVar[_Defaults] = _Defaults()
    only_generates: ClassVar[bool] = True  # no task of it scores by log-probability, or needs a stop word in a chat

    @property
    def client_image(self) -> str | None:
        return self.container_image

    @property
    def kind(self) -> LoadKind:
        return LoadKind.SCORE

    def problems(self, target: Target) -> Iterator[Problem]:
        yield from forced_acceptance_problems(target)
        if len(self.concurrencies) > 1 or (self.concurrencies and self.num_threads):
            cause = f"{self.type} runs once, with {self._concurrency} requests in flight"
            yield Problem("benchmark.concurrencies", cause, "give only num_threads", "warning")
        if self.max_tokens and target.shape.context and self.max_tokens >= target.shape.context:
            cause = f"max_tokens leaves no room for a question in a context of {target.shape.context}"
            yield Problem("benchmark.max_tokens", cause, "lower it, or raise the workers' context length", "warning")

    def steps(self, target: Target) -> list[Step]:
        sampling = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        if self.use_chat_template and self.only_generates:
            sampling["until"] = []  # a turn ends by itself, and a stop word could come up while reasoning
        lm_eval, fetch = tool("lm_eval", _PACKAGES, self.lm_eval_package, target)
        spec = Evaluation(
            to=replace(destination(target), export=EVAL_RESULTS if self.eval_results else ""),
            tasks=self._tasks(target),
            tokenizer=None if self.use_chat_template or self.only_generates else target.model,
            context=target.shape.context,
            tool=lm_eval,
            concurrency=self._concurrency,
            chat=self.use_chat_template,
            repeat=self.repeat or self.usual.repeat,
            max_tokens=self._max_tokens(target),
            sampling=sampling,
            metric=self.metric,
            min_score=self.min_score,
        )
        return evaluation_steps("accuracy", spec, target, fetch)

    @property
    def _concurrency(self) -> int:
        return self.num_threads or max(self.concurrencies, default=self.usual.num_threads)

    def _max_tokens(self, target: Target) -> int:
        if self.max_tokens:
            return self.max_tokens
        if target.shape.context:
            # Servers refuse a request whose answer might not fit, so a default takes half of the context at most.
            return min(self.usual.max_tokens, target.shape.context // 2)
        return self.usual.max_tokens

    @abstractmethod
    def _tasks(self, target: Target) -> TaskChoice: ...


def forced_acceptance_problems(target: Target) -> Iterator[Problem]:
    if target.forced_acceptance:
        cause = (
            f"the workers accept {target.forced_acceptance:g} tokens a step whatever was drafted, so no score stands"
        )
        yield Problem("benchmark.type", cause, "evaluate a deployment without a forced acceptance length")


def _options(**values: object) -> tuple[str, ...]:
    return tuple(f"--{name}={value}" for name, value in values.items() if value is not None)


class LmEval(_Accuracy):
    type: Literal["lm-eval"] = "lm-eval"
    tasks: Annotated[tuple[str, ...], Listed] = Field(
        ("gsm8k",), min_length=1, description="The first is the headline."
    )
    include_path: str | None = Field(None, description="A folder of your own task files.")
    num_shots: NonNegativeInt | None = Field(None, description="Worked examples; by default the task's number.")

    only_generates = False

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.include_path,) if self.include_path else ()

    def _tasks(self, target: Target) -> TaskChoice:
        folder = self.include_path and seen_by_client(self.include_path, target)
        options = _options(limit=self.num_examples, num_fewshot=self.num_shots, include_path=folder)
        return TaskChoice(self.tasks, options)


class Gsm8k(_Accuracy):
    type: Literal["gsm8k"] = "gsm8k"
    num_shots: NonNegativeInt = Field(5, description="Worked examples before each question.")

    usual = _Defaults(max_tokens=16384, num_threads=512)

    def _tasks(self, target: Target) -> TaskChoice:
        return TaskChoice(("gsm8k",), _options(limit=self.num_examples, num_fewshot=self.num_shots))


class _MultipleChoice(_Accuracy):
    """lm-eval's own tasks for these need log-probabilities or stop at a line's end, so evals.questions has ours."""

    dataset_path: str | None = Field(None, description="A copy of the data set: CSV, JSON, JSON Lines or Parquet.")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.dataset_path,) if self.dataset_path else ()

    def _tasks(self, target: Target) -> TaskChoice:
        return TaskChoice((f"{self.type}_letter",), questions=self._questions(target))

    def _questions(self, target: Target) -> Questions:
        file = self.dataset_path and seen_by_client(self.dataset_path, target)
        return Questions(self.type, file, self.num_examples or self.usual.num_examples)


class Gpqa(_MultipleChoice):
    type: Literal["gpqa"] = "gpqa"

    usual = _Defaults(max_tokens=32768, num_threads=128, repeat=8)


class Mmlu(_MultipleChoice):
    type: Literal["mmlu"] = "mmlu"

    usual = _Defaults(num_examples=200, max_tokens=2048, num_threads=512, repeat=8)


class LongBenchV2(_MultipleChoice):
    type: Literal["longbenchv2"] = "longbenchv2"
    max_context_length: Count = Field(128000, description="Longer questions, in tokens, are left out.")
    categories: Annotated[tuple[Category, ...], Listed] = Field((), description="By default all six.")

    usual = _Defaults(max_tokens=16384, num_threads=16)

    def problems(self, target: Target) -> Iterator[Problem]:
        yield from super().problems(target)
        if self._longest(target) < self.max_context_length:
            cause = f"only questions of up to {self._longest(target)} tokens fit the context, so the rest are left out"
            yield Problem("benchmark.max_context_length", cause, "lower it, or raise the context length", "warning")

    def _longest(self, target: Target) -> int:
        if not target.shape.context:
            return self.max_context_length
        template = 64  # room for what the chat template adds
        return min(self.max_context_length, target.shape.context - self._max_tokens(target) - template)

    def _questions(self, target: Target) -> Questions:
        questions = super()._questions(target)
        return replace(questions, categories=self.categories, longest=self._longest(target), tokenizer=target.model)
