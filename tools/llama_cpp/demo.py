"""The demo's trained model as GGUF files."""

from pathlib import Path

from vllm_rdna_moe.serve import demo_model

from .convert import convert
from .programs import LlamaCpp


def file_name(mix: str) -> str:
    return f"granite-{mix}.gguf"


def provide(llama: LlamaCpp, folder: Path, mix: str) -> Path:
    """Return the model as llama-quantize writes it for `mix`, making it in `folder` if it is not there."""
    source, target = folder / file_name("BF16"), folder / file_name(mix)
    if not target.exists():
        if not source.exists():
            _convert(source)
        llama.quantise(source, target, mix)
    return target


def _convert(path: Path) -> None:
    from transformers import AutoModelForCausalLM

    checkpoint, unfinished = demo_model.download(), path.with_suffix(".partial")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="bfloat16")
    convert(
        unfinished, "Granite 3.1 1B A400M Instruct", model.config.to_dict(), model.state_dict(), checkpoint, "refact"
    )
    unfinished.replace(path)
