"""All that prompts need from a tokenizer: its vocabulary as counted words, and the chat template's two ends.

export.py imports this inside engine images, so libraries are imported where they are used.
"""

import itertools
import json
import re
import string
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from srtslurm.errors import UserError

# What export.py writes where the model's own files are not enough.
VOCABULARY_FILE = "srtslurm_vocabulary.json"
TEMPLATE_FILE = "srtslurm_template.json"
MODEL_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")

PLACEHOLDER = "SRTSLURMPROMPT"
CONVERSATION = [{"role": "user", "content": PLACEHOLDER}]

Template = tuple[str, str]  # what goes before and after a user's message


@dataclass(frozen=True)
class Vocabulary:
    """Token ids 0, 1, 2... decoded, and cut before each space that starts a word.

    Tokenizers do not merge across such a space, so any run of `words` is as long as the sum of its `counts`.
    """

    words: list[str]
    counts: list[int]
    template: Template | None = None
    template_tokens: int = 0


def plain_words() -> Vocabulary:
    """For the simulator, which counts words."""
    words = [" " + "".join(letters) for letters in itertools.product(string.ascii_lowercase[:16], repeat=3)]
    return Vocabulary(words, [1] * len(words))


def count_words(text: str, count: Callable[[str], int], template: Template | None) -> Vocabulary:
    words = re.split(r"(?= [^\W\d_])", text)
    words = [*words[1:-1], words[-1] + words[0]]  # the text is a cycle
    if len(words) < 16:
        raise UserError("the tokenizer's vocabulary has too few words to make prompts from; use a dataset")
    # Some tokenizers add a space to the start of a text. Where one does, count each word as it is after another.
    lead = "" if count("a") + count(" a") == count("a a") else "a"
    lead_tokens = count(lead)
    counts = [count(lead + word) - lead_tokens for word in words]
    template_tokens = count(" a".join(template)) - 1 if template else 0
    return Vocabulary(words, counts, template, template_tokens)


def load_vocabulary(name: str, with_template: bool) -> Vocabulary:
    folder = locate(name)
    if (folder / VOCABULARY_FILE).exists():
        saved = read_json(folder / VOCABULARY_FILE)
        if with_template and saved["template"]:
            return Vocabulary(saved["words"], saved["counts"], tuple(saved["template"]), saved["template_tokens"])
        return Vocabulary(saved["words"], saved["counts"])
    tokenizer = _open_tokenizer(folder)
    text = tokenizer.decode(list(range(tokenizer.get_vocab_size(with_added_tokens=False))), skip_special_tokens=True)
    template = _read_template(folder) if with_template else None
    return count_words(text, lambda text: len(tokenizer.encode(text, add_special_tokens=False)), template)


def count_tokens(name: str, texts: list[str]) -> list[int]:
    tokenizer = _open_tokenizer(locate(name))
    return [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]


def locate(name: str) -> Path:
    """The folder of a tokenizer given by path or by hub name."""
    path = Path(name).expanduser()
    if path.exists():
        return path.parent if path.name == "tokenizer.json" else path
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"tokenizer {name}: no such folder")
    try:
        from huggingface_hub import snapshot_download, try_to_load_from_cache

        cached = try_to_load_from_cache(name, "tokenizer_config.json")  # compute nodes seldom reach the hub
        if isinstance(cached, str) and Path(cached).with_name("tokenizer.json").exists():
            return Path(cached).parent
        return Path(snapshot_download(name, allow_patterns=[*MODEL_FILES, "encoding/*.py"]))
    except Exception as error:  # the hub's client raises its HTTP library's errors, which differ by version
        raise UserError(f"tokenizer {name}: no such folder, and the hub said: {first_line(error)}") from None


def _open_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    path = folder / "tokenizer.json"
    if not path.exists():
        raise UserError(
            f"{folder} has no tokenizer.json; where the model's own code can be imported, run "
            f"`python -m srtslurm.loadgen.export --model {folder} --output DIR`, and use DIR as the tokenizer"
        )
    try:
        tokenizer: Any = Tokenizer.from_file(str(path))
        if hasattr(tokenizer, "compile"):  # from 1.0
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
        tokenizer.no_padding()
        tokenizer.no_truncation()
    except Exception as error:  # the library raises plain Exception
        raise UserError(f"{path} is not a usable tokenizer: {first_line(error)}") from None
    return tokenizer


def template_source(folder: Path) -> str | None:
    """The model's Jinja chat template, from whichever of its three usual places holds it."""
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = read_json(folder / name).get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if source:
            return str(source)
    return None


def _read_template(folder: Path) -> Template | None:
    if saved := read_json(folder / TEMPLATE_FILE):
        return saved["before"], saved["after"]
    source = template_source(folder)
    if source is None:
        return None
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    # The dialect that transformers defines. Its `generation` tag only marks text, for training.
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    special = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in read_json(folder / "tokenizer_config.json").items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    try:
        text = jinja.from_string(source).render(
            messages=CONVERSATION, add_generation_prompt=True, tools=None, documents=None, **special
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"{folder}: the chat template failed: {first_line(error)}") from None
    return split_template(text)


def split_template(rendered: str) -> Template:
    """The two ends of CONVERSATION as a template rendered it."""
    if rendered.count(PLACEHOLDER) != 1:
        raise UserError("the chat template does not hold the user's message exactly once; turn the template off")
    before, after = rendered.split(PLACEHOLDER)
    return before, after


def read_json(path: Path) -> dict[str, Any]:
    """An optional JSON object."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a readable JSON object: {error}") from None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
