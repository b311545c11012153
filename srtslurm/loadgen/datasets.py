"""Files of prompts: JSON Lines or a JSON list, in the forms of sa-bench, vLLM's benchmark and ShareGPT."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from srtslurm.errors import UserError
from srtslurm.loadgen.spec import MAX_TOKENS

# Chat templates mark turns with special tokens, such as <|im_start|>, <start_of_turn>, [INST] or MiniMax's ]~b].
_SPECIAL = r"(?:<[|｜][^<>\s]{1,40}[|｜]>|<\|?\w{1,20}>|<<SYS>>|\[(?:INST|gMASK|SYSTEM_PROMPT)\]|\]~!?b[\[\]])"
_ROLE = r"(?:system|developer|user|human)\b"
_OPENING = re.compile(rf"(?:\s*{_SPECIAL}(?:{_ROLE}(?=\n|<))?)+\n*")
_USER_TURN = re.compile(rf"(?:{_SPECIAL}user(?:\n|{_SPECIAL})|<[|｜][Uu]ser[|｜]>)\n*")
_LONGEST_OPENING = 600  # characters; a template's own system message is shorter


class _Turn(msgspec.Struct):
    role: str = "user"
    content: str | None = None
    speaker: str = msgspec.field(name="from", default="")  # this and the next are ShareGPT's
    value: str = ""


class _Entry(msgspec.Struct):
    prompt: str = ""
    messages: list[_Turn] = []
    conversations: list[_Turn] | None = None
    input: "_Entry | None" = None
    expected_output_len: int | None = None
    output_tokens: int | None = None
    output_len: int | None = None
    output_length: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_new_tokens: int | None = None

    def stated_length(self) -> int | None:
        lengths = [self.expected_output_len, self.output_tokens, self.output_len, self.output_length]
        lengths += [self.max_tokens, self.max_completion_tokens, self.max_new_tokens]
        return next((length for length in lengths if length is not None), None)


@dataclass(frozen=True)
class DatasetPrompt:
    text: str
    output_len: int | None = None
    reply: str = ""  # the answer that it once got


def read_dataset(path: Path) -> list[DatasetPrompt]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read the dataset {path}: {error}") from None
    prompts = []
    for where, source in _entries(path, text):
        try:
            entry = msgspec.json.decode(source, type=_Entry, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(f'{where}: {error}; each entry is like {{"prompt": "...", "max_tokens": 128}}') from None
        if prompt := _prompt(entry, where):
            prompts.append(prompt)
    if not prompts:
        raise UserError(f"the dataset {path} holds no prompts")
    return prompts


def template_opening(prompt: str) -> int:
    """The length of the chat template's opening, in a prompt that already has one, or else 0."""
    opening = _OPENING.match(prompt)
    if not opening:
        return 0
    user_turn = _USER_TURN.search(prompt, 0, _LONGEST_OPENING)
    return user_turn.end() if user_turn else opening.end()


def _entries(path: Path, text: str) -> Iterator[tuple[str, str | msgspec.Raw]]:
    if not re.match(r"\s*\[", text):
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            if line.strip():
                yield f"{path}:{number}", line
        return
    try:
        items = msgspec.json.decode(text, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: {error}; give one JSON list, or an object on each line") from None
    for number, item in enumerate(items, 1):
        yield f"{path}: entry {number}", item


def _prompt(entry: _Entry, where: str) -> DatasetPrompt | None:
    request = entry.input or entry
    length = request.stated_length()
    if length is None:
        length = entry.stated_length()
    if length is not None and not 1 <= length <= MAX_TOKENS:
        raise UserError(f"{where}: the output length must be from 1 to {MAX_TOKENS:,}, not {length}")
    if entry.conversations is not None:
        return _first_exchange(entry.conversations, length)
    said = [turn.content for turn in request.messages if turn.role == "user" and turn.content]
    text = said[-1] if said else request.prompt
    if not text:
        raise UserError(f'{where}: no prompt; give "prompt", a user\'s message in "messages", or "conversations"')
    return DatasetPrompt(text, length)


def _first_exchange(turns: list[_Turn], length: int | None) -> DatasetPrompt | None:
    """ShareGPT has conversations that are empty or start with an answer, so one without an exchange is no error."""
    for question, reply in itertools.pairwise(turns):
        if question.speaker in ("human", "user") and question.value and reply.value:
            return DatasetPrompt(question.value, length, reply.value)
    return None
