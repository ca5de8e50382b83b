"""Where a test runs a layer, and the comparison that every kernel test makes."""

import contextlib
import dataclasses
from dataclasses import dataclass

import pytest
import torch

from vllm_rdna_moe import reference
from vllm_rdna_moe.families.moe.op import run_experts
from vllm_rdna_moe.families.moe.packing import pack_layer
from vllm_rdna_moe.families.moe.problem import Mode
from vllm_rdna_moe.reference import synthetic
from vllm_rdna_moe.runtime import emulation

FP32, CAS = Mode(), Mode(fp32_accum=False)
INT8, INT8_CAS = Mode(int8="always"), Mode(fp32_accum=False, int8="always")
MODES = [
    pytest.param(FP32, id="w4a16"),
    pytest.param(CAS, id="w4a16-cas"),
    pytest.param(INT8, id="w4a8"),
    pytest.param(INT8_CAS, id="w4a8-cas"),
]
FORMATS = MODES[0::2]
# With the 4 experts and top-2 of `layer` and `batch`.
PATHS = [pytest.param(3, id="decode"), pytest.param(40, id="prefill")]


@contextlib.contextmanager
def poisoned_memory():
    """Make torch fill every new tensor, scratch and output included, with NaN or all ones."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@dataclass(frozen=True)
class Place:
    """The checked emulator as `target`, or the GPU if there is none."""

    target: str | None
    matrix: bool | None = None
    truncating_dot: bool = False
    seed: int = 1

    @property
    def device(self):
        return "cpu" if self.target else "cuda"

    @contextlib.contextmanager
    def running(self):
        if (
            self.matrix
            and not self.target
            and "gfx103" in getattr(torch.cuda.get_device_properties(0), "gcnArchName", "")
        ):
            pytest.skip("this card has no matrix unit")
        emulated = (
            emulation(self.target, True, self.seed, self.truncating_dot) if self.target else contextlib.nullcontext()
        )
        with emulated as trace, poisoned_memory():
            yield trace

    def run(self, weights, x, topk_weights, topk_ids, expert_map=None, mode=FP32):
        experts = pack_layer(weights, self.device)
        inputs = [None if t is None else t.to(self.device) for t in (x, topk_weights, topk_ids, expert_map)]
        with self.running():
            return run_experts(inputs[0], experts, *inputs[1:], dataclasses.replace(mode, matrix=self.matrix)).cpu()

    def check(self, weights, x, topk_weights, topk_ids, expert_map=None, mode=FP32):
        """Run the layer, hold every row to the mode's tolerance, and return the output."""
        y = self.run(weights, x, topk_weights, topk_ids, expert_map, mode)
        expected = reference.experts(x, weights, topk_weights, topk_ids, expert_map, mode.weight_on_input)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        error = reference.row_errors(y, expected).max().item()
        allowed = reference.tolerance(x.dtype, mode.fp32_accum, mode.int8 != "never")
        assert error <= allowed, f"a row is {error:.2e} from the reference, where {allowed:.1e} is allowed"
        return y


GFX1030 = pytest.param(Place("gfx1030"), id="gfx1030")
TRUNCATING = pytest.param(Place("gfx1030", truncating_dot=True), id="gfx1030-truncating")
NEWER = [pytest.param(Place(target), id=target) for target in ("gfx1100", "gfx1201")]
GPU = [
    pytest.param(Place(None, matrix=False), id="gpu", marks=pytest.mark.gpu),
    pytest.param(Place(None, matrix=True), id="gpu-matrix", marks=pytest.mark.gpu),
]
everywhere = pytest.mark.parametrize("place", [GFX1030, TRUNCATING, *NEWER, *GPU])
NEWER_IF_SLOW = [pytest.param(*each.values, id=each.id, marks=pytest.mark.slow) for each in NEWER]
on_every_family = pytest.mark.parametrize("place", [TRUNCATING, *NEWER_IF_SLOW, *GPU])
on_gfx1030_and_gpu = pytest.mark.parametrize("place", [TRUNCATING, *GPU])
every_mode = pytest.mark.parametrize("mode", MODES)
both_formats = pytest.mark.parametrize("mode", FORMATS)
both_paths = pytest.mark.parametrize("tokens", PATHS)


def layer(experts=4, hidden=256, intermediate=128, group=32, **options):
    return synthetic.weights(experts, hidden, intermediate, group, **options)


def batch(tokens, hidden=256, top_k=2, experts=4, dtype=torch.float16, **options):
    return synthetic.activations(tokens, hidden, dtype), *synthetic.routing(tokens, top_k, experts, **options)
