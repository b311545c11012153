"""Copy what the load generator needs from a model's tokenizer into a folder.

This runs inside the engine's image, which may be the only place that sees the model, or that has the code for its
tokenizer or chat format. It needs no library unless the model's own files fall short.
"""

import argparse
import dataclasses
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from srtslurm.errors import UserError
from srtslurm.loadgen import tokenizer as files
from srtslurm.loadgen.tokenizer import CONVERSATION, Template
from srtslurm.rundir.files import publish, write_json

T = TypeVar("T")

# These only work around versions of transformers that cannot load the model's tokenizer.json, which is read directly.
_PLAIN = (None, "auto", "hf", "glm_moe_dsa")


def export(model: str, output: Path, custom: str | None = None, mode: str | None = None) -> None:
    folder = files.locate(model)
    choice = next((value for value in (custom, mode) if value not in _PLAIN), None)
    if (output / "config.json").exists() or output.resolve() == folder.resolve():
        raise UserError(f"{output} holds a model, whose files would be replaced; export to a folder of its own")
    for name in (*files.MODEL_FILES, files.TEMPLATE_FILE, files.VOCABULARY_FILE):
        (output / name).unlink(missing_ok=True)  # an earlier export's files would be mixed with these
    has_json = (folder / "tokenizer.json").exists()
    if has_json and choice and "deepseekv4" in choice.lower().replace("_", ""):
        before, after = _deepseek_v4_template(model, folder, choice)
        write_json(output / files.TEMPLATE_FILE, {"before": before, "after": after})
    elif choice or not has_json:
        _export_vocabulary(_load(model, choice), output)
        return
    for name in files.MODEL_FILES:
        if (folder / name).exists():
            publish(output / name, (folder / name).read_bytes())


def _export_vocabulary(tokenizer: Any, output: Path) -> None:
    special = set(getattr(tokenizer, "all_special_ids", ()))
    text = tokenizer.decode([token for token in range(tokenizer.vocab_size) if token not in special])
    try:
        template = _render(tokenizer)
    except Exception as error:  # the load generator refuses later, if the load needs a template
        print(f"the tokenizer has no usable chat template: {files.first_line(error)}", file=sys.stderr)
        template = None
    # transformers' slow tokenizers take another, far slower path when given an option, so subtract instead.
    added = len(tokenizer.encode(""))
    vocabulary = files.count_words(text, lambda text: len(tokenizer.encode(text)) - added, template)
    write_json(output / files.VOCABULARY_FILE, dataclasses.asdict(vocabulary))


def _load(model: str, choice: str | None) -> Any:
    """The tokenizer that the image's code makes: by class path, by vLLM's mode, or by transformers' own choice."""
    if choice and "." in choice:
        return _first_that_works(f"load {choice}", [lambda: _from_class(choice, model)])
    if choice and choice != "slow":
        return _first_that_works(f"load the tokenizer in mode {choice}", _vllm_loaders(model, choice))
    options = {"use_fast": False} if choice else {}
    return _first_that_works(
        f"load the tokenizer of {model}", [lambda: _from_class("transformers.AutoTokenizer", model, **options)]
    )


def _from_class(path: str, model: str, **options: Any) -> Any:
    module, _, name = path.rpartition(".")
    # The engine is about to run the same model's code, in the same container.
    return getattr(importlib.import_module(module), name).from_pretrained(model, trust_remote_code=True, **options)


def _vllm_loaders(model: str, mode: str) -> list[Callable[[], Any]]:
    def load(module: str) -> Any:
        return importlib.import_module(module).get_tokenizer(model, tokenizer_mode=mode, trust_remote_code=True)

    return [lambda: load("vllm.tokenizers"), lambda: load("vllm.transformers_utils.tokenizer")]


def _render(tokenizer: Any) -> Template:
    return files.split_template(tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False))


def _deepseek_v4_template(model: str, folder: Path, choice: str) -> Template:
    """DeepSeek-V4's chat format is a program. vLLM's copy has defaults of its own; SGLang's follows the environment."""
    env = os.environ
    goal = "find DeepSeek-V4's chat format"
    if "vllm" in choice.lower() or ("sglang" not in choice.lower() and importlib.util.find_spec("vllm")):
        return _render(_first_that_works(goal, _vllm_loaders(model, "deepseek_v4")))
    setting = env.get("SGLANG_DEFAULT_THINKING", env.get("SGLANG_ENABLE_THINKING", ""))
    thinking = setting.strip().lower() in ("1", "true", "yes", "on")
    effort = env.get("SGLANG_DSV4_REASONING_EFFORT", env.get("SGLANG_REASONING_EFFORT", "")).strip()
    if not thinking or effort != "max":
        return "<｜begin▁of▁sentence｜><｜User｜>", "<｜Assistant｜>" + ("<think>" if thinking else "</think>")
    # The highest effort adds an instruction, whose words only the program has. SGLang 1.0 no longer ships it.
    programs = [
        lambda: importlib.import_module("sglang.srt.entrypoints.openai.encoding_dsv4").encode_messages,
        lambda: runpy.run_path(str(folder / "encoding" / "encoding_dsv4.py"))["encode_messages"],
    ]
    messages = [{"role": "system", "content": ""}, *CONVERSATION]
    return files.split_template(
        _first_that_works(goal, programs)(messages, thinking_mode="thinking", reasoning_effort="max")
    )


def _first_that_works(goal: str, ways: Sequence[Callable[[], T]]) -> T:
    reasons = []
    for way in ways:
        try:
            return way()
        except Exception as error:  # other projects' code, in versions that we cannot know
            reasons.append(files.first_line(error))
    raise UserError(
        f"cannot {goal} in this image ({'; '.join(dict.fromkeys(reasons))}); "
        "correct benchmark.custom_tokenizer or tokenizer_mode, or use an image that supports the model"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder or a hub name")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--custom-tokenizer", help="glm_moe_dsa, a DeepSeek-V4 adapter, or module.Class")
    parser.add_argument("--tokenizer-mode", help="auto, slow, or one of vLLM's modes")
    args = parser.parse_args()
    try:
        export(args.model, args.output, args.custom_tokenizer, args.tokenizer_mode)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
