"""Time whole models on an NVIDIA GPU, the project's test bench, and draw a plot.

    python -m tools.whole_models FOLDER [--only qwen3-30b/plugin]...
    python -m tools.whole_models FOLDER --show      # the table and the plot again; needs no GPU

Each arm is a vLLM server with dummy weights. As many start together as the card holds, and they are timed one at a
time, as `rdna-moe profile` times one. FOLDER gets a profile and a log for each, and whole-models.png.
"""

import contextlib
import json
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from tools.rehearsal import uploads
from tools.rehearsal.models import FLASH_NEXT
from vllm_rdna_moe.measure import plot as plots
from vllm_rdna_moe.measure import store
from vllm_rdna_moe.measure.server import probing, profile
from vllm_rdna_moe.measure.server.profile import Load
from vllm_rdna_moe.measure.server.profile_results import FORMAT, PARTS, Profile
from vllm_rdna_moe.serve import machine, server, speculation
from vllm_rdna_moe.serve.console import note, table
from vllm_rdna_moe.serve.processes import interrupt_on_termination
from vllm_rdna_moe.serve.recipe import Launch, Recipe
from vllm_rdna_moe.serve.server import confirm_kernels
from vllm_rdna_moe.settings import KERNEL_FAMILIES

LOADS = (Load(1, 128), Load(8, 128), Load(1, 16384), Load(0, 2048))
STALL_SECONDS = 240
"""A server that is starting may go this long with no new line in its log and no work on the processor."""
_BUSY_SHARE = 0.05  # Of one core. A server that only waits uses far less.


@dataclass(frozen=True)
class Model:
    title: str
    config: dict[str, Any]
    values: dict[str, str]
    gibibytes: float
    """What one server holds on the card."""
    arms: tuple[str, ...]


def _int4_but(*ignore: str) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, "ignore": ignore}


_BOTH = {"hidden_size": 2048, "num_experts_per_tok": 8, "max_position_embeddings": 40960}
# What one card of the flash-next recipe computes, with no collectives. The n-gram table is small enough to stay on it.
_ONE_OF_FOUR_CARDS = {
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "num_experts": 128,
    "num_experts_per_tok": 3,  # A card has 2.5 of a token's 10 on average.
    "shared_expert_intermediate_size": 160,
    "vocab_size": 62080,
    "eos_token_id": 1,
    "ngram_vocab_size_base": 100_000,
}
_AMD_MODEL_CODE = {each: f"vllm.models.qwen4_exp.amd.model:{each}" for each in FLASH_NEXT["architectures"]}
MODELS = {
    "qwen3-30b": Model(
        "Qwen3-30B-A3B",
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            **_BOTH,
            "num_hidden_layers": 48,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "vocab_size": 151936,
            "quantization_config": _int4_but("lm_head", "re:.*mlp.gate$"),
        },
        {"SERVE_KV_CACHE_MEMORY_BYTES": str(1700 << 20)},
        gibibytes=20.5,
        arms=("stock", "plugin", "gguf", "marlin"),
    ),
    "qwen3.6-35b": Model(
        "Qwen3.6-35B-A3B",
        {
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "text_config": {
                **_BOTH,
                "num_hidden_layers": 40,
                "num_attention_heads": 16,
                "num_key_value_heads": 2,
                "head_dim": 256,
                "num_experts": 256,
                "moe_intermediate_size": 512,
                "shared_expert_intermediate_size": 512,
                "mtp_num_hidden_layers": 1,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e7,
                    "partial_rotary_factor": 0.25,
                    "mrope_section": [11, 11, 10],
                    "mrope_interleaved": True,
                },
            },
            "quantization_config": _int4_but(r"re:^(?!.*\.experts(\.|$)).*", "re:mtp.*"),
        },
        {
            "SERVE_KV_CACHE_MEMORY_BYTES": str(1400 << 20),
            "SERVE_LANGUAGE_MODEL_ONLY": "true",
            "SERVE_GDN_PREFILL_BACKEND": "triton",
        },
        gibibytes=24,
        arms=("stock", "plugin", "int8", "gguf", "drafts"),
    ),
    "flash-next-quarter": Model(
        "A quarter of Flash-Next",
        FLASH_NEXT | {"text_config": FLASH_NEXT["text_config"] | _ONE_OF_FOUR_CARDS},
        {
            "SERVE_DTYPE": "bfloat16",
            "SERVE_MODEL_CLASS_OVERRIDES": json.dumps(_AMD_MODEL_CODE),
            "SERVE_KV_CACHE_MEMORY_BYTES": str(2000 << 20),
            "SERVE_LANGUAGE_MODEL_ONLY": "true",
            "SERVE_GDN_PREFILL_BACKEND": "triton",
        },
        gibibytes=25,
        arms=("stock", "plugin", "int8"),
    ),
}

