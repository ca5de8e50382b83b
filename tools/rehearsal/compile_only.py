"""The rehearsal that compiles: a few layers of the real shape warm up and serve, and no kernel is run."""

from pathlib import Path
from typing import Any
from unittest import mock

from vllm_rdna_moe.core import self_check
from vllm_rdna_moe.runtime import gpu

from . import card, engine, models, run, tensors, uploads

_Variant = tuple[str, dict[str, Any]]  # A Triton kernel's name, and what was compiled in of each argument.


def rehearse(scratch: Path, server: run.Server, brief: bool = False) -> run.Findings:
    import triton

    layers = max(server.layers, uploads.ALL[server.name].least_layers if server.name in uploads.ALL else 0)
    model = server.write_without_weights(scratch, models.few_layers(server.real_config, at_least=layers))
    # Only the first rank runs here, so it takes the work of all a pipeline's stages, whose layers are whole anyway.
    config = server.configure(model, ["--load-format", "dummy", "--pipeline-parallel-size", "1"])

    loaded: list[_Variant] = []
    triton.knobs.compilation.listener = lambda src, **_: loaded.append((src.name, _specialisation(src)))
    driver = _stop_ours_at_hip()
    self_check.compare = lambda result, target: None  # What has not run cannot be checked.
    tensors.install()
    started = engine.start(config)
    at_start, ours_at_start = len(loaded), driver.function.call_count
    most_lds = max(launch.shared for launch in card.launches)
    card.launches.clear()
    driver.launch.reset_mock()
    engine.serve(started, engine.BATCHES[:1] if brief else engine.BATCHES)

    most_lds = max([most_lds, *(launch.shared for launch in card.launches)])
    late = sorted({_novelty(variant, loaded[:at_start]) for variant in loaded[at_start:]})
    late_ours = [call.args[1] for call in driver.function.call_args_list[ours_at_start:]]
    lines = [
        f"our kernels: {', '.join(sorted({call.args[0] for call in driver.launch.call_args_list})) or 'none'}",
        f"Triton's kernels: {', '.join(sorted({launch.name for launch in card.launches}))}",
        f"{len(loaded)} Triton variants compiled; the most LDS is {most_lds} bytes",
        f"compiled inside a request: {', '.join(late) or 'nothing'}",
    ]
    is_warmed_up = server.arm == "ours" and not config.model_config.enforce_eager  # Eager vLLM skips its warm-up.
    faults = [
        *server.faults(config),
        *run.calls_without_code(),
        *(["no kernel of ours ran"] if server.arm == "ours" and not driver.launch.called else []),
        *(f"Triton's {kernel} was compiled inside a request" for kernel in late if is_warmed_up),
        *(f"our {kernel} was compiled inside a request" for kernel in dict.fromkeys(late_ours)),
    ]
    return run.Findings(lines, faults)


def _specialisation(source: Any) -> dict[str, Any]:
    return {
        name: (source.signature.get(name), source.constants.get((index,)), source.attrs.get((index,)))
        for index, name in enumerate(source.fn.arg_names)
    }


def _novelty(variant: _Variant, earlier: list[_Variant]) -> str:
    """Name a kernel with the arguments that set this variant apart from the nearest earlier one."""
    kernel, arguments = variant
    apart = [
        [name for name in arguments if arguments[name] != other.get(name)] for of, other in earlier if of == kernel
    ]
    nearest = min(apart, key=len, default=None)
    return kernel if nearest is None else f"{kernel} ({' '.join(nearest)})"


def _stop_ours_at_hip() -> Any:
    """Let our kernels be compiled, assembled and given their arguments, and stop them at HIP's door."""
    driver = mock.Mock()
    driver.function.side_effect = lambda module, name: name
    driver.register_host.side_effect = lambda address, size: address
    gpu.Hip = lambda: driver  # type: ignore[assignment, misc]
    return driver
