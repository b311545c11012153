"""GPQA Diamond, MMLU and LongBench v2 as lm-eval tasks in which the model may reason, and then names a letter.

lm-eval loads a copy of this file in its own environment, so it imports nothing of ours.
"""

from __future__ import annotations

import importlib
import itertools
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

LETTERS = "ABCD"
_GPQA = "https://openaipublic.blob.core.windows.net/simple-evals/gpqa_diamond.csv"  # the copy that needs no login
_HUB = {"mmlu": ("cais/mmlu", "all", "test"), "longbenchv2": ("THUDM/LongBench-v2", None, "train")}
_ASK = "Think it through, then end your reply with a line of the form 'Answer: X', where X is A, B, C or D."
_ANSWER = re.compile(r"(?i:answer)(?:\s+is)?[\s:*$(\[]*(?:\\boxed\{)?(?:\\text\{)?\(?([A-D])\b")
_MOST_CHARACTERS_PER_TOKEN = 16

Row = dict[str, Any]


def load(kind: str, file: str | None, count: int | None, **settings: Any) -> Any:
    datasets = importlib.import_module("datasets")
    chosen = Path(__file__).with_name("chosen.json")  # the rehearsal chooses, while the model loads
    if not chosen.exists():
        if file or kind == "gpqa":
            source = file or _GPQA
            form = Path(source).suffix[1:].replace("jsonl", "json")
            # "None" and "NA" are answers here, not gaps.
            options = {"keep_default_na": False} if form == "csv" else {}
            rows = datasets.load_dataset(form, data_files=source, split="train", **options)
        else:
            rows = datasets.load_dataset(*_HUB[kind][:2], split=_HUB[kind][2])
        chosen.write_text(json.dumps(choose(kind, rows, count, settings)))
    return {"test": datasets.Dataset.from_list(json.loads(chosen.read_text()))}


def choose(kind: str, rows: Sequence[Row], count: int | None, settings: dict[str, Any]) -> list[Row]:
    """Choose the same questions every time, drawn from the whole set, which is sorted by subject."""
    rng = random.Random(0)
    drawn = (rows[index] for index in rng.sample(range(len(rows)), len(rows)))
    if kind == "longbenchv2":
        questions = _longbench(drawn, settings["categories"], settings["longest"], settings["tokenizer"])
    elif kind == "gpqa":
        questions = (_gpqa(row, rng) for row in drawn)
    else:
        questions = (_question(row["question"], row["choices"], LETTERS[row["answer"]]) for row in drawn)
    if not (found := list(itertools.islice(questions, count))):
        raise ValueError("no question is left; check the data, categories and max_context_length")
    return found


def _question(text: str, choices: Iterable[Any], letter: str) -> Row:
    listed = "\n".join(f"{LETTERS[index]}) {str(choice).strip()}" for index, choice in enumerate(choices))
    return {"prompt": f"{text.strip()}\n\n{listed}\n\n{_ASK}", "letter": letter}


def _gpqa(row: Row, rng: random.Random) -> Row:
    choices = [row[f"Incorrect Answer {number}"] for number in (1, 2, 3)]
    place = rng.randrange(4)
    choices.insert(place, row["Correct Answer"])
    return _question(row["Question"], choices, LETTERS[place])


def _longbench(rows: Iterable[Row], categories: list[str], longest: int, model: str) -> Iterator[Row]:
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(model, trust_remote_code=True)
    for row in rows:
        domain = re.sub(r"\W", "_", row["domain"].lower()).replace("repository", "repo")
        if categories and not domain.startswith(tuple(categories)):
            continue
        if len(row["context"]) < longest * _MOST_CHARACTERS_PER_TOKEN:
            text = f"<text>\n{row['context']}\n</text>\n\n{row['question']}"
            question = _question(text, (row[f"choice_{letter}"] for letter in LETTERS), row["answer"])
            if len(tokenizer.encode(question["prompt"])) <= longest:
                yield question


def score(question: Row, replies: list[str]) -> dict[str, float]:
    """Score the last answer given, and none that the model only thought of."""
    reply = replies[0].rpartition("</think>")[2].partition("<think>")[0]
    return {"acc": float(_ANSWER.findall(reply)[-1:] == [question["letter"]])}
