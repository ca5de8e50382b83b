"""Reads the header of one file with the `gguf` package's reader, which is given the checks that it lacks.

That reader trusts every count, makes two numpy arrays for each token, and needs the whole file on disk. This one
checks a count before it is used, takes a list in one pass, and asks for only the bytes that it reaches.
"""

import struct
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType, Keys
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS, ReaderField

from ...weights.formats import BLOCK_FORMATS
from .header import PLAIN, GgufError, Header, Part, StoredTensor

Fetch = Callable[[int, int], bytes]
"""Gives a file's bytes from a start up to an end."""

# Far above any real header. Gemma 4's, with 262,144 tokens and twice as many merges, is about 16 MB.
MAX_HEADER_BYTES = 64 << 20
MAX_LIST_ITEMS = 3_000_000  # In all its lists together. Gemma 4 has about 1,300,000.
MAX_KEYS = 1 << 12
MAX_TENSORS = 1 << 15
MAX_NAME_BYTES = 1 << 10
MAX_DIMENSIONS = 4  # ggml's own limit.

# By their numbers. Q2_0 is newer than the package.
_TYPES = {42: "q2_0"} | {kind.value: kind.name.lower() for kind in GGMLQuantizationType}
_FLOATS = {"f32": "fp32", "f16": "fp16"}
_NEAREST = {
    **dict.fromkeys(("iq1_s", "iq1_m", "q1_0"), "IQ2_XXS"),
    **dict.fromkeys(("tq1_0", "tq2_0"), "Q2_K"),
    **dict.fromkeys(("q8_1", "q8_k", "f64"), "Q8_0"),
}
_VOCABULARY = (
    Keys.Tokenizer.LIST,
    Keys.Tokenizer.TOKEN_TYPE,
    Keys.Tokenizer.SCORES,
    Keys.Tokenizer.MERGES,
    Keys.Tokenizer.HF_JSON,
    Keys.Tokenizer.PRECOMPILED_CHARSMAP,
)
_NOT_GGUF = {
    b"version https://git-lfs": "it is a git-lfs pointer, and not the model. Run `git lfs pull` in its folder",
    b"<": "it is a web page, and not the model. Download it from the address that has /resolve/ in place of /blob/",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "it is in GGML, the format before GGUF. Take a newer file"),
}
_FIRST_FETCH = 1 << 16
_LARGEST_FETCH = 1 << 22
_LENGTH = struct.Struct("<Q")


def parse(part: Part, fetch: Fetch) -> Header:
    """Return the header of one file, or raise `GgufError`."""
    try:
        return _Reader(part, fetch).header()
    except UnicodeDecodeError as error:
        raise _damaged(part, f"{error.object[:40]!r} is not UTF-8") from None


def _damaged(part: Part, what: str) -> GgufError:
    return GgufError.at(part.path, f"its header is damaged: {what}. Download it again")


