import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from srtslurm.errors import UserError
from srtslurm.loadgen import prompts, tokenizer
from srtslurm.loadgen.spec import Load


def make(count=200, **changes):
    load = Load(**{"url": "", "model": "", "output": "", "isl": 300, "osl": 50, "concurrencies": [1]} | changes)
    batch = prompts.prepare(load, prompts.generator(0)).batch(count, prompts.generator(1))
    return batch, [json.loads(b'"%b"' % batch.text(i)) for i in range(count)]


def encoder(folder):
    opened = tokenizer._open_tokenizer(folder)
    return lambda text: opened.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("isl", [6, 300, 9000])
@pytest.mark.parametrize("template", [True, False])
def test_prompts_have_exactly_their_stated_lengths(tokenizer_dir, isl, template):
    batch, texts = make(40, tokenizer=str(tokenizer_dir), isl=isl, chat_template=template, range_ratio=1)
    encode = encoder(tokenizer_dir)
    assert [len(encode(text)) for text in texts] == list(batch.input_lens) == [isl] * 40
    assert {text.startswith("<s><user>") and text.endswith("<end><bot>") for text in texts} == {template}


@pytest.mark.slow
def test_prompts_from_a_real_tokenizer_are_runs_of_consecutive_ids(tool):
    batch, texts = make(tokenizer=str(tool("tokenizer")), isl=4096)
    encoded = list(map(encoder(tool("tokenizer")), texts))
    assert max(abs(len(ids) - meant) for ids, meant in zip(encoded, batch.input_lens, strict=True)) <= 1
    assert sum(b == a + 1 for ids in encoded for a, b in itertools.pairwise(ids)) > 0.5 * sum(batch.input_lens)


def test_lengths_fill_the_range_and_plain_prompts_are_words():
    batch, texts = make(2000, isl=100, osl=10)
    assert set(batch.input_lens) == set(range(80, 101))
    assert set(batch.output_lens) == {8, 9, 10}
    assert [len(text.split()) for text in texts] == list(batch.input_lens)


def test_more_prompts_than_tokens_still_start_differently(tokenizer_dir):
    _, texts = make(20_000, tokenizer=str(tokenizer_dir), isl=20)
    encode = encoder(tokenizer_dir)
    assert len({tuple(encode(text)[:6]) for text in texts}) == len(texts)


def test_a_shared_prefix_is_the_share_asked_for():
    batch, texts = make(isl=200, range_ratio=1, prefix_ratio=0.5)
    assert [len({tuple(text.split()[:words]) for text in texts}) for words in (100, 101)] == [1, len(texts)]
    assert {len(text.split()) for text in texts} == set(batch.input_lens) == {200}


def test_a_dataset_takes_both_forms_as_saved_on_windows(tmp_path):
    chat = {"input": {"messages": [{"role": "system", "content": "x"}, {"role": "user", "content": "two"}]}}
    lines = [json.dumps({"prompt": "one\u2028é", "expected_output_len": 3}, ensure_ascii=False), "", json.dumps(chat)]
    (tmp_path / "d").write_text("\r\n".join(lines), encoding="utf-8-sig")
    batch, texts = make(6, dataset_path=str(tmp_path / "d"))
    assert {(t.split("\n")[1], n) for t, n in zip(texts, batch.output_lens, strict=True)} == {
        ("one\u2028é", 3),
        ("two", 50),
    }
    assert len({text[:16] for text in texts}) == 6


