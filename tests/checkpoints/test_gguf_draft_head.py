"""A draft head in a file of its own: how it is found, joined to its model, downloaded and refused."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants

from tests import gguf_files
from tests.checkpoints.gguf_writing import copy, draft_head, without_draft_head
from tests.checkpoints.test_gguf_folder import REPOSITORY, cache, hub, origin  # noqa: F401
from tests.checkpoints.uploads import FLASH_NEXT, FLASH_NEXT_HEAD, GEMMA_4_26B, QWEN3_6_35B
from vllm_rdna_moe.checkpoints.gguf import GgufError, download, folder_for, missing_bytes, open_model
from vllm_rdna_moe.checkpoints.gguf.architectures import describe
from vllm_rdna_moe.checkpoints.gguf.draft_head import with_draft_head
from vllm_rdna_moe.gguf_names import Draft

WHOLE = gguf_files.path("qwen35moe")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apart")
    return {
        "model": without_draft_head(WHOLE, folder / "model.gguf"),
        "shared": draft_head(WHOLE, folder / "shared.gguf"),
        "with copies": draft_head(WHOLE, folder / "copies.gguf", is_shared=False),
        "of another": draft_head(gguf_files.path("glm4moe"), folder / "other.gguf"),
    }


def laid_out(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)


def head_of(folder):
    return origin(folder).get("draft", {}).get("name")


def assert_is_the_whole_model(folder, whole=WHOLE):
    joined, expected = open_model(origin(folder), with_weights=True), open_model(origin(folder_for(whole)))
    written = json.loads((folder / "config.json").read_bytes())
    assert joined.config == expected.config == {key: written[key] for key in written.keys() - {"quantization_config"}}
    assert (folder / "tokenizer.json").read_bytes() == (folder_for(whole) / "tokenizer.json").read_bytes()
    assert list(joined.tensors) == list(expected.tensors)
    for name, source in joined.tensors.items():
        assert source.format == expected.tensors[name].format
        assert torch.equal(source.values(), expected.tensors[name].values()), name


@pytest.mark.parametrize(("name", "is_shared"), [("qwen4exp", True), ("qwen35moe", False), ("glm4moe", True)])
def test_a_model_and_its_head_are_the_file_that_held_both(tmp_path, name, is_shared):
    whole = gguf_files.path(name)
    model = without_draft_head(whole, tmp_path / "a.gguf")
    head = draft_head(whole, tmp_path / "b.gguf", is_shared=is_shared)
    assert len(open_model(origin(folder_for(model))).tensors) < len(open_model(origin(folder_for(whole))).tensors)
    assert_is_the_whole_model(folder_for(model, draft=Draft(str(head))), whole)


def test_a_head_that_is_named_replaces_the_models_own_and_one_beside_it_does_not(tmp_path, files):
    laid_out(tmp_path, {"mtp-tiny.gguf": files["shared"]})
    model = copy(WHOLE, tmp_path / "tiny.gguf")
    assert folder_for(model, draft=Draft()) == folder_for(model)
    stored = origin(folder_for(model, draft=Draft(str(tmp_path / "mtp-tiny.gguf"))))
    (tmp_path / "mtp-tiny.gguf").unlink()
    tensors = open_model(stored).tensors
    assert tensors["model.norm.weight"].values().any()
    with pytest.raises(GgufError, match=r"mtp-tiny\.gguf: it cannot be read"):
        tensors["mtp.fc.weight"].values()


@pytest.mark.parametrize(
    ("model", "others", "found"),
    [
        ("Tiny3.6-Q4_K_M.gguf", ["mtp-tiny3.6-BF16.gguf", "mtp-Tiny3.6-Q4_0.gguf", "mtp-Tiny3.6-Q8_0.gguf"], 1),
        ("Tiny3.6-UD-IQ2_S.gguf", ["mtp-Tiny3.6-Q2_K.gguf", "mtp-tiny3.6-Q4_K_M.gguf"], 1),
        ("Tiny3.6-BF16.gguf", ["mtp-Tiny3.6-BF16.gguf", "mtp-Tiny3.6-Q8_0.gguf"], 1),
        ("Q4/Tiny3.6-Q4_K_M.gguf", ["MTP/mtp-Tiny3.6-Q8_0.gguf", "MTP/mtp-Tiny3.6-shared-Q8_0.gguf"], 1),
        ("Tiny3.6/model.gguf", ["Tiny3.6/mtp/Tiny3.6-MTP-draft.gguf"], 0),
        ("Tiny3.6-Q4_K_M.gguf", ["mtp-Tiny3.5-Q8_0.gguf", "Tiny3.6-MTP-Q8_0.gguf", "dflash-Tiny3.6.gguf"], None),
    ],
)
def test_a_head_is_found_where_an_upload_keeps_it(tmp_path, files, model, others, found):
    laid_out(tmp_path, {model: files["model"]} | dict.fromkeys(others, files["shared"]))
    expected = None if found is None else str(tmp_path / others[found])
    assert head_of(folder_for(tmp_path / model, draft=Draft())) == expected


def test_strays_are_passed_over_and_matter_only_if_drafts_are_asked_for(tmp_path, files):
    laid_out(tmp_path, {"tiny.gguf": files["model"], "mtp-tiny-Q6_K.gguf": files["of another"]})
    (tmp_path / "mtp-tiny-Q4_0.gguf").write_bytes(files["shared"].read_bytes()[:-1000])
    (tmp_path / "mtp-tiny-Q5_0.gguf").symlink_to("nowhere")
    assert head_of(folder_for(tmp_path)) is None
    with pytest.raises(GgufError, match=r"mtp-tiny-Q4_0\.gguf: it is cut short"):
        folder_for(tmp_path, draft=Draft())
    laid_out(tmp_path, {"mtp-tiny-Q8_0.gguf": files["shared"]})
    assert head_of(folder_for(tmp_path, draft=Draft())) == str(tmp_path / "mtp-tiny-Q8_0.gguf")


def test_a_repositorys_head_is_downloaded_only_for_drafts_and_then_works_offline(hub, cache, files, monkeypatch):  # noqa: F811
    name, best = f"{REPOSITORY}:Q8_0", "MTP/mtp-tiny-shared-Q8_0.gguf"
    others = dict.fromkeys(("MTP/mtp-tiny-BF16.gguf", "MTP/mtp-tiny-Q8_0.gguf"), files["with copies"])
    hub.publish(REPOSITORY, {"Q8_0/tiny-Q8_0.gguf": files["model"], best: files["shared"], **others})
    download(origin(folder_for(name)))
    assert {file for file, *_ in hub.sent} == {"Q8_0/tiny-Q8_0.gguf"}

    hub.sent.clear()
    folder = folder_for(name, draft=Draft())
    assert head_of(folder) == f"{REPOSITORY}/{best}" and hub.sent == [(best, 0, 65536)]
    assert missing_bytes(origin(folder)) == files["shared"].stat().st_size
    download(origin(folder))
    shutil.rmtree(cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is_the_whole_model(folder_for(name, draft=Draft()))


def test_a_head_may_come_from_another_repository_and_one_that_is_here_is_preferred(hub, files):  # noqa: F811
    heads = {"MTP/mtp-tiny-shared-Q8_0.gguf": files["shared"], "MTP/mtp-tiny-Q4_K_M.gguf": files["with copies"]}
    hub.publish(REPOSITORY, {"tiny-Q8_0.gguf": files["model"], **heads})
    hub.publish("org/heads", {"tiny-MTP-Q8_0.gguf": files["shared"]}, branch="v1")
    chosen = {
        Draft(REPOSITORY): f"{REPOSITORY}/MTP/mtp-tiny-Q4_K_M.gguf",
        Draft(f"{REPOSITORY}:q8_0"): f"{REPOSITORY}/MTP/mtp-tiny-shared-Q8_0.gguf",
        Draft("org/heads:Q8_0", revision="v1"): "org/heads/tiny-MTP-Q8_0.gguf",
    }
    assert {draft: head_of(folder_for(files["model"], draft=draft)) for draft in chosen} == chosen
    with pytest.raises(GgufError, match=r"it has no draft head for Q6_K\. .* :Q4_K_M, :Q8_0"):
        folder_for(files["model"], draft=Draft(f"{REPOSITORY}:Q6_K"))
    assert_is_the_whole_model(folder_for(files["model"], draft=Draft(f"{REPOSITORY}/MTP/mtp-tiny-Q4_K_M.gguf")))
    assert head_of(folder_for(REPOSITORY, draft=Draft())) == f"{REPOSITORY}/MTP/mtp-tiny-Q4_K_M.gguf"


_WITHOUT_NGRAMS = dict.fromkeys(key for key in FLASH_NEXT.keys if key.startswith("ple.") or "per_layer" in key)
_COPIES = {"token_embd.weight": (2560, 248320), "output.weight": (2560, 248320)}
_OF_LLAMA_CPP = {"nextn_shared_target_tensors": None, "attention.compress_ratios": [0, 0, 0, 4] * 12 + [4]}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "context_length": 1 << 20}


@pytest.mark.parametrize(
    ("of_model", "keys", "tensors"),
    [
        ({}, {}, {}),
        ({}, _OF_LLAMA_CPP | _WITHOUT_NGRAMS, _COPIES),
        ({"attention.recurrent_layers": [True, True, True, False] * 12}, {"expert_group_count": 1}, {}),
        ({}, _YARN, {}),
        (_YARN, {}, {}),
    ],
)
def test_the_real_heads_of_flash_next_fit_and_change_nothing_else(of_model, keys, tensors):
    assert len(FLASH_NEXT_HEAD.tensors) == FLASH_NEXT_HEAD.count
    model = FLASH_NEXT.header(of_model)
    joined = describe(with_draft_head(model, FLASH_NEXT_HEAD.header(keys, tensors)))
    assert joined.config == describe(model).config | {"mtp_num_hidden_layers": 1}
    assert joined.tensors["mtp.layers.0.mlp.experts.down_proj.weight"].shape == (512, 2560, 640)


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        (GEMMA_4_26B, FLASH_NEXT_HEAD.header(), "its architecture is 'qwen4exp', and model.gguf can take only a head"),
        (QWEN3_6_35B, QWEN3_6_35B.header(), "it is not a draft head (MTP) alone"),
        (FLASH_NEXT, FLASH_NEXT_HEAD.header({"block_count": 65}), "the number of layers is 64, and not 48"),
        (
            FLASH_NEXT,
            FLASH_NEXT_HEAD.header({"expert_count": 256}),
            "it is the draft head of another model than model.gguf: qwen4exp.expert_count is 256, and not 512",
        ),
        (FLASH_NEXT, FLASH_NEXT_HEAD.header(tensors={"output.weight": (2560, 32768)}), "the shape of output.weight"),
        (FLASH_NEXT, FLASH_NEXT_HEAD.header(tensors={"d2t": (32768,)}), "nothing would use the tensor d2t"),
        (FLASH_NEXT, FLASH_NEXT_HEAD.header(tensors={"blk.48.attn_k.weight": None}), "it lacks the tensor blk.48"),
        (FLASH_NEXT, FLASH_NEXT_HEAD.header({"attention.clamp_kqv": 8.0}), "we do not know the key"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_its_own_name(model, draft, message):
    with pytest.raises(GgufError, match=f"^rdna_moe: head.gguf: .*{re.escape(message)}"):
        with_draft_head(model.header(), replace(draft, name="head.gguf"))
