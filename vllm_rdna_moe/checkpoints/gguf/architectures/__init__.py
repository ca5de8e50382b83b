"""The Hugging Face checkpoint that a GGUF file was converted from: its config, and where each of its tensors is.

Each architecture is a module with two tables: `config_of` reads the keys, and `tensors_of` names the tensors and undoes
what llama.cpp's converter did to them. A key or a tensor that neither table takes is refused.
"""

from dataclasses import dataclass
from types import ModuleType

from ..header import Header
from . import gemma4, glm, glm_flash, gpt_oss, granite, qwen3, qwen3_5, qwen4_exp
from .common import Config, Tensors
from .file import File
from .source import Source

__all__ = ["ARCHITECTURES", "Model", "Source", "describe"]

# By llama.cpp's name.
ARCHITECTURES: dict[str, ModuleType] = {
    "qwen3moe": qwen3,
    "qwen35moe": qwen3_5,
    "qwen4exp": qwen4_exp,
    "gpt-oss": gpt_oss,
    "gemma4": gemma4,
    "granitemoe": granite,
    "glm4moe": glm,
    "deepseek2": glm_flash,
}


@dataclass(frozen=True)
class Model:
    config: Config
    """The config.json of the text model. It names a draft head only if the file has that head's tensors."""
    tensors: Tensors
    """By their names in the checkpoint of the text model, layer after layer. A tied head is left out.

    Experts are always three stacks, `gate_proj`, `up_proj` and `down_proj`, whose rows are their outputs.
    """


def describe(header: Header) -> Model:
    """Read no weights. Raise `GgufError` for a file of which anything is missing, or is not understood."""
    file = File(header)
    if not isinstance(file.architecture, str) or file.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise file.refusal(f"its architecture is {file.architecture!r:.60}, and we serve GGUF files only of {known}")
    tables = ARCHITECTURES[file.architecture]
    config = tables.config_of(file)
    file.require_all_keys_known()
    tensors = tables.tensors_of(file, config)
    file.require_all_tensors_used()
    return Model(config, tensors)
