"""The tokenizer that is made from a GGUF file, as transformers loads it, against what llama.cpp gave."""

import copy
import functools
import json
import logging
from dataclasses import replace

import jinja2
import pytest
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from tests import gguf_files
from tests.checkpoints.gguf_writing import read_header
from vllm_rdna_moe.checkpoints.gguf import GgufError, folder_for, tokenizer_for
from vllm_rdna_moe.checkpoints.gguf.header import Part
from vllm_rdna_moe.checkpoints.gguf.parser import parse
from vllm_rdna_moe.checkpoints.gguf.tokenizer import text_files

USER = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield functools.cache(
            lambda name: AutoTokenizer.from_pretrained(tokenizer_for(folder_for(gguf_files.path(name))))
        )


def files_of(name, changes=None, **lists):
    header = read_header(gguf_files.path(name))
    vocabulary = {key: lists.get(key.rpartition(".")[2], list)(each) for key, each in header.vocabulary.items()}
    header = replace(header, metadata=header.metadata | (changes or {}), vocabulary=vocabulary)
    return text_files(header, vocab_size=header.tensors["token_embd.weight"].shape[0])


def loaded(files, folder):
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("pre", gguf_files.VOCABULARIES)
def test_text_is_split_as_llama_cpp_splits_it_and_streams_back_whole(pre):
    part = Part.on_disk(str(gguf_files.vocabulary_path(pre)))
    files = text_files(parse(part, part.fetch), vocab_size=1 << 20)
    tokenizer = Tokenizer.from_str(json.dumps(files["tokenizer.json"]))
    for text, ids in gguf_files.token_ids(f"vocabulary-{pre}"):
        assert tokenizer.encode(text).ids == ids, text
        stream = DecodeStream(skip_special_tokens=False)
        streamed = "".join(stream.step(tokenizer, token) or "" for token in ids)
        assert streamed == ("<bos>" + text.replace("▁", " ") if pre == "gemma4" else text)


@pytest.mark.parametrize("name", gguf_files.NAMES)
def test_a_models_ids_and_chat_prompts_are_llama_cpps(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    for text, ids in gguf_files.token_ids(name):
        assert tokenizer.encode(text) == ids, text
    for request, prompt in copy.deepcopy(gguf_files.prompts(name)):
        for call in (call for message in request["messages"] for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])  # As both servers do.
        ours = tokenizer.apply_chat_template(
            request["messages"],
            tools=request.get("tools"),
            add_generation_prompt=True,
            tokenize=False,
            **request.get("chat_template_kwargs", {}),
        )
        assert ours == tokenizer.decode(tokenizer.encode("")) + prompt


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("qwen3moe", {"<|im_end|>", "<|endoftext|>"}),
        ("granitemoe", {"<|end_of_text|>"}),
        ("gpt-oss", {"<|return|>", "<|call|>", "<|endoftext|>"}),
        ("gemma4", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("glm4moe", {"<|endoftext|>", "<|user|>", "<|observation|>"}),
    ],
)
def test_generation_ends_where_llama_cpps_does(tokenizer_of, name, endings):
    ids = files_of(name)["generation_config.json"]["eos_token_id"]
    assert set(tokenizer_of(name).convert_ids_to_tokens(ids)) == endings


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe"])
def test_an_answer_keeps_what_parsers_look_for_and_drops_other_markup_and_spare_rows(tokenizer_of, name):
    tokenizer, rows = tokenizer_of(name), read_header(gguf_files.path(name)).tensors["token_embd.weight"].shape[0]
    ids = [*tokenizer.encode("<|im_start|><think>a</think><tool_call>b</tool_call><|im_end|>"), rows - 1]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>a</think><tool_call>b</tool_call>"
    assert {"<think>", "<tool_call>"} <= tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    assert "<|im_start|>" in tokenizer.all_special_tokens and len(tokenizer) < rows


def test_the_files_sampling_becomes_the_default(caplog):
    sampling = {"temp": 0.6, "top_k": -1, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 2}
    with caplog.at_level("WARNING"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("vllm"), "propagate", True)
        files = files_of("qwen3moe", {f"general.sampling.{key}": value for key, value in sampling.items()})
    expected = {"temperature": 0.6, "top_k": 0, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    assert files["generation_config.json"].items() >= expected.items()
    assert "general.sampling.mirostat, a sampler that vLLM lacks" in caplog.text


def test_named_templates_get_one_bos_each_and_run_in_the_sandbox(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ messages[0].content }}\r\nplain",
        "tokenizer.chat_template.tool_use": "{{ bos_token }}{{ tools | length }} tools",
        "tokenizer.chat_template.unsafe": "{{ messages.__class__.__base__.__subclasses__() }}",
        "tokenizer.chat_templates": ["tool_use", "unsafe"],
        "tokenizer.ggml.add_bos_token": False,
    }
    render = functools.partial(loaded(files_of("gemma4", templates), tmp_path).apply_chat_template, tokenize=False)
    assert render(USER) == "<bos>Hi\nplain"
    assert render(USER, tools=[{"type": "function"}]) == "<bos>1 tools"
    with pytest.raises(jinja2.exceptions.SecurityError):
        render(USER, chat_template="unsafe")


def test_nothing_in_a_file_asks_for_code_or_names_a_path(tmp_path):
    changes = {"tokenizer.chat_template./../../escaped": "{{ 1 }}", "tokenizer.auto_map": "a.B", "auto_map": "a.B"}
    files = files_of("qwen35moe", changes)
    assert not files["tokenizer_config.json"].keys() & {"trust_remote_code", "auto_map"}
    assert loaded(files, tmp_path).chat_template.keys() == {"default", "_______escaped"}


def test_the_name_of_one_of_llama_cpps_templates_is_not_taken_for_a_prompt():
    assert "chat_template" not in files_of("qwen3moe", {"tokenizer.chat_template": "chatml"})["tokenizer_config.json"]


@pytest.mark.parametrize(
    ("changes", "lists", "message"),
    [
        ({"tokenizer.ggml.model": "bert"}, {}, "its tokenizer is 'bert'"),
        ({"tokenizer.ggml.pre": "default"}, {}, "by the rule 'default'"),
        ({"tokenizer.ggml.pre": None}, {}, "by the rule None"),
        ({"tokenizer.ggml.eos_token_id": 10**6}, {}, "its eos token is number 1,000,000"),
        ({"tokenizer.ggml.add_bos_token": "no"}, {}, "add_bos_token is 'no'"),
        ({"tokenizer.ggml.suppress_tokens": [5]}, {}, "it forbids some tokens"),
        ({"general.sampling.temp": float("nan")}, {}, "temp is nan"),
        ({}, {"tokens": lambda tokens: [tokens[1], *tokens[1:]]}, "comes twice"),
        ({}, {"token_type": lambda kinds: kinds[1:]}, "do not each have a known type"),
        ({}, {"merges": lambda merges: [*merges, "<think> a"]}, "the merge '<think> a'"),
        ({}, {"merges": lambda merges: None}, "no list tokenizer.ggml.merges"),
        ({}, {"tokens": lambda each: [*each, "more"], "token_type": lambda each: [*each, 1]}, "an embedding for only"),
    ],
)
def test_a_tokenizer_that_is_unknown_or_damaged_is_refused(changes, lists, message):
    with pytest.raises(GgufError, match=message):
        files_of("qwen3moe", changes, **lists)
