"""vLLM's parsers find reasoning and tool calls in what a GGUF file's tokenizer decodes."""

import json

import pytest

from tests import gguf_files
from vllm_rdna_moe.checkpoints.gguf import folder_for, tokenizer_for

CALL = '{"name": "weather", "arguments": {"city": "Zürich"}}'
# The tool parser, the reasoning parser, and what the model writes.
ANSWERS = {
    "qwen3moe": ("hermes", "qwen3", f"<think>Hm.</think><tool_call>\n{CALL}\n</tool_call>"),
    "qwen35moe": (
        "qwen3_coder",
        "qwen3",
        "Hm.</think><tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n</function>\n</tool_call>",
    ),
    "granitemoe": ("granite", None, f"<|tool_call|>[{CALL}]"),
    "gemma4": (
        "gemma4",
        "gemma4",
        '<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>Zürich<|"|>}<tool_call|>',
    ),
    "glm4moe": (
        "glm45",
        "glm45",
        "<think>Hm.</think><tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n</tool_call>",
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_reasoning_and_a_tool_call_are_found(name, tmp_path, monkeypatch):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager
    from vllm.tokenizers import get_tokenizer

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tools, reasoning, answer = ANSWERS[name]
    tokenizer = get_tokenizer(str(tokenizer_for(folder_for(gguf_files.path(name)))))
    asked = next(request for request, _ in gguf_files.prompts(name) if "tools" in request)
    request = ChatCompletionRequest(**asked, tool_choice="auto")
    kind = ParserManager.get_parser(tool_parser_name=tools, reasoning_parser_name=reasoning, enable_auto_tools=True)
    parser = kind(tokenizer, request.tools)
    request = parser.adjust_request(request)

    ids = tokenizer.encode(answer, add_special_tokens=False)
    text = tokenizer.decode(ids, skip_special_tokens=request.skip_special_tokens)
    thought, content, (call,) = parser.parse(text, request, enable_auto_tools=True)
    assert (thought, content or None) == (reasoning and "Hm.", None)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
