"""Small tokenizers with each model's special tokens, and the texts and chats that llama.cpp is asked about."""

import json
from dataclasses import dataclass
from pathlib import Path

# ruff: noqa: RUF001
TEXTS = [
    "Hello world",
    " Hello,  world!   ",
    "The experts of the model are in the memory of the card, and the router then chooses the best of them.",
    "I'm sure he's there; they'VE said we'Ll go, but don't you'd 'Re 'tis o'clock",
    "camelCaseName HTTPServer XMLHttpRequest snake_case_name kebab-case iPhone McDonald's",
    "1 12 123 1234 12345 1234567 3.14159 1,000,000 0x1F 2026-12-31 a1b22c333  42   7",
    "٣٤٥٦ १२३४ ½ ² Ⅻ ①②",
    "def f(x):\n    if x:\n\t\treturn [x ** 2]  # twice\n\n\n    return {'a': None}\n",
    "line\r\nnext\r\n\r\n  \n \n\n\t\n   indented\n\n\n\nend\n",
    "see https://example.com/a/b?c=d&e=f, or ./path/to//file.txt;\n/usr/bin\n//\n",
    'wait... what?!\n\n"quoted" (round) [square] --- === *** $5 + 3% <tag> a|b ~^`\\n',
    "naïve café Ærø Straße İstanbul ǅ ÉCOLE",
    "cafe\u0301 a\u030a\u0323 n\u0303o \u0301alone \u212b",
    "Привет, мир! Καλημέρα κόσμε",
    "你好，世界。我在2026年写code。こんにちは、カタカナ 안녕하세요",
    "नमस्ते दुनिया สวัสดีครับ مَرْحَبًا שָׁלוֹם",
    "🙂 👩\u200d💻🚀🚀 ❤️ 🇩🇪 ok✅",
    "no\u00a0break\u2003wide\u3000space\u200bzero \u2581block \x0b\x0c\x1f\x7f\x85\u2028end",
    " ",
    "\n",
    "    \t  ",
]
_WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": 'The weather <now> in a "city", in °C.',
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_CALL = {"id": "call1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
_QUESTION = {"role": "user", "content": "Is it warm in Zürich?"}
CHATS = [
    {"messages": [_QUESTION]},
    {"messages": [_QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    {
        "messages": [
            {"role": "system", "content": "Answer briefly.\n"},
            {"role": "user", "content": "  你好 🙂\n\n{{ not a template }} <b>&"},
            {"role": "assistant", "content": "Hello."},
            _QUESTION,
        ]
    },
    {"messages": [_QUESTION], "tools": [_WEATHER]},
    {
        "messages": [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call1", "content": "21 °C"},
        ],
        "tools": [_WEATHER],
    },
]
_UNUSED = 2
"""Most models have a few more rows than their tokenizer has tokens."""


@dataclass(frozen=True)
class Vocabulary:
    architecture: str
    template: str
    special: tuple
    visible: tuple
    """Added tokens that decoding keeps."""
    roles: dict
    special_first: bool = False

    def id_of(self, token, size):
        added = self.special + self.visible
        return added.index(token) + (0 if self.special_first else size - _UNUSED - len(added))

    def texts(self):
        first, *_, last = added = self.special + self.visible
        return [*TEXTS, "".join(added), f"a {first} b{last}\n{last}  c {first[:-1]} {first.upper()} [PAD319]"]

    def write(self, folder, size):
        """Train it on the texts, whole, so that it has merges across the places where a text should be split."""
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

        added, tokenizer = self.special + self.visible, Tokenizer(models.BPE())
        room = size - len(added) - (0 if self.special_first else _UNUSED)
        if self.architecture == "gemma4":  # Characters, with bytes for those that it lacks. No token spans two lines.
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
            fallback = [f"<0x{byte:02X}>" for byte in range(256)]
            room -= len(fallback)
            alphabet = ["\n", "▁", *sorted(set("".join(TEXTS[: 11 if room > 200 else 1])) - {" ", "\n"})]
            alphabet += list("é你好世界🙂") if room > 200 else list("thasnmc")
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            fallback, alphabet = [], pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=room,
            initial_alphabet=alphabet,
            limit_alphabet=len(alphabet),
            max_token_length=6,
            show_progress=False,
        )
        tokenizer.train_from_iterator(TEXTS, trainer)

        saved = json.loads(tokenizer.to_str())
        trained = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
        assert len(trained) == room, f"the texts give {len(trained)} of {room} tokens"
        tokens = [*added, *fallback, *trained] if self.special_first else [*trained, *added]
        saved["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
        saved["added_tokens"] = [
            {"id": tokens.index(token), "content": token, "special": token in self.special} for token in added
        ]
        template = (Path(__file__).parent / "templates" / f"{self.template}.jinja").read_text()
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(saved))
        (folder / "tokenizer_config.json").write_text(json.dumps(self.roles | {"chat_template": template}))
        return folder


_QWEN = {
    "special": ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>"),
    "visible": ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"),
    "roles": {
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "add_bos_token": False,
    },
}
VOCABULARIES = {
    "qwen2": Vocabulary(architecture="qwen3moe", template="qwen3", **_QWEN),
    "qwen35": Vocabulary(architecture="qwen35moe", template="qwen35", **_QWEN),
    "gpt-4o": Vocabulary(
        architecture="gpt-oss",
        template="gpt-oss",
        special=(
            *("<|startoftext|>", "<|endoftext|>", "<|return|>", "<|constrain|>", "<|channel|>"),
            *("<|start|>", "<|end|>", "<|message|>", "<|call|>"),
        ),
        visible=(),
        roles={"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"},
    ),
    "gemma4": Vocabulary(
        architecture="gemma4",
        template="gemma4",
        special=("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|think|>"),
        visible=(
            *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
            *("<|tool_response>", "<tool_response|>", '<|"|>'),
        ),
        roles={f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
        special_first=True,
    ),
    "refact": Vocabulary(
        architecture="granitemoe",
        template="granite",
        special=("<|end_of_text|>", "<fim_prefix>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"),
        visible=(),
        roles={f"{role}_token": "<|end_of_text|>" for role in ("bos", "eos", "unk", "pad")} | {"add_bos_token": False},
        special_first=True,
    ),
    "glm4": Vocabulary(
        architecture="glm4moe",
        template="glm",
        special=("<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        visible=(
            *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
            *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        ),
        roles={"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
    ),
}
