"""`quality` of a GGUF file against a checkpoint, with stand-ins for their servers."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tests import gguf_files
from tests.measure.command import invoke
from vllm_rdna_moe.cli.measuring import quality as command
from vllm_rdna_moe.measure.server import probing, quality
from vllm_rdna_moe.measure.server.quality_results import FORMAT
from vllm_rdna_moe.serve import machine

FILE = str(gguf_files.path("qwen3moe"))
VOCABULARY = ["a", "b", "ab", " "]
# Each model's tokens, the pieces that it splits a text into, and the size to which its vocabulary is padded.
MODELS = {
    FILE: (VOCABULARY, ["ab", " "], 8),
    "org/original": (VOCABULARY, ["a", "b", " "], 4),
    "org/stranger": (VOCABULARY[::-1], ["ab", " "], 4),
}


@pytest.fixture
def starts(monkeypatch, tmp_path):
    """A model's logits depend on the last token alone. List the models that are started."""
    started, logits = [], torch.randn(4, 4, generator=torch.Generator().manual_seed(0))

    def start(launch, *_):
        started.append(launch.model)
        return contextlib.nullcontext(SimpleNamespace(model=MODELS[launch.model], environment={}))

    def post(server, path, prompt=None, tokens=None, **_):
        vocabulary, pieces, _ = server.model
        if path == "/detokenize":
            return {"prompt": "".join(vocabulary[token] for token in tokens)}
        split = prompt.replace("ab", "+") if "ab" in pieces else prompt
        return {"tokens": [vocabulary.index(piece.replace("+", "ab")) for piece in split]}

    def read(server, scored, index):
        padded = torch.nn.functional.pad(logits[scored.windows[index]], (0, server.model[2] - 4), value=-30)
        torch.save(padded, scored.folder / f"{index}.pt")

    monkeypatch.setattr(machine, "isolated", lambda question, *arguments, variables: question(*arguments))
    monkeypatch.setattr(probing, "started", start)
    monkeypatch.setattr(probing, "post", post)
    monkeypatch.setattr(probing, "ask", lambda *_: {"context": 64, "vocabulary": 8, "device": "a stand-in"})
    monkeypatch.setattr(probing, "kernels", lambda server: [])
    monkeypatch.setattr(quality, "_confirm", lambda server: None)
    monkeypatch.setattr(quality, "_read", read)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("ab ab b a ab ba")
    (tmp_path / "file.env").write_text(f"SERVE_MODEL={FILE}\nVLLM_RDNA_MOE_EMULATE=gfx1030\n")
    return started


def compare(tmp_path, *arms):
    arms = [word for arm in arms for word in ("--arm", arm)]
    outcome = invoke(command, "file.env", *arms, "--text", "text", "--context", 32, "--keep", "kept", "-o", "out.json")
    return FORMAT.load(tmp_path / "out.json"), outcome


def test_a_file_has_only_its_epilogues_compared_by_default(starts, tmp_path):
    found, outcome = compare(tmp_path)
    assert outcome.exit_code == 0 and [arm.name for arm in found.arms] == ["fp32", "cas"]


def test_either_may_be_the_baseline_whose_tokens_the_other_reads(starts, tmp_path):
    arms = ("stock SERVE_MODEL=org/original", "recipe")
    for order, scored_tokens in ((arms, 14), (arms[::-1], 11), (arms, 14)):
        found, outcome = compare(tmp_path, "stock", *order)
        assert outcome.exit_code == 0, outcome.exception
        assert [arm.name for arm in found.arms] == list(order)
        assert (found.scored_tokens, found.arms[1].figures.kl) == (scored_tokens, 0)
    assert starts == ["org/original", FILE, FILE, "org/original"]  # The third run had all that it needed.


def test_a_model_with_other_tokens_is_not_compared(starts, tmp_path):
    found, _ = compare(tmp_path, "SERVE_MODEL=org/stranger")
    assert found.arms[1].problem == "its tokenizer has other tokens than the baseline's"
