"""The folder that stands for a GGUF model, from a file on disk or from a stand-in for the hub."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from huggingface_hub import constants

from tests import gguf_files
from tests.checkpoints import hub as hubs
from tests.checkpoints.gguf_writing import copy
from vllm_rdna_moe.checkpoints.gguf import (
    GgufError,
    download,
    folder_for,
    missing_bytes,
    open_model,
    parser,
    tokenizer_for,
)

MODEL = gguf_files.path("qwen3moe")
REPOSITORY = "org/tiny-GGUF"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path):
    with hubs.running(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "split").mkdir()
    copy(MODEL, tmp_path / "split/tiny-UD-Q4_K_XL.gguf", split_max_tensors=15, small_first_shard=True)
    return {f"UD-Q4_K_XL/{path.name}": path for path in sorted((tmp_path / "split").iterdir())}


def origin(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


def values(model):
    return torch.cat([source.values().flatten() for name, source in model.tensors.items() if "experts" not in name])


def test_a_file_is_parsed_once_however_many_start_and_nothing_is_written_beside_it(tmp_path, cache):
    (tmp_path / "models").mkdir()
    path = shutil.copy(MODEL, tmp_path / "models/my model.GGUF")
    with mock.patch.object(parser, "parse", wraps=parser.parse) as parse, ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(folder_for, [path] * 4))
        model = open_model(origin(folder), with_weights=True)
    assert parse.call_count == 1
    assert model.config["model_type"] == "qwen3_moe" and values(model).isfinite().all()
    assert origin(folder)["name"] == str(path) and folder.is_relative_to(cache)
    assert os.listdir(tmp_path / "models") == ["my model.GGUF"]
    assert missing_bytes(origin(folder)) == 0


def test_the_folder_follows_a_file_that_changes_or_moves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = copy(MODEL, tmp_path / "a.gguf", {"qwen3moe.context_length": 1000})
    first, before = folder_for("a.gguf"), path.stat()
    copy(MODEL, path, {"qwen3moe.context_length": 2000})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` would leave it.
    assert path.stat().st_size == before.st_size
    assert open_model(origin(folder_for("a.gguf"))).config["max_position_embeddings"] == 2000
    with pytest.raises(GgufError, match="it has changed since its header was read"):
        values(open_model(origin(first), with_weights=True))

    (tmp_path / "elsewhere").mkdir()
    path.rename(tmp_path / "elsewhere/a.gguf")
    monkeypatch.chdir(tmp_path / "elsewhere")
    moved = origin(folder_for("a.gguf"))
    monkeypatch.chdir("/")
    assert values(open_model(moved, with_weights=True)).any()


def test_a_damaged_or_deleted_cache_is_made_again(cache):
    folder = folder_for(MODEL)
    whole, stored = (folder / "tokenizer.json").read_bytes(), origin(folder)
    (folder / "tokenizer.json").write_bytes(whole[:100])
    assert (folder_for(MODEL) / "tokenizer.json").read_bytes() == whole
    shutil.rmtree(cache)
    assert values(open_model(stored, with_weights=True)).any()


def test_a_cache_that_cannot_be_written_stops_nothing(cache):
    cache.write_text("Not a folder.")
    folder = folder_for(MODEL)
    assert (tokenizer_for(folder) / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert values(open_model(origin(folder), with_weights=True)).any()


def test_a_remote_model_is_judged_by_its_headers_and_then_downloads_once(hub, parts):
    commit = hub.publish(REPOSITORY, parts)
    sizes = {name: path.stat().st_size for name, path in parts.items()}
    stored = origin(folder_for(f"{REPOSITORY}:q4_k_xl"))
    assert hub.sent == [(name, 0, min(size, 65536)) for name, size in sizes.items()]
    assert hub.bytes_sent < sum(sizes.values()) / 4
    assert (stored["name"], stored["commit"]) == (f"{REPOSITORY}:q4_k_xl", commit)
    assert missing_bytes(stored) == sum(sizes.values())

    hub.requests.clear()
    with pytest.raises(GgufError, match="its weights have not been downloaded"):
        values(open_model(stored))
    assert not hub.requests

    hub.publish(REPOSITORY, dict.fromkeys(parts, b"A later upload, which a start that has begun must not see."))
    hub.sent.clear()
    with ThreadPoolExecutor(3) as workers:
        models = list(workers.map(lambda _: open_model(stored, with_weights=True), range(3)))
    assert sorted(hub.sent) == [(name, 0, size) for name, size in sizes.items()]
    expected = values(open_model(origin(folder_for(MODEL))))
    assert all(torch.equal(values(model), expected) for model in models)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_long_header_is_fetched_in_few_pieces(hub, tmp_path, takes_ranges):
    hub.takes_ranges = takes_ranges
    hub.publish(REPOSITORY, {"a.gguf": copy(MODEL, tmp_path / "a.gguf", {"general.tags": ["word"] * 20_000})})
    assert open_model(origin(folder_for(REPOSITORY))).config["model_type"] == "qwen3_moe"
    assert len(hub.sent) == 3
    assert not takes_ranges or hub.bytes_sent == 256 << 10


def test_a_download_needs_room_and_reports_its_progress(hub, parts):
    hub.publish(REPOSITORY, parts)
    total, pieces = sum(path.stat().st_size for path in parts.values()), []
    stored = origin(folder_for(REPOSITORY))
    hub.sent.clear()
    nearly_full = mock.patch("shutil.disk_usage", return_value=shutil.disk_usage("/")._replace(free=total - 1))
    with nearly_full, pytest.raises(GgufError, match=rf"its download takes .* more, and {hub.cache} has .* free"):
        download(stored)
    assert not hub.sent
    download(stored, on_bytes=pieces.append)
    assert sum(pieces) == total == hub.bytes_sent


def test_a_model_that_is_refused_does_not_download(hub, tmp_path):
    hub.publish(REPOSITORY, {"a.gguf": copy(MODEL, tmp_path / "a.gguf", {"general.architecture": "mamba"})})
    with pytest.raises(GgufError, match=f"{REPOSITORY}: its architecture is 'mamba'"):
        folder_for(REPOSITORY)
    assert hub.sent == [("a.gguf", 0, 65536)]


@pytest.mark.parametrize("way", ["HF_HUB_OFFLINE is set", "the hub cannot be reached"])
def test_what_was_downloaded_works_offline(hub, parts, cache, monkeypatch, way):
    name, files = f"{REPOSITORY}:UD-Q4_K_XL", parts | {"tiny-Q8_0.gguf": MODEL}
    hub.publish(REPOSITORY, files)
    hub.publish(REPOSITORY, files, branch="old")
    download(origin(folder_for(name)))
    download(origin(folder_for(f"{REPOSITORY}:Q8_0", revision="old")))
    hub.publish(REPOSITORY, files | {"README.md": b"News."})
    folder_for(name)  # The branch has now moved to a commit of which nothing was downloaded.
    shutil.rmtree(cache)
    hub.is_down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "OFFLINE" in way)

    assert missing_bytes(origin(folder_for(name))) == 0
    assert values(open_model(origin(folder_for(name)), with_weights=True)).any()
    assert origin(folder_for(f"{REPOSITORY}:Q8_0", revision="old"))["commit"] == hub.revisions[REPOSITORY, "old"][0]
    for absent, revision in ((f"{REPOSITORY}:Q2_K", None), (name, "old")):
        with pytest.raises(GgufError, match=f"have not all been downloaded, and {way}"):
            folder_for(absent, revision=revision)


def test_the_revision_the_folder_and_the_token_are_honoured_and_the_token_is_not_kept(hub, tmp_path):
    token = "hf_madeUpForThisTest"
    commit = hub.publish(REPOSITORY, {"a.gguf": MODEL}, branch="v1", token=token)
    hub.publish(REPOSITORY, {}, token=token)
    with pytest.raises(GgufError, match=r"no such repository on the hub\. If it is private, set HF_TOKEN"):
        folder_for(REPOSITORY, revision="v1")
    with pytest.raises(GgufError, match="it has no such revision"):
        folder_for(REPOSITORY, revision="v2", token=token)
    stored = origin(folder_for(REPOSITORY, revision="v1", download_dir=str(tmp_path / "disk"), token=token))
    assert values(open_model(stored, with_weights=True, token=token)).any()
    assert (tmp_path / f"disk/models--org--tiny-GGUF/snapshots/{commit}/a.gguf").read_bytes() == MODEL.read_bytes()
    assert not hub.cache.exists()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_range_follows_a_redirect_to_another_host_and_the_token_does_not(hub, lists_sizes):
    token, hub.lists_sizes = "hf_madeUpForThisTest", lists_sizes
    hub.publish(REPOSITORY, {"a.gguf": MODEL}, token=token)
    with hubs.serving(hub.cache) as hub.storage:
        hub.storage.revisions, hub.storage.tokens = hub.revisions, {REPOSITORY: None}
        stored = origin(folder_for(REPOSITORY, token=token))
        assert hub.storage.sent == [("a.gguf", 0, 65536)]
        assert values(open_model(stored, with_weights=True, token=token)).any()
    assert not hub.sent and hub.storage.authorisations == {None}


def test_a_download_through_xet_counts_each_byte_once_and_fails_in_one_line(hub):
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    def fails_halfway(*_, tqdm_class, **__):
        with XetDownloadProgressReporter(reconstruction_desc="", log_level=0, tqdm_class=tqdm_class) as reporter:
            counts = {"total_bytes": 200, "total_bytes_completed": 100, "total_transfer_bytes_completed": 90}
            rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
            reporter.update_progress(SimpleNamespace(**counts, **rates))
        raise RuntimeError("CAS service error: https://storage.example/a?Signature=madeUp")

    hub.publish(REPOSITORY, {"a.gguf": MODEL})
    stored, pieces = origin(folder_for(REPOSITORY)), []
    failing = mock.patch("huggingface_hub.file_download.http_get", fails_halfway)
    with failing, pytest.raises(GgufError, match=r"its download failed \(RuntimeError\)\.$"):
        download(stored, on_bytes=pieces.append)
    assert pieces == [100]


def test_a_download_outlives_its_upload(hub):
    name = f"{REPOSITORY}:Q8_0"
    commit = hub.publish(REPOSITORY, {"a-Q8_0.gguf": MODEL})
    download(origin(folder_for(name)))
    hub.publish(REPOSITORY, {"a-Q4_0.gguf": MODEL})
    assert origin(folder_for(name))["commit"] == commit
    hub.tokens.clear()
    assert values(open_model(origin(folder_for(name)), with_weights=True)).any()
    with pytest.raises(GgufError, match="no such repository"):
        folder_for(f"{REPOSITORY}:Q4_0")


def test_what_llama_cpp_has_downloaded_is_not_downloaded_again(hub, tmp_path, monkeypatch):
    commit = hub.publish(REPOSITORY, {"a.gguf": MODEL})
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    assert origin(folder_for(REPOSITORY))["download_dir"] is None
    (snapshot := tmp_path / f"llama/models--org--tiny-GGUF/snapshots/{commit}").mkdir(parents=True)
    shutil.copy(MODEL, snapshot / "a.gguf")
    hub.sent.clear()
    assert values(open_model(origin(folder_for(REPOSITORY)), with_weights=True)).any() and not hub.sent


UPLOADS = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q3_K_XL.gguf", "m.q4_k_s.GGUF", "m-BF16.gguf", "m-IQ2_S.gguf"),
    *("Q8_0/m-MTP-Q8_0.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "m-Q5_K_M-00001-of-00002.gguf"),
    *("mmproj-F16.gguf", "mmproj-m-Q8_0.gguf", "MTP/m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "imatrix.gguf"),
]


def test_tags_choose_files(hub):
    hub.publish(REPOSITORY, dict.fromkeys(UPLOADS, MODEL.read_bytes()))
    chosen = {
        "": "m-Q4_K_M.gguf",
        ":latest": "m-Q4_K_M.gguf",
        ":q4_k_m": "m-Q4_K_M.gguf",
        ":UD-Q4_K_M": "m-UD-Q4_K_M.gguf",
        ":Q3_K_XL": "m-UD-Q3_K_XL.gguf",
        ":Q4_K_S": "m.q4_k_s.GGUF",
        ":Q8_0": "Q8_0/m-MTP-Q8_0.gguf",
        "/b-Q6_K.gguf": "b-Q6_K.gguf",
        "/Q8_0/m-MTP-Q8_0.gguf": "Q8_0/m-MTP-Q8_0.gguf",
    }
    assert {ending: origin(folder_for(REPOSITORY + ending))["parts"][0]["path"] for ending in chosen} == chosen

    hub.sent.clear()
    choices = ":Q8_0, /a-Q6_K.gguf, /b-Q6_K.gguf, :BF16, :IQ2_S, :Q4_K_M, :Q5_K_M, :UD-Q3_K_XL, :UD-Q4_K_M, :q4_k_s."
    refused = {
        **dict.fromkeys((":F16", ":Q4_K", ":Q2_S", ":.*", "/c.gguf"), f"with one of these endings: {choices}"),
        ":Q6_K": f"several models for Q6_K. Write {REPOSITORY} with one of these endings: /a-Q6_K.gguf, /b-Q6_K.gguf.",
        ":Q5_K_M": "m-Q5_K_M-00002-of-00002.gguf: this part of a split file is missing",
    }
    for ending, message in refused.items():
        with pytest.raises(GgufError) as error:
            folder_for(REPOSITORY + ending)
        assert message in str(error.value)
    assert not hub.sent
