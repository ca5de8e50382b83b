"""`rdna-moe quality`, but for its servers, which test_probed_server.py starts."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special, stats

from tests.measure.command import invoke
from vllm_rdna_moe.cli.measuring import quality
from vllm_rdna_moe.measure.server import divergence
from vllm_rdna_moe.measure.server import quality_results as stored
from vllm_rdna_moe.measure.server.quality import read_text
from vllm_rdna_moe.serve.console import UserError

SAMPLE = Path(__file__).with_name("samples") / "quality-v1.json"


def window(length, seed, noise=0.5):
    generator = torch.Generator().manual_seed(seed)
    baseline = (3 * torch.randn(length, 50, generator=generator)).half()
    arm = (baseline + noise * torch.randn(length, 50, generator=generator)).half()
    return torch.randint(50, (length,), generator=generator).tolist(), baseline, arm


def test_the_figures_are_scipys():
    windows = [window(70, seed=0), window(9, seed=1)]
    found = divergence.compare(windows)
    following = np.concatenate([tokens[1:] for tokens, _, _ in windows])
    p, q = (special.softmax(np.concatenate([each[i][:-1].double() for each in windows]), axis=1) for i in (1, 2))
    kl, same = stats.entropy(p, q, axis=1), p.argmax(1) == q.argmax(1)
    before, after = (1 / stats.gmean(each[np.arange(77), following]) for each in (p, q))
    assert (found.kl, found.kl_error, found.kl_99) == pytest.approx((kl.mean(), stats.sem(kl), np.quantile(kl, 0.99)))
    assert 0 < same.mean() < 1 and (found.top1, found.top1_error) == pytest.approx((same.mean(), stats.sem(same)))
    assert (found.perplexity, found.perplexity_change) == pytest.approx((after, after / before - 1))


def test_equal_logits_do_not_differ_even_where_a_token_is_ruled_out():
    tokens, baseline, _ = window(8, seed=0)
    baseline[:, next(iter(set(range(50)) - set(tokens)))] = -math.inf
    found = divergence.compare([(tokens, baseline, baseline)])
    assert (found.kl, found.top1, found.perplexity_change) == (0, 1, 0)


def test_logits_that_cannot_be_compared_are_named():
    tokens, baseline, arm = window(8, seed=0)
    with pytest.raises(ValueError, match="has 49 tokens, and the baseline's 50"):
        divergence.compare([(tokens, baseline, arm[:, 1:])])
    arm[2:4, 5] = math.nan
    with pytest.raises(ValueError, match="NaN or infinite at 2 of 7 tokens"):
        divergence.compare([(tokens, baseline, arm)])


def test_padding_of_the_vocabulary_is_no_difference():
    tokens, baseline, arm = window(8, seed=0)
    padded = torch.nn.functional.pad(arm, (0, 14), value=-10)
    assert divergence.compare([(tokens, baseline, padded)]) == divergence.compare([(tokens, baseline, arm)])
    assert divergence.compare([(tokens, padded, baseline)]) == divergence.compare([(tokens, arm, baseline)])
    with pytest.raises(ValueError, match="more than padding"):
        divergence.compare([(tokens, baseline, torch.nn.functional.pad(arm, (0, 14), value=5))])


def by_character(text, with_special):
    return [1] * with_special + list(map(ord, text)) + [2] * with_special


def test_windows_cover_the_start_of_the_text_and_each_opens_as_a_prompt_does(tmp_path):
    text = "a line\n" * 400 + "x" * 3000
    (tmp_path / "text").write_text(text)
    windows = read_text(tmp_path / "text", tokens=5500, window=101).windows(by_character)
    assert [(each[0], len(each)) for each in windows] == [(1, 101)] * 55
    assert "".join(chr(token) for each in windows for token in each[1:]) == text[:5500]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_saved_on_windows_is_the_same(tmp_path, encoding):
    (tmp_path / "text").write_text("Grüße,\nWelt\n", encoding=encoding, newline="\r\n")
    assert read_text(tmp_path / "text", 100, 100).contents == "Grüße,\nWelt\n"


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    (tmp_path / "text").write_text("€" * 10_000, encoding="utf-8")
    assert read_text(tmp_path / "text", 2, 8).contents == "€" * 42


def test_the_default_text_outlasts_the_default_tokens():
    assert len(read_text(None, 8192, 512).contents.split()) > 4 * 8192


@pytest.mark.parametrize(
    ("data", "message"),
    [(b" \r\n", "is empty"), (b"GGUF\0\0", "not a text file"), (b"caf\xe9 noir", "not UTF-8"), (b"a", "too short")],
)
def test_a_text_that_will_not_do_is_named(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "text", 100, 100).windows(lambda text, _: list(map(ord, text)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a recipe"),
        (["demo", "--arm", "fast"], "--arm 'fast'"),
        (["demo", "--arm", "cas", "--arm", "CAS"], "given twice"),
        (["demo", "--arm", "http://127.0.0.1:8080"], "a running server does not give"),
        (["demo", "--text", "no such file"], "No such file"),
        (["demo", "--tokens", 1], "--tokens"),
    ],
)
def test_a_bad_option_is_named_before_any_server_starts(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    outcome = invoke(quality, *arguments)
    assert message in f"{outcome.exception} {outcome.output}" and not any(tmp_path.iterdir())


def test_version_1_opens_whole(tmp_path):
    stored.FORMAT.save(stored.FORMAT.load(SAMPLE), tmp_path / "again.json")
    saved = json.loads(SAMPLE.read_text())
    assert json.loads((tmp_path / "again.json").read_text()) == saved
    shown = invoke(quality, "--show", SAMPLE).stdout
    assert all(f"{arm['figures']['perplexity']:.3f}" in shown for arm in saved["arms"])
    (tmp_path / "bad.json").write_text(json.dumps(saved | {"scored_tokens": None}))
    assert "damaged at scored_tokens" in str(invoke(quality, "--show", tmp_path / "bad.json").exception)


def test_kept_logits_are_not_reused_once_the_config_file_is_edited(tmp_path):
    from types import SimpleNamespace

    from vllm_rdna_moe.measure.server.quality import _key
    from vllm_rdna_moe.serve.recipe import Launch

    def key(dtype):
        (tmp_path / "more.yaml").write_text(f"kv-cache-dtype: {dtype}\n")
        launch = Launch("org/model", ("--config", str(tmp_path / "more.yaml")), {})
        return _key(launch, SimpleNamespace(sha256="0", tokens=8, window=8))

    assert key("auto") == key("auto") != key("fp8")


@pytest.mark.parametrize(
    ("model", "file"),
    [("a.gguf", "a.gguf"), ("a-00001-of-00002.gguf", "a-00002-of-00002.gguf"), ("", "model.safetensors")],
)
def test_kept_logits_are_not_reused_once_a_file_is_replaced(tmp_path, model, file):
    from types import SimpleNamespace

    from vllm_rdna_moe.measure.server.quality import _key
    from vllm_rdna_moe.serve.recipe import Launch

    def key():
        return _key(Launch(str(tmp_path / model), (), {}), SimpleNamespace(sha256="0", tokens=8, window=8))

    (tmp_path / file).write_bytes(b"Q8_0 weights")
    before = key()
    (tmp_path / "quality.json").touch()
    assert key() == before
    (tmp_path / file).write_bytes(b"Q2_K")
    assert key() != before
