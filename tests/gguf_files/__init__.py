"""A tiny random GGUF model of each architecture, quantised by llama.cpp, and what llama.cpp makes of each.

`python -m tests.gguf_files.make` writes them. Reading them needs no llama.cpp.
"""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "data"
NAMES = ("qwen3moe", "granitemoe", "qwen35moe", "gpt-oss", "gemma4", "glm4moe", "deepseek2", "qwen4exp")
UNKNOWN_TO_LLAMA_CPP = "qwen4exp"
"""It is newer than the build that made these files, so it has no logprobs. It has qwen35moe's tokenizer."""
VOCABULARIES = ("qwen2", "qwen35", "gpt-4o", "gemma4", "refact", "glm4")
"""Files with no tensors, and with enough merges that splitting a text wrongly changes its tokens."""


def path(name):
    """Return a model's file, or the first part of it."""
    return min(FOLDER.glob(f"{name}*.gguf"))


def vocabulary_path(pre):
    return FOLDER / f"vocabulary-{pre}.gguf"


def logprobs(name):
    """Return some tokens, and llama.cpp's logprobs of what follows each: [tokens, vocabulary]."""
    with np.load(FOLDER / f"{name}.npz") as stored:
        return stored["tokens"].tolist(), stored["logprobs"].astype(np.float32)


def token_ids(name):
    """Return (text, llama.cpp's ids) for a model, or for "vocabulary-PRE". They begin with BOS if the file adds it."""
    return [tuple(case) for case in _answers(name)["token_ids"]]


def prompts(name):
    """Return (a chat request, llama-server's prompt). That leaves out a BOS which tokenizing will add."""
    return [tuple(case) for case in _answers(name)["prompts"]]


def _answers(name):
    return json.loads((FOLDER / f"{'qwen35moe' if name == UNKNOWN_TO_LLAMA_CPP else name}.json").read_bytes())
