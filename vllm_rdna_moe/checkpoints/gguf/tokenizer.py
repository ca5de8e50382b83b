"""A checkpoint's files for text, made from a header: the tokenizer, the chat templates and the generation config.

They give llama.cpp's token ids. transformers' own converters do not: they normalise text, which llama.cpp leaves
alone, and choose how to split it by the architecture, and not by what the file says.
"""

import logging
import math
import re
from dataclasses import dataclass
from typing import Any

from .header import GgufError, Header
from .vocabulary import Kind, Vocabulary

_log = logging.getLogger("vllm.rdna_moe")

Json = dict[str, Any]
FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


@dataclass(frozen=True)
class _Splitting:
    """How text is cut into words, which no merge crosses."""

    patterns: tuple[str, ...]
    """Each cuts what the one before it left."""
    is_byte_level: bool = True
    """Tokens spell bytes, as in GPT-2. Else they spell characters, with ▁ for a space, and only rare ones bytes."""
    takes_whole_words: bool = False
    """A word that is a token needs no merges."""


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(letter: str, number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


# llama.cpp tells upper case from lower in ASCII alone, so here any other letter is both.
_UPPER, _LOWER = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"
_CASED_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_STARCODER = _Splitting((r"\p{N}", r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"))
_GEMMA4 = _Splitting((r"[^\n]+|\n+",), is_byte_level=False)
# By `tokenizer.ggml.pre`.
_SPLITTINGS = {
    "qwen2": _Splitting((_words(r"\p{L}", r"\p{N}"),)),
    "qwen35": _Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),)),
    "glm4": _Splitting((_words(r"\p{L}", r"\p{N}{1,3}"),), takes_whole_words=True),
    "dbrx": _Splitting((_words(r"\p{L}", r"\p{N}{1,3}"),)),
    "gpt-4o": _Splitting((_CASED_WORDS,)),
    "refact": _STARCODER,
    "starcoder": _STARCODER,
}
_MARKUP = (Kind.CONTROL, Kind.USER_DEFINED, Kind.UNKNOWN)
_TEMPLATE = "tokenizer.chat_template"
# By their names under `general.sampling`.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SAMPLERS_THAT_VLLM_LACKS = ("general.sampling.mirostat", "general.sampling.xtc_probability")


def text_files(header: Header, vocab_size: int) -> dict[str, Json]:
    """Return the contents of `FILES`, for a model whose embedding has `vocab_size` rows."""
    splitting = _splitting(header)
    vocabulary = Vocabulary(header)
    if len(vocabulary.tokens) > vocab_size:
        raise vocabulary.refusal(f"it has {len(vocabulary.tokens):,} tokens, but an embedding for only {vocab_size:,}")
    # llama.cpp overrides the early files of Gemma 4, which say that it takes no BOS.
    adds_bos = vocabulary.setting("add_bos_token", bool) or splitting is _GEMMA4
    before = _required(vocabulary, "bos") if adds_bos else None
    after = _required(vocabulary, "eos") if vocabulary.setting("add_eos_token", bool) else None
    return {
        "tokenizer.json": _tokenizer(vocabulary, splitting, before=before, after=after),
        "tokenizer_config.json": _tokenizer_config(vocabulary, _templates(header, bos=before)),
        "generation_config.json": _generation_config(header, vocabulary),
    }


