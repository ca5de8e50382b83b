"""Measure the table of docs/results/quality.md on the emulator: the demo's model in each format, against 16 bits.

    python -m tools.quality_table FOLDER [--only ARM]... [--llama-cpp FOLDER]

FOLDER gets the checkpoints (15 GB), the logits and quality.json. A second run does only what is missing. The GGUF
files need llama.cpp's programs.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tools.llama_cpp import demo, programs
from vllm_rdna_moe.serve import demo_model

# compressed-tensors' own presets. Each rounds to the nearest value, with no calibration.
PRESETS = {"int8": "W8A16", "fp8": "FP8_BLOCK", "mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16"}
# llama-quantize's own mixes, with no importance matrix.
MIXES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K")
SETTINGS = {"fp32": "fp32", "cas": "cas", "w4a8": "w4a8", "dense": "fp32 VLLM_RDNA_MOE_DENSE=int8"}
ORIGINAL = f"stock SERVE_MODEL={demo_model.SOURCE} SERVE_WORKER_CLS=tools.worker_for_16_bits.Worker"


def compressed(weight: torch.Tensor, scheme: Any) -> dict[str, torch.Tensor]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings = scheme.weights
    rows, columns = settings.block_structure or (1, settings.group_size)
    weight = weight.float()
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    tensors = {"weight_global_scale": generate_gparam(low.min(), high.max())} if columns == 16 else {}
    scale, _ = calculate_qparams(low, high, settings, tensors.get("weight_global_scale"))
    tensors |= {"weight": weight, "weight_scale": scale.half() if settings.type == "int" else scale}
    return BaseCompressor.get_value_from_registry(scheme.format).compress(tensors, scheme)


def write(preset: str, folder: Path) -> None:
    """Copy the model with its experts in one format."""
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    demo_model.write(demo_model.download(), folder, scheme=scheme, storage=scheme.format, compress=compressed)


def main(
    folder: Path,
    only: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join([*SETTINGS, *PRESETS, *MIXES])}.")] = None,
    tokens: int = 512,
    llama_cpp: programs.Folder = None,
) -> None:
    arms = SETTINGS | {name: f"fp32 SERVE_MODEL=./{name}" for name in PRESETS}
    arms |= {mix: f"fp32 SERVE_MODEL=./{demo.file_name(mix)}" for mix in MIXES}
    if unknown := set(only or ()) - set(arms):
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(arms)}", param_hint="--only")
    chosen = [name for name in arms if not only or name in only]
    folder.mkdir(parents=True, exist_ok=True)
    for mix in (name for name in chosen if name in MIXES):
        if not (folder / demo.file_name(mix)).exists():
            print(f"Writing {mix}", flush=True)
            demo.provide(programs.LlamaCpp(llama_cpp), folder, mix)
    for name in chosen:
        if name in PRESETS and not (folder / name / "config.json").exists():
            print(f"Writing {name}", flush=True)
            write(PRESETS[name], folder / name)

    def quality(output: str, *compared: str) -> int:
        command = [sys.executable, "-m", "vllm_rdna_moe", "quality", "demo", *(f"--arm={arm}" for arm in compared)]
        command += [f"--tokens={tokens}", "--context=512", "--keep=logits", f"--output={output}"]
        root = Path(__file__).resolve().parents[1]
        environment = os.environ | {"PYTHONPATH": str(root), "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        return subprocess.call([*command, "--max-num-batched-tokens=512"], cwd=folder, env=environment)

    status = quality("quality.json", ORIGINAL, *(arms[name] for name in chosen))
    if len(settings := [arms[name] for name in chosen if name in SETTINGS]) > 1:  # From the kept logits.
        status = status or quality("settings.json", *settings)
    raise typer.Exit(status)


if __name__ == "__main__":
    typer.run(main)