_SHARED = {
    "SERVE_LOAD_FORMAT": "dummy",
    "SERVE_SKIP_TOKENIZER_INIT": "true",
    "SERVE_DTYPE": "float16",
    "SERVE_MAX_MODEL_LEN": "17000",
    "SERVE_MAX_NUM_SEQS": "8",
    "SERVE_MAX_NUM_BATCHED_TOKENS": "2048",
    "SERVE_GPU_MEMORY_UTILIZATION": "0.01",  # The cache's size is given, and other servers share the card.
    "SERVE_ENABLE_PREFIX_CACHING": "false",
    "SERVE_COMPILATION_CONFIG": '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 8]}',
    "OMP_NUM_THREADS": "1",
}
_NOT_ON_A_V620 = ("CutlassW4A8", "Machete", "Marlin", "Conch", "Exllama")  # The last two rank below Triton there.
_V620 = {"VLLM_DISABLED_KERNELS": ",".join(f"{name}LinearKernel" for name in _NOT_ON_A_V620)}
_STOCK = {"VLLM_RDNA_MOE": "0", "SERVE_ATTENTION_BACKEND": "TRITON_ATTN"}
_PLUGIN = _V620 | {"VLLM_RDNA_MOE": "1", "VLLM_RDNA_MOE_KERNELS": "all"}
_DRAFTS = {
    speculation.VARIABLE: speculation.speculative_config(),
    "SERVE_COMPILATION_CONFIG": '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [3, 24]}',
    "SERVE_KV_CACHE_MEMORY_BYTES": str(3000 << 20),  # Each request keeps a state for each draft.
}
_DRAFTS_GIBIBYTES = 5  # The further cache, and the draft while it loads.
ARMS = {
    "stock": ("stock vLLM, int4", _STOCK | _V620 | {"SERVE_MOE_BACKEND": "triton"}),
    "plugin": ("this plugin, int4", _PLUGIN),
    "int8": ("this plugin, int8 dense layers", _PLUGIN | {"VLLM_RDNA_MOE_DENSE": "int8"}),
    "gguf": ("this plugin, a Q4_K_M GGUF file", _PLUGIN),
    "cache": ("this plugin, half of the experts cached", _PLUGIN | {"VLLM_RDNA_MOE_EXPERT_CACHE": "50%"}),
    "drafts": ("this plugin, a step with two drafts\n(up to three tokens)", _PLUGIN | _DRAFTS),
    "marlin": ("stock with Marlin and Machete\n(NVIDIA only)", _STOCK | {"SERVE_MOE_BACKEND": "marlin"}),
}
_NO_RATIO = ("stock", "drafts")  # A step with drafts gives more tokens, and dummy weights cannot say how many.
NAMES = [f"{model}/{arm}" for model in MODELS for arm in MODELS[model].arms]
# Dummy weights route every token nearly alike, so at decode this arm times hits alone. It is left out of the plot.
ALL_NAMES = [*NAMES, "qwen3-30b/cache"]


def launch_of(name: str, scratch: Path, arguments: Sequence[str] = ()) -> Launch:
    model, arm = name.split("/")
    (folder := scratch / model).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[model].config))
    path = uploads.write(scratch / f"{model}.gguf", f"{model}-q4_k_m") if arm == "gguf" else folder
    values = {"SERVE_MODEL": str(path), **_SHARED, **MODELS[model].values, **ARMS[arm][1]}
    return probing.launch(Recipe(name, values), arguments)


def waves(names: Sequence[str], gibibytes: float) -> Iterator[list[str]]:
    wave, free = list[str](), gibibytes
    for name in names:
        size = MODELS[name.split("/")[0]].gibibytes + _DRAFTS_GIBIBYTES * name.endswith("/drafts")
        if wave and size > free:
            yield wave
            wave, free = [], gibibytes
        wave.append(name)
        free -= size
    yield wave


