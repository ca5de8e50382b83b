"""What all rehearsals share. `prepare` and `Server.configure` change the process for good."""

import dataclasses
import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from vllm_rdna_moe import settings
from vllm_rdna_moe.plugin import host_memory
from vllm_rdna_moe.serve import recipe

from . import card, engine, libraries, models, tensors, uploads

ARMS = {"ours": {settings.KERNELS: ""}, "stock": {settings.KERNELS: "none"}}
"""The two servers that `rdna-moe ab` compares."""
HOST_BYTES = 120 << 30
"""What is available on the mocked host, which has 128 GB."""


@dataclasses.dataclass(frozen=True)
class Findings:
    lines: list[str]
    faults: list[str]
    last_line: str = ""
    """For a program to read."""


@dataclasses.dataclass(frozen=True)
class Server:
    """What is rehearsed."""

    name: str
    arm: str
    flags: Sequence[str]
    without: Sequence[str]
    """The names of start-up's repairs that are left out."""
    fitted: recipe.Recipe | None = None
    """What `serve` made of the name for some cards, if that is rehearsed and not the recipe as it is written."""
    layers: int = 2
    """The fewest to which a stage may be cut."""

    @property
    def stages(self) -> int:
        """Of its pipeline."""
        launch = recipe.Launch("", tuple(self._launch(list(self.flags))[1]), {})
        return int(launch.option("--pipeline-parallel-size") or 1)

    @property
    def real_config(self) -> models.Config:
        """The config.json of the whole model."""
        return uploads.ALL[self.name].config if self.name in uploads.ALL else models.ALL[self.name]

    def write_without_weights(self, folder: Path, config: models.Config) -> Path:
        """Write the model with this config, as a checkpoint's folder or a GGUF file in it, and return what to serve."""
        if self.name in uploads.ALL:
            return uploads.write(folder / f"{self.name}.gguf", self.name, config)
        return models.write(models.write_tokenizer(folder), config)

    def configure(self, model: Path, flags: Sequence[str]) -> Any:
        """Set the recipe's variables, and return vLLM's config for its arguments with a rehearsal's `flags`."""
        variables, arguments = self._launch([*flags, *self.flags])
        os.environ.update(variables)
        settings.recapture()
        _leave_out(self.without)
        return engine.configure(model, arguments)

    def faults(self, config: Any) -> list[str]:
        """Say what is wrong with the way in which the server was started."""
        import vllm.envs

        unknown = self._launch([])[0].keys() - vllm.envs.environment_variables.keys()
        extensible = config.cache_config.enable_extensible_kv_cache
        return [
            *(f"vLLM knows no {name}" for name in sorted(unknown) if name.startswith("VLLM_")),
            *(["the extensible KV cache is on, which is reported to lose data on Radeons"] if extensible else []),
        ]

    def _launch(self, flags: list[str]) -> tuple[dict[str, str], list[str]]:
        if not self.fitted and self.name not in models.OF_RECIPE:
            return ARMS[self.arm], ["--language-model-only", *flags]  # As in the recipes.
        launch = (self.fitted or offline_recipe(self.name)).launch({}, flags, ARMS[self.arm])
        return dict(launch.variables), list(launch.arguments)


def offline_recipe(name: str) -> recipe.Recipe:
    """Load a recipe without the draft file that it may name on the hub. A rehearsal's own file holds that head."""
    loaded = recipe.load(name)
    if "model" not in (speculation := loaded.launch({}).speculation):
        return loaded
    own_head = {key: value for key, value in speculation.items() if key != "model"}
    return loaded.with_values({recipe.variable_name("--speculative-config"): json.dumps(own_head)})


def prepare(scratch: Path, built_for_gfx1030: bool) -> None:
    """Mock the machine, and import what all rehearsals need."""
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_CACHE_ROOT=str(scratch / "vllm"), VLLM_LOGGING_COLOR="0")
    torch.set_num_threads(1)  # A fork of a process that has used OpenMP's threads hangs.
    torch.compiler.set_stance("force_eager")  # vLLM compiles some small functions even in eager mode.
    tensors.note_kernels()
    card.install(scratch, cards=4)
    libraries.install(built_for_gfx1030)
    for module in ("entrypoints.cli.serve", "v1.engine.core", "v1.worker.gpu_worker", "v1.worker.gpu.model_runner"):
        importlib.import_module(f"vllm.{module}")
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda fn: fn()  # A new process would have no card.
    host_memory.available_bytes = lambda: HOST_BYTES
    host_memory.can_lock = lambda size: True
    host_memory.lock = lambda address, size: None  # It would fill the zero pages that stand for large tensors.


def repair_names() -> list[str]:
    from vllm_rdna_moe.plugin import startup

    return list(dict.fromkeys(repair.name for repair in startup.repairs_for("rdna2")))


def _leave_out(names: Sequence[str]) -> None:
    from vllm_rdna_moe.plugin import startup

    listed = startup.repairs_for
    startup.repairs_for = lambda platform: (repair for repair in listed(platform) if repair.name not in names)


def calls_without_code() -> list[str]:
    return [f"vLLM called {op}, which has no code for gfx1030" for op in libraries.calls]
