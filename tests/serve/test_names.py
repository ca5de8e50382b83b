"""What the name given to a command stands for."""

import re

import pytest

from vllm_rdna_moe.serve import names
from vllm_rdna_moe.serve.console import UserError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {"mine.conf": "SERVE_MODEL=m", "tiny/config.json": "{}", "tiny/a.safetensors": "", "empty/x": ""}
    for name, text in (files | {"sha256-12": "GGUF\3", "quants/My-Q4_0.gguf": "GGUF\3"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)


def test_recipes_and_models(tmp_path):
    assert [names.identify(name).name for name in ("Qwen3-30B", "demo.env", "~/mine.conf")] == [
        *("qwen3-30b", "demo", "mine")
    ]
    assert {names.identify(name) for name in ("tiny", "./tiny/", "tiny/config.json", "tiny/a.safetensors")} == {"tiny"}
    assert names.identify("~/tiny") == str(tmp_path / "tiny")
    assert names.identify("Qwen/Qwen3-30B-A3B-GPTQ-Int4") == "Qwen/Qwen3-30B-A3B-GPTQ-Int4"


@pytest.mark.parametrize(
    ("name", "model", "short"),
    [
        ("./quants/My-Q4_0.gguf", "quants/My-Q4_0.gguf", "my-q4_0"),
        ("quants/", "quants", "my-q4_0"),
        ("sha256-12", "sha256-12", "sha256-12"),
        ("org/Big-3.6-GGUF:UD-Q2_K_XL", "org/Big-3.6-GGUF:UD-Q2_K_XL", "big-3.6-ud-q2_k_xl"),
        ("hf.co/org/Big-GGUF:Q8_0", "org/Big-GGUF:Q8_0", "big-q8_0"),
        (
            "https://huggingface.co/org/Big-GGUF/resolve/main/Q8_0/Big-Q8_0-00002-of-00003.gguf?download=true",
            "org/Big-GGUF/Q8_0/Big-Q8_0-00002-of-00003.gguf",
            "big-q8_0",
        ),
    ],
)
def test_gguf_models_and_their_served_names(name, model, short):
    assert (names.identify(name), names.short_name(model)) == (model, short)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.gguf", "there is no file or folder model.gguf"),
        ("quants/My-Q4_1.gguf", "there is no file or folder quants/My-Q4_1.gguf; did you mean quants/My-Q4_0.gguf?"),
        ("./quants/My-Q4_0", "did you mean quants/My-Q4_0.gguf?"),
        (".", "holds no config.json; did you mean quants/My-Q4_0.gguf?"),
        ("Qwen3-30B-A3B", "did you mean qwen3-30b?"),
        ("recipes/other.env", "nor one of the recipes demo, "),
        ("empty", "empty holds no config.json"),
        ("./absent", "there is no file or folder ./absent"),
        ("$HOME/tiny", "a recipe expands ~ and no variable"),
    ],
)
def test_anything_else_is_told_what_to_use(name, message):
    with pytest.raises(UserError, match=re.escape(message)):
        names.identify(name)
