"""Prompts, as the text of a JSON string. Each is put together as it is sent, so none is held in memory.

sa-bench's prompts are runs of consecutive token ids, so all of them are slices of one cycle through the vocabulary.
That cycle is decoded, counted and escaped once. Each prompt opens with a tag of a few words that no other has.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from srtslurm.errors import UserError
from srtslurm.loadgen.datasets import DatasetPrompt, read_dataset, template_opening
from srtslurm.loadgen.fork import in_children
from srtslurm.loadgen.spec import Load
from srtslurm.loadgen.tokenizer import Vocabulary, count_tokens, load_vocabulary, plain_words

TAG_WORDS = 4
DEFAULT_OSL = 128  # for a dataset

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class PromptBatch:
    """The prompts and lengths of one phase's requests."""

    input_lens: Ints  # 0 where only the server can tell
    output_lens: Ints
    text: Callable[[int], bytes]

    def __len__(self) -> int:
        return len(self.output_lens)


def generator(*key: object) -> np.random.Generator:
    """Random numbers that depend on the key alone, so a resumed job sends what the first would have."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(repr(key).encode()).digest(), "big"))


def escape(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


class Tags:
    """Numbers spelt in one-token words, fastest-changing digit first, so that prompts part at their first token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pairs = zip(vocabulary.words, vocabulary.counts, strict=True)
        single = dict.fromkeys(word for word, count in pairs if count == 1 and word[1:].isalpha())
        self._digits = [word.encode() for word in single][: 2**15]
        if len(self._digits) < 16:
            raise UserError("the tokenizer has too few whole words to tell prompts apart with; use a dataset")

    def draw(self, rng: np.random.Generator) -> int:
        """Where a batch starts counting."""
        return int(rng.integers(len(self._digits) ** TAG_WORDS))

    def spell(self, number: int, words: int = TAG_WORDS) -> bytes:
        base = len(self._digits)
        return b"".join([self._digits[number // base**place % base] for place in range(words)])


class RandomPrompts:
    def __init__(self, load: Load, vocabulary: Vocabulary, rng: np.random.Generator) -> None:
        self._load = load
        self._tags = Tags(vocabulary)
        self._template_tokens = vocabulary.template_tokens
        self._longest = load.isl - vocabulary.template_tokens
        if self._longest < 1:
            raise UserError(
                f"isl is {load.isl}, but the chat template alone takes {vocabulary.template_tokens} tokens; "
                "raise isl or turn the template off"
            )
        # On the chat endpoint it is the server that applies the template.
        template = None if load.chat else vocabulary.template
        self._before, self._after = map(escape, template or ("", ""))
        words = [escape(word) for word in vocabulary.words]
        laps = 2 + load.isl // sum(vocabulary.counts)
        self._words = len(words)
        self._text = memoryview(b"".join(words) * laps)
        self._byte_at = np.cumsum([0, *[len(word) for word in words] * laps])
        self._token_at = np.cumsum([0, *vocabulary.counts * laps])
        self._shared_tag = self._tags.draw(rng)
        self._shared_word = int(rng.integers(self._words))
        # Tags are spelt in few enough words for many to start alike.
        shortest = max(1, int(self._longest * load.range_ratio)) + self._template_tokens
        self.shared_share = min(1, load.prefix_ratio + (self._template_tokens + TAG_WORDS) / shortest)

    def batch(self, count: int, rng: np.random.Generator) -> PromptBatch:
        lengths = self._lengths(self._longest, count, rng)
        output_lens = self._lengths(self._load.osl, count, rng)
        tag_words = np.minimum(lengths, TAG_WORDS)
        shared_end, shared = self._shared(np.minimum(lengths * self._load.prefix_ratio, lengths - tag_words))
        first, last = self._slices(lengths - tag_words - shared, rng)
        tag_words = lengths - shared - (self._token_at[last] - self._token_at[first])  # make up for a short run
        starts = self._byte_at[first]
        ends = self._byte_at[last]
        tag = self._tags.draw(rng)
        shared_tag = self._tags.spell(self._shared_tag)
        shared_start = self._byte_at[self._shared_word]

        def text(i: int) -> bytes:
            prefix = shared_tag + self._text[shared_start : shared_end[i]] if shared[i] else b""
            own = self._tags.spell(tag + i, tag_words[i])
            return b"".join((self._before, prefix, own, self._text[starts[i] : ends[i]], self._after))

        return PromptBatch(lengths + self._template_tokens, output_lens, text)

    def _lengths(self, longest: int, count: int, rng: np.random.Generator) -> Ints:
        return rng.integers(max(1, int(longest * self._load.range_ratio)), longest + 1, count)

    def _shared(self, wanted: NDArray[Any]) -> tuple[Ints, Ints]:
        """Where each prompt's part of the common prefix ends, and its tokens. The prefix has a tag of its own."""
        start = self._token_at[self._shared_word]
        last = self._word_at(start + np.maximum(wanted - TAG_WORDS, 0))
        return self._byte_at[last], np.where(wanted >= TAG_WORDS, self._token_at[last] - start + TAG_WORDS, 0)

    def _slices(self, lengths: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """Runs of whole words with these numbers of tokens. A run that would end inside a word is drawn again."""
        first = np.zeros_like(lengths)
        last = np.zeros_like(lengths)
        todo = np.arange(len(lengths))
        for _ in range(50):
            first[todo] = self._word_at(rng.integers(self._token_at[self._words], size=len(todo)))
            goal = self._token_at[first[todo]] + lengths[todo]
            last[todo] = self._word_at(goal)
            todo = todo[self._token_at[last[todo]] != goal]
            if not len(todo):
                break
        return first, last

    def _word_at(self, tokens: NDArray[Any]) -> Ints:
        return np.searchsorted(self._token_at, tokens, side="right") - 1


class FilePrompts:
    """A dataset's prompts, shuffled, and gone through again if there are too few."""

    shared_share = None  # there is no telling what its prompts have in common

    def __init__(self, load: Load, path: Path, rng: np.random.Generator) -> None:
        entries = read_dataset(path)
        if load.osl or all(entry.output_len or not entry.reply for entry in entries):
            lengths = [entry.output_len or load.osl or DEFAULT_OSL for entry in entries]
        else:
            # Counting tokens is slow, so only the entries that a measurement can use are kept.
            most = load.measured_requests(max(load.concurrencies))
            entries = [entries[index] for index in rng.permutation(len(entries))[:most]]
            counts = _count_replies(load, entries)
            lengths = [entry.output_len or count or DEFAULT_OSL for entry, count in zip(entries, counts, strict=True)]
        self._entries = entries
        self._output_lens = np.array(lengths)
        self._tags = Tags(plain_words())

    def batch(self, count: int, rng: np.random.Generator) -> PromptBatch:
        order = np.resize(rng.permutation(len(self._entries)), count)
        tag = self._tags.draw(rng)

        def text(i: int) -> bytes:
            prompt = self._entries[order[i]].text
            opening = template_opening(prompt)
            return escape(prompt[:opening]) + self._tags.spell(tag + i) + escape("\n" + prompt[opening:])

        return PromptBatch(np.zeros_like(order), self._output_lens[order], text)


def _count_replies(load: Load, entries: list[DatasetPrompt]) -> list[int]:
    replies = [entry.reply for entry in entries]
    if load.tokenizer is None:
        return [len(reply.split()) for reply in replies]
    try:
        (counts,) = in_children([partial(count_tokens, load.tokenizer, replies)])
    except UserError as error:
        raise UserError(f"give osl, or a tokenizer to count the dataset's answers with: {error}") from None
    return counts


def prepare(load: Load, rng: np.random.Generator) -> RandomPrompts | FilePrompts:
    if load.dataset_path:
        return FilePrompts(load, Path(load.dataset_path), rng)
    if load.tokenizer is None:
        return RandomPrompts(load, plain_words(), rng)
    # A tokenizer takes hundreds of megabytes that are never given back, and starts threads.
    (vocabulary,) = in_children([partial(load_vocabulary, load.tokenizer, load.chat_template or load.chat)])
    if load.chat_template and vocabulary.template is None:
        raise UserError(
            f"the tokenizer in {load.tokenizer} has no chat template; send plain prompts (--no-chat-template, or "
            "benchmark.use_chat_template: false), or name the model's benchmark.custom_tokenizer"
        )
    return RandomPrompts(load, vocabulary, rng)
