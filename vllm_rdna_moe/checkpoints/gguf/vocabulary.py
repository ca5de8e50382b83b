"""A file's tokens as llama.cpp takes them: which are markup, and which end a generation."""

from enum import IntEnum
from typing import Any

from .header import GgufError, Header


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    """Markup, which is matched whole in a prompt and is hidden in an answer."""
    USER_DEFINED = 4
    """Markup that is shown, such as <think>."""
    UNUSED = 5
    BYTE = 6


# A file names at most three tokens that end a generation, so llama.cpp knows more by their text.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "</s>"),
    *("<|end|>", "<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_HARMONY_MARKUP = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


class Vocabulary:
    """Checks each list and setting as it is taken, since a damaged one would garble text silently."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self.tokens: list[str] = self._list("tokens", str)
        self.kinds: list[int] = self._list("token_type", int)
        if len(self.kinds) != len(self.tokens) or not set(self.kinds) <= set(Kind):
            raise self._damaged("its tokens do not each have a known type")
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(self.tokens)]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        if len(self.ids) != len(self.tokens):
            twice = next(token for index, token in enumerate(self.tokens) if self.ids[token] != index)
            raise self._damaged(f"the token {twice!r:.60} comes twice")
        self.declared_controls = [self.tokens[index] for index, kind in enumerate(self.kinds) if kind == Kind.CONTROL]
        self.endings = self._find_endings()

    def setting(self, name: str, kind: type) -> Any:
        """Return `tokenizer.ggml.<name>`, or None."""
        value = self._header.metadata.get(f"tokenizer.ggml.{name}")
        if value is not None and type(value) is not kind:
            raise self._damaged(f"tokenizer.ggml.{name} is {value!r:.60}")
        return value

    def id_of(self, role: str) -> int | None:
        """Return the token that the file names for a role, such as `bos`."""
        index = self.setting(f"{role}_token_id", int)
        if index is not None and not 0 <= index < len(self.tokens):
            raise self._damaged(f"its {role} token is number {index:,}, and it has {len(self.tokens):,}")
        return index

    def merges(self) -> list[tuple[str, str]]:
        """Return the pairs that BPE joins, best first."""
        pairs = []
        for merge in dict.fromkeys(self._list("merges", str)):  # Of a repeated one, llama.cpp keeps the first.
            space = merge.find(" ", 1)
            left, right = merge[:space], merge[space + 1 :]
            if space < 0 or left not in self.ids or right not in self.ids or left + right not in self.ids:
                raise self._damaged(f"the merge {merge!r:.60} does not join two of its tokens into a third")
            pairs.append((left, right))
        return pairs

    def _find_endings(self) -> list[int]:
        """Return the tokens that end a generation, and give those that llama.cpp knows by name its types for them."""
        kinds = {token: Kind.CONTROL for token in _ENDINGS if token in self.ids}
        if "<|return|>" in kinds and "<|call|>" in kinds:  # In gpt-oss, this ends only one message of an answer.
            kinds["<|end|>"] = Kind.USER_DEFINED
        if "<|tool_response>" in kinds:  # In Gemma 4, this is HTML.
            kinds["</s>"] = Kind.NORMAL
        kinds |= dict.fromkeys(_HARMONY_MARKUP, Kind.USER_DEFINED)
        endings = {index for role in _ENDING_ROLES if (index := self.id_of(role)) is not None}
        for token in kinds.keys() & self.ids.keys():
            index = self.ids[token]
            self.kinds[index] = kinds[token]
            endings = endings | {index} if kinds[token] == Kind.CONTROL else endings - {index}
        return sorted(endings)

    def _list(self, name: str, kind: type) -> list[Any]:
        values = self._header.vocabulary.get(f"tokenizer.ggml.{name}")
        if not isinstance(values, list) or not values or type(values[0]) is not kind:
            raise self.refusal(f"it has no list tokenizer.ggml.{name}, so no tokenizer can be made from it")
        return list(values)

    def refusal(self, what: str) -> GgufError:
        return GgufError.at(self._header.name, what)

    def _damaged(self, what: str) -> GgufError:
        return self.refusal(f"its vocabulary is damaged: {what}. Download it again")
