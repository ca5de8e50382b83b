"""Write a transformers model as an unquantised GGUF file. llama.cpp's packages leave its own converter out."""

import json
from collections.abc import Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor

from . import metadata, tensors
from .metadata import Config

_GEMMA_VISIBLE = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
}
_GLM_ROLES = {"bos": "[gMASK]", "eot": "<|user|>", "unk": "<|endoftext|>", "eom": "<|observation|>"}


def convert(path: Path, name: str, config: Config, state: Mapping[str, Tensor], tokenizer: Path, pre: str) -> None:
    """`state` has transformers' names. A matrix in bf16 stays so, and everything else becomes fp32."""
    writer = describe(path, name, config, state, tokenizer, pre)
    for stored, tensor in tensors.converted(state, config).items():
        if tensor.dtype == torch.bfloat16 and tensor.ndim > 1 and "ffn_gate_inp" not in stored:
            raw = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(stored, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored, tensor.float().contiguous().numpy())
    in_bf16 = state["lm_head.weight"].dtype == torch.bfloat16
    finish(writer, gguf.LlamaFileType.MOSTLY_BF16 if in_bf16 else gguf.LlamaFileType.ALL_F32)


def describe(
    path: Path, name: str, config: Config, state: Mapping[str, Tensor], tokenizer: Path, pre: str
) -> gguf.GGUFWriter:
    """Return a writer that has all but the tensors."""
    writer = gguf.GGUFWriter(path, metadata.architecture(config))
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(name)
    metadata.add(writer, config, state)
    add_vocabulary(writer, tokenizer, pre, config["vocab_size"])
    return writer


def finish(writer: gguf.GGUFWriter, file_type: gguf.LlamaFileType) -> None:
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, pre: str, size: int) -> None:
    """`pre` is llama.cpp's name for the way in which the tokenizer in `folder` splits text."""
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    kinds, gemma = gguf.TokenType, pre == "gemma4"
    tokens = [(f"[PAD{index}]", kinds.UNUSED) for index in range(size)]
    for text, index in saved["model"]["vocab"].items():
        tokens[index] = text, kinds.BYTE if gemma and text.startswith("<0x") else kinds.NORMAL
    for added in saved["added_tokens"]:
        text = added["content"]
        hidden = text not in _GEMMA_VISIBLE if gemma else added["special"] or (text[:2], text[-2:]) == ("<|", "|>")
        tokens[added["id"]] = text, kinds.CONTROL if hidden else kinds.USER_DEFINED
    texts = [text for text, _ in tokens]

    writer.add_tokenizer_model("gemma4" if gemma else "gpt2")
    writer.add_token_list(texts)
    writer.add_token_types([kind for _, kind in tokens])
    if gemma:
        writer.add_token_scores([-1000.0] * size)
        writer.add_add_bos_token(True)
    else:
        writer.add_tokenizer_pre(pre)
    if pre in ("gemma4", "refact"):
        writer.add_add_space_prefix(False)
    special = gguf.SpecialVocab(folder, load_merges=True)
    if pre == "glm4":
        special.special_token_ids |= {role: texts.index(text) for role, text in _GLM_ROLES.items()}
    special.add_to_gguf(writer, quiet=True)
