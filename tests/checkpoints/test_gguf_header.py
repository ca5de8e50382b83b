"""Headers are read as the `gguf` package reads them, and anything unsound is refused by name."""

import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import gguf_files
from tests.checkpoints.gguf_writing import read_header, write
from vllm_rdna_moe.checkpoints.gguf import GgufError, is_gguf
from vllm_rdna_moe.checkpoints.gguf.header import Part
from vllm_rdna_moe.checkpoints.gguf.parser import parse

METADATA = {"a.count": 7, "a.eps": 1e-6, "a.flag": True, "a.list": [1, 2], "tokenizer.ggml.tokens": ["x", "é", ""]}
TENSORS = {
    "first": np.arange(6, dtype=np.float32).reshape(2, 3),
    "second": ("Q8_0", np.arange(2 * 3 * 68, dtype=np.uint8).reshape(2, 3, 68)),
    "third0": np.arange(16, dtype=np.float16),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "a.gguf", METADATA | {"general.alignment": 64}, TENSORS).read_bytes()


def parsed(data, size=None):
    """With a `size`, zeros follow the data, as in a file of that size."""
    part = Part("a.gguf", size=size or len(data), modified=None)
    return parse(part, lambda start, end: data[start:end].ljust(end - start, b"\0"))


def patched(data, after, skip, format, value):
    """Overwrite a number that lies `skip` bytes beyond some text."""
    at = data.index(after) + len(after) + skip
    return data[:at] + struct.pack(format, value) + data[at + struct.calcsize(format) :]


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss"])
def test_llama_cpps_files_read_as_the_package_reads_them(name):
    header, theirs = read_header(gguf_files.path(name)), gguf.GGUFReader(gguf_files.path(name))
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    ours = header.metadata | header.vocabulary
    assert {key: float(np.float32(each)) if type(each) is float else each for key, each in ours.items()} == fields
    assert "tokenizer.ggml.tokens" not in header.metadata
    assert list(header.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        stored = header.tensors[tensor.name]
        assert stored.shape == tuple(reversed(tensor.shape.tolist()))
        assert stored.read().shape[:-1] == stored.shape[:-1]
        assert stored.read().view(torch.uint8).numpy().tobytes() == tensor.data.tobytes()


def test_values_are_plain_and_tensors_are_views_of_one_mapping(tmp_path, sound):
    (tmp_path / "a model.GGUF").write_bytes(sound)
    header = read_header(tmp_path / "a model.GGUF")
    assert (header.metadata | header.vocabulary).items() >= METADATA.items()
    first, second = header.tensors["first"], header.tensors["second"]
    assert (second.format, second.shape) == ("q8_0", (2, 3, 64))
    views = first.read(), second.read()
    assert views[0].tolist() == TENSORS["first"].tolist() and views[1].tolist() == TENSORS["second"][1].tolist()
    assert views[1].data_ptr() - views[0].data_ptr() == second.offset - first.offset


def test_a_type_that_is_newer_than_the_package_is_read(sound):
    tensor = parsed(patched(sound, b"second", 28, "<I", 42).replace(b"GGUF\3\0\0\0\3", b"GGUF\3\0\0\0\2")).tensors
    assert (tensor["second"].format, tensor["second"].nbytes) == ("q2_0", 2 * 3 * 18)


DAMAGE = {
    "it is empty": lambda data: b"",
    "it is not a GGUF file": lambda data: b"PK\3\4" + data,
    "it is a web page": lambda data: b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>",
    "git-lfs pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "the format before GGUF": lambda data: b"tjgg" + data[4:],
    "big-endian": lambda data: patched(data, b"GGUF", 0, ">I", 3),
    "version 1 of GGUF": lambda data: patched(data, b"GGUF", 0, "<I", 1),
    "version 4 of GGUF": lambda data: patched(data, b"GGUF", 0, "<I", 4),
    "18,446,744,073,709,551,615 tensors": lambda data: patched(data, b"GGUF", 4, "<Q", 2**64 - 1),
    "1,000,000 keys": lambda data: patched(data, b"GGUF", 12, "<Q", 10**6),
    "bytes in a name": lambda data: patched(data, b"GGUF", 20, "<Q", 2**40),
    "items in its lists": lambda data: patched(data, b"a.list", 8, "<Q", 2**33),
    "has the unknown type 9": lambda data: patched(data, b"a.list", 4, "<I", 9),
    "has the unknown type 77": lambda data: patched(data, b"a.count", 0, "<I", 77),
    "bytes, and the limit is": lambda data: patched(data, b"ggml.tokens", 16, "<Q", 2**63),
    "is not UTF-8": lambda data: data.replace("é".encode(), b"\xff\xfe"),
    r"seco\\xffd' is not UTF-8": lambda data: data.replace(b"second", b"seco\xffd"),
    "'a.list' is empty or comes twice": lambda data: data.replace(b"a.flag", b"a.list"),
    "its alignment is 0": lambda data: patched(data, b"alignment", 4, "<I", 0),
    "its alignment is 48": lambda data: patched(data, b"alignment", 4, "<I", 48),
    "second comes twice": lambda data: data.replace(b"third0", b"second"),
    "dimensions in a tensor": lambda data: patched(data, b"second", 0, "<I", 2**31),
    r"second has the shape \(2, 3, 48\)": lambda data: patched(data, b"second", 4, "<Q", 48),
    r"second has the shape \(2, 0, 64\)": lambda data: patched(data, b"second", 12, "<Q", 0),
    "third0 does not begin where": lambda data: patched(data, b"second", 12, "<Q", 2**63),
    "second does not begin where": lambda data: patched(data, b"second", 32, "<Q", 0),
    "its header is cut short": lambda data: data[:100],
    "it is cut short: .* Finish its download": lambda data: data[:-33],
    "second has the type IQ1_S.* IQ2_XXS": lambda data: patched(data, b"second", 28, "<I", 19),
    "second has the type TQ2_0": lambda data: patched(data, b"second", 28, "<I", 35),
    "second has the type NVFP4.* Q4_K_M": lambda data: patched(data, b"second", 28, "<I", 40),
    "second has the unknown type 139.*ik_llama": lambda data: patched(data, b"second", 28, "<I", 139),
    r"tensor \\x1b\[2J\\nd has": lambda data: patched(data, b"second", 28, "<I", 19).replace(b"secon", b"\x1b[2J\n"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, sound, message):
    (tmp_path / "a.gguf").write_bytes(DAMAGE[message](sound))
    with pytest.raises(GgufError, match=rf"^rdna_moe: {tmp_path}/a.gguf: .*{message}"):
        read_header(tmp_path / "a.gguf")


def test_a_header_that_is_cut_anywhere_is_refused(sound):
    for size in range(1, parsed(sound).tensors["first"].offset + 1):
        with pytest.raises(GgufError):
            parsed(sound[:size])


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_mutated_header_is_refused_or_is_consistent_and_takes_little_memory(sound, data):
    mutated, size = bytearray(sound), data.draw(st.sampled_from([len(sound), 50 << 30]))
    places = st.integers(0, sound.index(b"third0") + 30)
    numbers = st.integers(0, 64).map(lambda bits: (2**bits - 1).to_bytes(8, "little"))
    for at, new in data.draw(
        st.lists(st.tuples(places, st.binary(min_size=1, max_size=1) | numbers), min_size=1, max_size=3)
    ):
        mutated[at : at + len(new)] = new
    tracemalloc.start()
    try:
        tensors = list(parsed(bytes(mutated), size).tensors.values())
    except GgufError as error:
        assert str(error).startswith("rdna_moe: a.gguf: ") and str(error).isprintable()
    else:
        edges = [edge for tensor in tensors for edge in (tensor.offset, tensor.offset + tensor.nbytes)]
        assert [*edges, size] == sorted([*edges, size]) and all(tensor.nbytes for tensor in tensors)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 200 << 20


@pytest.fixture
def parts(tmp_path):
    write(tmp_path / "m.gguf", METADATA, TENSORS, split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_any_part_names_the_whole_model_though_the_first_has_no_tensors(parts, tmp_path):
    assert len(parts) == 3
    (tmp_path / "link").symlink_to(parts[1].name)
    (tmp_path / "mmproj-F16.gguf").touch()
    for name in (*parts, tmp_path / "link", tmp_path):
        header = read_header(name)
        assert is_gguf(name) and list(header.tensors) == list(TENSORS) and header.metadata["a.count"] == 7
        assert header.tensors["third0"].read().tolist() == list(range(16))


def test_parts_may_be_links_to_blobs_as_in_the_hubs_cache(parts, tmp_path):
    for number, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{number}").name)
    assert list(read_header(parts[2]).tensors) == list(TENSORS)
    with pytest.raises(GgufError, match=r"blob1: its header calls it part 2 of 3.*NAME-00002-of-00003.gguf"):
        read_header(tmp_path / "blob1")


def test_a_missing_or_foreign_part_is_named(parts, tmp_path):
    (other := tmp_path / "other").mkdir()
    write(other / "m.gguf", {}, TENSORS | {"fourth": TENSORS["first"]}, split_max_tensors=2, small_first_shard=True)
    parts[2].unlink()
    with pytest.raises(GgufError, match=f"{parts[2].name}: this part of a split file is missing"):
        read_header(parts[0])
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(GgufError, match=f"{parts[2].name}: its header calls it part 2 of 3, and its name part 3"):
        read_header(parts[0])
    (other / parts[2].name).replace(parts[2])
    with pytest.raises(GgufError, match=f"{parts[2].name}: it is a part of another model"):
        read_header(parts[0])


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "clip"}, "part for images"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.type": "imatrix"}, "importance matrix"),
    ],
)
def test_a_file_that_goes_with_a_model_is_not_taken_for_one(tmp_path, metadata, message):
    with pytest.raises(GgufError, match=message):
        read_header(write(tmp_path / "a.gguf", metadata))