def _splitting(header: Header) -> _Splitting:
    model, pre = (header.metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if model == "gemma4":
        return _GEMMA4
    if model != "gpt2":
        raise GgufError.at(header.name, f"its tokenizer is {model!r:.60}, and we know only gpt2 and gemma4")
    if not isinstance(pre, str) or pre not in _SPLITTINGS:
        what = f"its tokenizer splits text by the rule {pre!r:.60} (tokenizer.ggml.pre)"
        raise GgufError.at(header.name, f"{what}, and we know only {', '.join(_SPLITTINGS)}")
    return _SPLITTINGS[pre]


def _required(vocabulary: Vocabulary, role: str) -> str:
    if (index := vocabulary.id_of(role)) is None:
        raise vocabulary.refusal(f"its tokenizer adds a {role} token to every text, but names none")
    return vocabulary.tokens[index]


def _tokenizer(vocabulary: Vocabulary, splitting: _Splitting, before: str | None, after: str | None) -> Json:
    splits: list[Json] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    decoder: Json
    if splitting.is_byte_level:
        normalizer = None
        decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits.append(decoder)
    else:
        normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        decoder = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    # The converter fills the embedding's spare rows with tokens such as [PAD151669], which must decode to nothing.
    count = len(vocabulary.tokens)
    while count and vocabulary.kinds[count - 1] == Kind.UNUSED:
        count -= 1
    as_it_stands = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": vocabulary.tokens[index], "special": kind != Kind.USER_DEFINED, **as_it_stands}
            for index, kind in enumerate(vocabulary.kinds)
            if kind in _MARKUP
        ],
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "post_processor": _post_processor(vocabulary, before=before, after=after),
        "decoder": decoder,
        "model": {
            "type": "BPE",
            "byte_fallback": not splitting.is_byte_level,
            "ignore_merges": splitting.takes_whole_words,
            "vocab": {token: index for token, index in vocabulary.ids.items() if index < count},
            "merges": vocabulary.merges(),
        },
    }


def _post_processor(vocabulary: Vocabulary, before: str | None, after: str | None) -> Json:
    def around(text: str) -> list[Json]:
        pieces = (("SpecialToken", before), ("Sequence", text), ("SpecialToken", after))
        return [{kind: {"id": name, "type_id": 0}} for kind, name in pieces if name]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {
            token: {"id": token, "ids": [vocabulary.ids[token]], "tokens": [token]}
            for token in (before, after)
            if token
        },
    }


def _tokenizer_config(vocabulary: Vocabulary, templates: dict[str, str]) -> Json:
    roles = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
    ids = {name: vocabulary.id_of(role) for name, role in roles.items()}
    config: Json = {
        "tokenizer_class": "TokenizersBackend",
        "clean_up_tokenization_spaces": False,
        # transformers would turn an ordinary token that is named here into markup.
        **{
            name: vocabulary.tokens[index] if index is not None and vocabulary.kinds[index] in _MARKUP else None
            for name, index in ids.items()
        },
        # vLLM's parsers decode all markup, and then drop those of these that they have no use for.
        "extra_special_tokens": [
            token for token in vocabulary.declared_controls if vocabulary.kinds[vocabulary.ids[token]] == Kind.CONTROL
        ],
    }
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config


def _templates(header: Header, bos: str | None) -> dict[str, str]:
    """Return the chat templates by name. They stay text here, and transformers renders them in its sandbox."""
    templates = {}
    for key, text in header.metadata.items():
        # With no Jinja in it, it only names one of llama.cpp's own templates. vLLM then asks for --chat-template.
        if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(text, str) and "{" in text:
            # llama.cpp adds BOS to a chat's prompt unless the template has, while vLLM leaves it to the template.
            lacks_bos = bos is not None and "bos_token" not in text and bos not in text
            name = re.sub(r"\W", "_", key[len(_TEMPLATE) + 1 :])  # transformers saves each to a file of its name.
            templates[name or "default"] = "{{ bos_token }}" + text if lacks_bos else text
    if "tool_use" in templates:
        templates.setdefault("default", templates["tool_use"])
    return templates


def _generation_config(header: Header, vocabulary: Vocabulary) -> Json:
    if vocabulary.setting("suppress_tokens", list):
        raise vocabulary.refusal(
            "it forbids some tokens (tokenizer.ggml.suppress_tokens), which vLLM would still write"
        )
    config: Json = {
        "do_sample": True,
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": vocabulary.endings or None,
    }
    for key, name in _SAMPLING.items():
        if (value := header.metadata.get(f"general.sampling.{key}")) is not None:
            if type(value) not in (int, float) or not math.isfinite(value):
                raise vocabulary.refusal(f"general.sampling.{key} is {value!r:.60}, which is no number")
            config[name] = max(value, 0)  # To llama.cpp, a negative temperature or top_k means what 0 does.
    for key in _SAMPLERS_THAT_VLLM_LACKS:
        if header.metadata.get(key):
            _log.warning("rdna_moe: %s suggests %s, a sampler that vLLM lacks", header.name, key)
    return {name: value for name, value in config.items() if value is not None}