@pytest.mark.parametrize(
    "opening",
    [
        "",
        "<s><user>",
        "<|im_start|>system\nYou are helpful.<|im_end|>\n<|im_start|>user\n",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n",
        "<｜begin▁of▁sentence｜><｜User｜>",
        "[gMASK]<sop><|user|>",
        "<bos><start_of_turn>user\n",
        "<s>[INST]",
    ],
)
def test_a_prompt_that_holds_its_template_is_tagged_inside_it(tmp_path, opening):
    (tmp_path / "d").write_text(json.dumps({"prompt": opening + "users ask<|end|>"}))
    _, texts = make(3, dataset_path=str(tmp_path / "d"))
    assert len(set(texts)) == 3
    assert all(re.fullmatch(re.escape(opening) + r"( [a-p]{3}){4}\nusers ask<\|end\|>", text) for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_dataset_may_give_lengths_as_vllm_does(tmp_path, encoding):
    (tmp_path / "d").write_text('{"prompt": "é", "output_tokens": 7}\n', encoding)
    batch, (text,) = make(1, dataset_path=str(tmp_path / "d"))
    assert list(batch.output_lens) == [7] and text.endswith("\né")


def test_sharegpt_asks_for_answers_as_long_as_its_own(tmp_path, tokenizer_dir):
    turns = [
        {"from": "human", "value": "why?"},
        {"from": "gpt", "value": "that is so"},
        {"from": "human", "value": "x"},
    ]
    entries = [{"id": "a", "conversations": turns}, {"conversations": []}, {"conversations": turns[1:]}]
    (tmp_path / "d").write_text(json.dumps(entries, indent=1))
    dataset = {"dataset_path": str(tmp_path / "d"), "tokenizer": str(tokenizer_dir)}
    batch, texts = make(2, osl=0, **dataset)
    assert all(text.endswith("\nwhy?") for text in texts)
    assert set(batch.output_lens) == {len(encoder(tokenizer_dir)("that is so"))}
    assert set(make(2, osl=9, **dataset)[0].output_lens) == {9}
    with pytest.raises(UserError, match="give osl, or a tokenizer"):
        make(osl=0, **dataset | {"tokenizer": str(tmp_path)})


@pytest.mark.parametrize("line", ["{", '{"text": "a"}', '{"prompt": 3}', '{"prompt": "a", "max_tokens": -1}'])
def test_a_bad_dataset_line_is_named(tmp_path, line):
    (tmp_path / "d").write_text('{"prompt": "a"}\n' + line)
    with pytest.raises(UserError, match="/d:2: "):
        make(dataset_path=str(tmp_path / "d"))


def test_an_unusable_tokenizer_is_explained(tokenizer_dir, tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        make(tokenizer=str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        make(tokenizer=str(tmp_path))
    shutil.copy(tokenizer_dir / "tokenizer.json", tmp_path)
    with pytest.raises(UserError, match="has no chat template"):
        make(tokenizer=str(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('needs a system message') }}")
    with pytest.raises(UserError, match="needs a system message"):
        make(tokenizer=str(tmp_path))
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="not a usable tokenizer"):
        make(tokenizer=str(tmp_path))
    with pytest.raises(UserError, match="template alone takes 4"):
        make(tokenizer=str(tokenizer_dir), isl=4)


def export(model, output, *options, modules=None, env=None):
    """Run the export with no library but `modules`, which stand in for an engine image's."""
    image = output.parent / "image"
    for name, source in (modules or {}).items():
        (image / name).parent.mkdir(parents=True, exist_ok=True)
        (image / name).write_text(source)
    root = Path(prompts.__file__).parents[2]
    argv = [sys.executable, "-S", "-m", "srtslurm.loadgen.export", "--model", model, "--output", output, *options]
    return subprocess.run(argv, env={"PYTHONPATH": f"{root}:{image}", **(env or {})}, capture_output=True, text=True)


@pytest.mark.parametrize("options", [(), ("--custom-tokenizer", "glm_moe_dsa"), ("--tokenizer-mode", "auto")])
def test_a_usual_tokenizer_is_exported_without_any_library(tokenizer_dir, tmp_path, options):
    assert export(tokenizer_dir, tmp_path / "out", *options).returncode == 0
    assert make(tokenizer=str(tmp_path / "out"))[1] == make(tokenizer=str(tokenizer_dir))[1]


V4 = """
def encode_messages(messages, thinking_mode, reasoning_effort):
    return f"[{thinking_mode} {reasoning_effort}]{messages[-1]['content']}<bot>"
"""
SLOW = """
class AutoTokenizer:
    vocab_size, all_special_ids = 600, [0]
    from_pretrained = classmethod(lambda cls, model, **options: cls())
    def decode(self, ids): return "".join(" " + chr(97 + i // 26) + chr(97 + i % 26) for i in ids)
    def encode(self, text): return ["<s>", *text.split()]
    def apply_chat_template(self, messages, **options): return f"[own]{messages[0]['content']} <bot>"
def get_tokenizer(model, tokenizer_mode, **options):
    assert tokenizer_mode == "deepseek_v4"
    return AutoTokenizer()
"""


@pytest.mark.parametrize(
    ("option", "modules", "opening"),
    [
        (
            "--custom-tokenizer=sa_bench_tokenizers.sglang_deepseek_v4.SGLangDeepseekV4Tokenizer",
            {"sglang/srt/entrypoints/openai/encoding_dsv4.py": V4},
            "[thinking max]",
        ),
        (
            "--custom-tokenizer=sa_bench_tokenizers.vllm_deepseek_v4.VLLMDeepseekV4Tokenizer",
            {"vllm/tokenizers.py": SLOW},
            "[own]",
        ),
        ("--tokenizer-mode=deepseek_v4", {"vllm/tokenizers.py": SLOW}, "[own]"),
        ("--custom-tokenizer=deepseek_v4", {"../model/encoding/encoding_dsv4.py": V4}, "[thinking max]"),
        ("--custom-tokenizer=mine.AutoTokenizer", {"mine.py": SLOW}, "[own]"),
    ],
)
def test_a_custom_format_comes_from_the_image(tokenizer_dir, tmp_path, option, modules, opening):
    model = shutil.copytree(tokenizer_dir, tmp_path / "model")
    (tmp_path / "image").mkdir()
    env = {"SGLANG_DEFAULT_THINKING": "1", "SGLANG_DSV4_REASONING_EFFORT": "max"}
    done = export(model, tmp_path / "out", option, modules=modules, env=env)
    assert done.returncode == 0, done.stderr
    assert all(text.startswith(opening) and text.endswith("<bot>") for text in make(tokenizer=str(tmp_path / "out"))[1])


def test_deepseek_v4_needs_the_image_only_at_the_highest_effort(tokenizer_dir, tmp_path):
    assert export(tokenizer_dir, tmp_path / "out", "--custom-tokenizer=deepseek_v4").returncode == 0
    assert make(tokenizer=str(tmp_path / "out"))[1][0].endswith("<｜Assistant｜></think>")
    env = {"SGLANG_ENABLE_THINKING": "true", "SGLANG_REASONING_EFFORT": "max"}
    failed = export(tokenizer_dir, tmp_path / "out", "--custom-tokenizer=deepseek_v4", env=env)
    assert failed.returncode == 1 and "cannot find DeepSeek-V4's chat format" in failed.stderr


def test_a_model_without_tokenizer_json_is_counted_by_transformers(tmp_path):
    (tmp_path / "model").mkdir()
    failed = export(tmp_path / "model", tmp_path / "out")
    assert failed.returncode == 1 and "No module named 'transformers'" in failed.stderr
    assert export(tmp_path / "model", tmp_path / "out", modules={"transformers.py": SLOW}).returncode == 0
    batch, texts = make(tokenizer=str(tmp_path / "out"))
    assert [len(text.split()) for text in texts] == list(batch.input_lens)


def test_export_leaves_a_model_alone(tokenizer_dir):
    assert "folder of its own" in export(tokenizer_dir, tokenizer_dir).stderr
    assert (tokenizer_dir / "tokenizer.json").exists()