class _Reader(GGUFReader):
    def __init__(self, part: Part, fetch: Fetch) -> None:  # The base's would map a whole file, and parse it unchecked.
        self._part = part
        self._fetch = fetch
        self._bytes = bytearray()
        self._list_items = 0
        self.fields: dict[str, ReaderField] = {}  # type: ignore[assignment]

    def header(self) -> Header:
        self._check_kind()
        tensor_count, key_count = self._get(8, np.uint64, 2).tolist()
        self._limit(tensor_count, MAX_TENSORS, "tensors")
        self._limit(key_count, MAX_KEYS, "keys")
        end, records = self._build_tensor_info(self._build_fields(24, key_count), tensor_count)
        metadata = {key: _value(field) for key, field in self.fields.items()}
        vocabulary = {key: metadata.pop(key) for key in _VOCABULARY if key in metadata}
        alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
            raise _damaged(self._part, f"its alignment is {alignment!r:.40}, and not a power of two from 8 up")
        return Header(
            name=self._part.path,
            metadata=metadata,
            tensors=self._tensors(records, start=end + -end % alignment, alignment=alignment),
            vocabulary=vocabulary,
        )

    def _check_kind(self) -> None:
        self._reach(min(self._part.size, 64))
        if not self._bytes.startswith(b"GGUF"):
            start = self._bytes[:64].removeprefix(b"\xef\xbb\xbf").lstrip()
            other = "it is not a GGUF file, as it does not begin with GGUF" if self._bytes else "it is empty"
            what = next((what for magic, what in _NOT_GGUF.items() if start.startswith(magic)), other)
            raise GgufError.at(self._part.path, what)
        version = self._get(4, np.uint32)
        if version.byteswap()[0] in READER_SUPPORTED_VERSIONS:
            raise GgufError.at(self._part.path, "it is big-endian. Take the ordinary, little-endian file")
        if version[0] not in READER_SUPPORTED_VERSIONS:
            known = " and ".join(map(str, READER_SUPPORTED_VERSIONS))
            raise GgufError.at(self._part.path, f"it is in version {version[0]} of GGUF, and only {known} are read")

    def _limit(self, count: int, most: int, of: str) -> None:
        if count > most:
            raise _damaged(self._part, f"it counts {count:,} {of}, and the limit is {most:,}")

    def _reach(self, end: int) -> None:
        """Have the bytes up to `end`. Fetches double in size, so that a remote header takes few and wastes little."""
        if end > (held := len(self._bytes)):
            self._limit(end, MAX_HEADER_BYTES, "bytes")
            if end > self._part.size:
                what = f"its header is cut short or damaged: it runs past the file's {self._part.size:,} bytes"
                raise GgufError.at(self._part.path, f"{what}. Download it again")
            ahead = held + min(max(held, _FIRST_FETCH), _LARGEST_FETCH)
            self._bytes += self._fetch(held, min(max(end, ahead), self._part.size))

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        end = offset + np.dtype(dtype).itemsize * int(count)
        self._reach(end)
        return np.frombuffer(self._bytes[offset:end], dtype)

    def _get_str(self, offset: int) -> tuple[np.ndarray, np.ndarray]:
        """Read the name of a key or of a tensor."""
        self._limit(int(self._get(offset, np.uint64)[0]), MAX_NAME_BYTES, "bytes in a name")
        return super()._get_str(offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """Read a value. Its last part holds all of it: an array of numbers, or a list of undecoded strings."""
        kinds, count, start = [raw_type], 1, orig_offs
        if raw_type == GGUFValueType.ARRAY:
            kinds.append(self._get(start, np.uint32)[0])
            count, start = int(self._get(start + 4, np.uint64)[0]), start + 12
            self._list_items += count
            self._limit(self._list_items, MAX_LIST_ITEMS, "items in its lists")
        items: list[bytearray] | np.ndarray
        if kinds[-1] == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        elif kinds[-1] in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[GGUFValueType(kinds[-1])], count)
            end = start + items.nbytes
        else:
            raise _damaged(self._part, f"a value at byte {orig_offs:,} has the unknown type {kinds[-1]}")
        return end - orig_offs, [items], [0], [GGUFValueType(kind) for kind in kinds]

    def _strings(self, end: int, count: int) -> tuple[list[bytearray], int]:
        strings, held = [], self._bytes
        for _ in range(count):
            if (start := end + _LENGTH.size) > len(held):
                self._reach(start)
            if (end := start + _LENGTH.unpack_from(held, end)[0]) > len(held):
                self._reach(end)
            strings.append(held[start:end])
        return strings, end

    def _push_field(self, field: ReaderField, skip_sum: bool = False) -> int:
        if not field.name or field.name in self.fields:
            raise _damaged(self._part, f"the key {field.name!r} is empty or comes twice")
        return super()._push_field(field, skip_sum)

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        after_name = orig_offs + sum(part.nbytes for part in self._get_str(orig_offs))
        self._limit(int(self._get(after_name, np.uint32)[0]), MAX_DIMENSIONS, "dimensions in a tensor")
        return super()._get_tensor_info_field(orig_offs)

    def _tensors(self, records: list[ReaderField], start: int, alignment: int) -> dict[str, StoredTensor]:
        """Each must begin where the one before it ends, as llama.cpp asks. So a damaged size or offset shows."""
        tensors: dict[str, StoredTensor] = {}
        end = start
        for record in records:
            dimensions, (number,), (offset,) = (part.tolist() for part in record.parts[-3:])
            name, shape = record.name, tuple(reversed(dimensions)) or (1,)
            format = self._format(name, number)
            blocks = BLOCK_FORMATS.get(format)
            if name in tensors:
                raise _damaged(self._part, f"the tensor {name} comes twice")
            if not all(shape) or (blocks and shape[-1] % blocks.block):
                raise _damaged(self._part, f"the tensor {name} has the shape {shape}, which {format} cannot have")
            if start + offset != end + -end % alignment:
                raise _damaged(self._part, f"the tensor {name} does not begin where the one before it ends")
            tensors[name] = StoredTensor(
                format=format,
                shape=shape,
                nbytes=blocks.file_bytes(prod(shape)) if blocks else prod(shape) * PLAIN[format].itemsize,
                part=self._part,
                offset=start + offset,
            )
            end = start + offset + tensors[name].nbytes
        if tensors and end > self._part.size:
            what = f"it is cut short: it has {self._part.size:,} bytes, and its tensors need {end:,}"
            raise GgufError.at(self._part.path, f"{what}. Finish its download, or download it again")
        return tensors

    def _format(self, tensor: str, number: int) -> str:
        if number not in _TYPES:
            what = f"the tensor {tensor} has the unknown type {number}, as in a damaged file or one for ik_llama.cpp"
            raise GgufError.at(self._part.path, f"{what}. Take a file made for llama.cpp itself, such as Q4_K_M")
        name = _TYPES[number]
        if (format := _FLOATS.get(name, name)) not in (*PLAIN, *BLOCK_FORMATS):
            what = f"the tensor {tensor} has the type {name.upper()}, which our kernels do not take"
            instead = f"Take a file with no {name.upper()} in it, such as a plain {_NEAREST.get(name, 'Q4_K_M')}"
            raise GgufError.at(self._part.path, f"{what}. {instead}")
        return format


def _value(field: ReaderField) -> Any:
    items: Any = field.parts[-1]
    if field.types[-1] == GGUFValueType.STRING:
        # llama-quantize notes its inputs' paths in the machine's own encoding, and may cut them within a character.
        errors = "replace" if field.name.startswith("quantize.") else "strict"
        values = [item.decode(errors=errors) for item in items]
    elif field.types[-1] == GGUFValueType.FLOAT32 and field.name not in _VOCABULARY:
        values = [float(str(item)) for item in items]  # The shortest decimal: 1e-06, and not 9.999999974752427e-07.
    else:
        values = items.tolist()
    return values if field.types[0] == GGUFValueType.ARRAY else values[0]