def test_a_folder_of_several_models_lists_them(tmp_path):
    for name in ("a-Q4_0.gguf", "a-Q8_0.gguf", "mmproj-a.gguf", "._a-Q4_0.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(GgufError, match=r"in this folder: a-Q4_0.gguf, a-Q8_0.gguf.$"):
        read_header(tmp_path)


def test_a_download_that_has_its_full_size_and_is_not_finished_is_refused(parts):
    parts[2].with_name(f"{parts[2].name}.aria2").touch()
    with pytest.raises(GgufError, match=f"{parts[2].name}: its download is not finished"):
        read_header(parts[0])


@pytest.mark.parametrize("target", ["gone.gguf", "a.gguf"])
def test_a_folders_link_that_leads_nowhere_is_named(tmp_path, target):
    (tmp_path / "a.gguf").symlink_to(target)
    with pytest.raises(GgufError, match=r"a\.gguf: there is no such file"):
        read_header(tmp_path)


def test_which_names_mean_gguf(tmp_path, monkeypatch, sound):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sha256-0123").write_bytes(sound)
    (tmp_path / "config.yaml").write_text("model: x")
    os.mkfifo("pipe")
    for folder, files in {"both": ("a.gguf", "model.safetensors"), "org/local-GGUF": ("config.json",)}.items():
        os.makedirs(folder)
        for name in files:
            (tmp_path / folder / name).touch()
    ours = ["sha256-0123", "absent.GGUF", "a/b.gguf", "org/repo:Q4_K_M", "org/repo-GGUF", "org/repo/sub/a b.gguf"]
    others = ["config.yaml", "pipe", "both", "org/local-GGUF", "org/repo", "org/gguf-tools", "s3://a/b", "", "x" * 5000]
    assert [name for name in ours + others if is_gguf(name)] == ours
    with pytest.raises(GgufError, match=r"absent\.GGUF: there is no such file"):
        read_header("absent.GGUF")
