"""GGUF files, as llama.cpp writes them, presented as the checkpoints that they were converted from.

`folder_for` turns a user's name for a model into a folder with its config and tokenizer, which vLLM and our commands
take as they take any checkpoint's. `open_model` turns that folder's `quantization_config` into the model's tensors.
"""

from ...gguf_names import is_gguf
from .architectures import Model
from .folder import METHOD, download, folder_for, missing_bytes, open_model, tokenizer_for
from .header import GgufError

__all__ = [
    "METHOD",
    "GgufError",
    "Model",
    "download",
    "folder_for",
    "is_gguf",
    "missing_bytes",
    "open_model",
    "tokenizer_for",
]