def file_of(folder: Path, name: str) -> Path:
    return folder / f"{name.replace('/', '-')}.json"


@contextlib.contextmanager
def costing_only(name: str, failed: set[str]) -> Iterator[None]:
    try:
        yield
    except Exception:
        failed.add(name)
        note(f"{name} failed: {traceback.format_exc(limit=-1)}")


class StallWatch:
    """Told of a server's stage now and then, it raises once the server has stopped making progress."""

    def __init__(self, started: server.Server, seconds: float = STALL_SECONDS) -> None:
        self._server, self._seconds = started, seconds
        self._since, self._log_bytes, self._cpu_seconds = time.monotonic(), 0, 0.0

    def __call__(self, doing: str) -> None:
        if time.monotonic() - self._since < self._seconds:
            return
        log_bytes, cpu_seconds = self._server.log.stat().st_size, self._worked()
        if log_bytes == self._log_bytes and abs(cpu_seconds - self._cpu_seconds) < _BUSY_SHARE * self._seconds:
            raise server.ServerError(f"no progress for {self._seconds:g} s while {doing} (see {self._server.log})")
        self._since, self._log_bytes, self._cpu_seconds = time.monotonic(), log_bytes, cpu_seconds

    def _worked(self) -> float:
        """Add up the processor's time for the server and all that it started, as a compiler prints nothing."""
        total = 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._server.process.pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    times = process.cpu_times()
                    total += times.user + times.system + times.children_user + times.children_system
        return total


def time_wave(launches: dict[str, Launch], folder: Path, loads: Sequence[Load] = LOADS) -> set[str]:
    """Return the arms that failed. No arm is timed until all have started, as compiling would disturb it."""
    failed, began = set[str](), time.monotonic()
    # The servers end first, which frees any thread that waits for one. They hold nothing that needs saving.
    with ThreadPoolExecutor(len(launches)) as pool, contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(server.start(launch, store.free_name(file_of(folder, name).with_suffix(".log"))))
            for name, launch in launches.items()
        }
        for started in servers.values():
            stack.callback(started.process.kill)

        def get_ready(name: str) -> None:
            with costing_only(name, failed):
                servers[name].wait_until_ready(show=StallWatch(servers[name]))
                for load in loads:  # Triton compiles for a new kind of batch.
                    probing.complete(servers[name], [[1] * load.context] * (load.decoding or 1), 2 * load.decoding + 1)
                note(f"{name} is ready after {time.monotonic() - began:.0f} s")

        list(pool.map(get_ready, servers))
        for name, started in servers.items():
            if name not in failed:
                with costing_only(name, failed):
                    _time(name, started, file_of(folder, name), loads)
    return failed


def _time(name: str, started: server.Server, path: Path, loads: Sequence[Load]) -> None:
    model, arm = name.split("/")
    found = profile.begin(started, name, f"{MODELS[model].title}, with dummy weights")
    for scene in profile.scenes(started, loads):
        found.scenes.append(scene)
        FORMAT.save(found, path)
    confirm_kernels(started)
    outcomes = started.outcomes()
    has_no_such_layer = {each.family for each in outcomes if not each.decisions and not each.reason}
    absent = set(KERNEL_FAMILIES) - has_no_such_layer - {each.family for each in outcomes if each.taken}
    if ARMS[arm][1]["VLLM_RDNA_MOE"] == "1" and absent:
        raise RuntimeError(f"it was timed without our kernels for {', '.join(sorted(absent))}")
    found.complete = True
    FORMAT.save(found, path)


def report(profiles: dict[str, Profile]) -> str:
    sections = []
    for model in MODELS:
        arms = {name.split("/")[1]: found for name, found in profiles.items() if name.split("/")[0] == model}
        scenes = {(scene.title, arm): scene for arm, found in arms.items() for scene in found.scenes}
        parts = [part for part in PARTS if any(part in scene.by_part() for scene in scenes.values())]
        rows = []
        for title in dict.fromkeys(title for title, _ in scenes):
            stock = scenes.get((title, "stock"))
            for arm in (arm for arm in arms if (title, arm) in scenes):
                scene = scenes[title, arm]
                rows.append(
                    [
                        title,
                        arm if arms[arm].complete else f"{arm} (unfinished)",
                        f"{scene.gpu_us / 1e3:.2f}",
                        f"{stock.gpu_us / scene.gpu_us:.2f}x" if stock and scene.gpu_us and arm != "drafts" else "-",
                        f"{scene.step_us / 1e3:.2f}" if scene.step_us else "-",
                        f"{scene.launches:.0f}",
                        *(f"{scene.us_of(part) / 1e3:.2f} ({scene.launches_of(part):.0f})" for part in parts),
                    ]
                )
        if rows:
            header = ["load", "arm", "GPU ms", "speed", "clock ms", "launches", *parts]
            title = f"{MODELS[model].title}, timed on {_devices(arms)}. A part is its ms, then its launches."
            sections.append(f"{title}\n{table(header, rows, left=['arm'])}")
    return "\n\n".join(sections)


def totals(profiles: dict[str, Profile]) -> dict[str, dict[Load, float]]:
    """Return each arm's GPU time in ms, by load."""
    return {
        name: {Load(scene.decoding, scene.context): scene.gpu_us / 1e3 for scene in found.scenes}
        for name, found in profiles.items()
    }


def plot(times: dict[str, dict[Load, float]], device: str, path: Path) -> Path:
    models = list(dict.fromkeys(name.split("/")[0] for name in times))
    loads = [load for load in LOADS if load.decoding]
    title = f"GPU time of one decode step (shorter is better), timed on an {device}, not on a Radeon"
    figure = plots.figure(title, width=11, height=0.8 + 1.6 * len(models))
    for row, model in zip(figure.subplots(len(models), len(loads), squeeze=False), models, strict=True):
        for axes, load in zip(row, loads, strict=True):
            ms = {arm: time for arm in MODELS[model].arms if (time := times.get(f"{model}/{arm}", {}).get(load))}
            labels = [
                f"{time:.1f} ms" + (f", {ms['stock'] / time:.1f}x" if "stock" in ms and arm not in _NO_RATIO else "")
                for arm, time in ms.items()
            ]
            colours = [plots.BLUE if ARMS[arm][1]["VLLM_RDNA_MOE"] == "1" else plots.GREY for arm in ms]
            axes.bar_label(axes.barh([ARMS[arm][0] for arm in ms], ms.values(), color=colours), labels, padding=4)
            axes.set(xticks=[], xlim=(0, 1.3 * max(ms.values(), default=1)))
            axes.invert_yaxis()
            axes.spines["bottom"].set_visible(False)
            axes.tick_params(labelleft=axes is row[0], length=0)
            context = f"{load.context // 1024}k" if load.context >= 1024 else load.context
            requests = f"{load.decoding} request{'s' * (load.decoding > 1)}, {context} tokens of context"
            axes.set_title(f"{MODELS[model].title if axes is row[0] else ''}\n{requests}", loc="left", fontsize=10)
    return plots.save(figure, path)


def _devices(profiles: dict[str, Profile]) -> str:
    return " and ".join(dict.fromkeys(found.device.partition(" (")[0] for found in profiles.values()))


def main(
    folder: Path,
    only: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(ALL_NAMES)}.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Time nothing.")] = False,
) -> None:
    if unknown := set(only or ()) - set(ALL_NAMES):
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(ALL_NAMES)}", param_hint="--only")
    failed: set[str] = set()
    if not show:
        folder.mkdir(parents=True, exist_ok=True)
        interrupt_on_termination()
        for name in only or NAMES:
            store.check_replaceable(file_of(folder, name), FORMAT.wrote)
        for name in only or NAMES:
            file_of(folder, name).unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            for wave in waves(only or NAMES, machine.cards_for({})[0].memory_bytes / 2**30):
                failed |= time_wave({name: launch_of(name, Path(scratch)) for name in wave}, folder)
    profiles = {name: FORMAT.load(file_of(folder, name)) for name in ALL_NAMES if file_of(folder, name).exists()}
    print(report(profiles), flush=True)
    if complete := {name: found for name, found in profiles.items() if found.complete}:
        note(f"Plot: {plot(totals(complete), _devices(complete), folder / 'whole-models.png')}")
    raise typer.Exit(1 if failed or not profiles else 0)


if __name__ == "__main__":
    typer.run(main)
