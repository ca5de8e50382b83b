"""The files are fit to judge by: llama.cpp agrees with transformers on them, and a mistake would not."""

import functools

import pytest
import torch

from tests import gguf_files
from tests.gguf_files import dequantised, models

ALLOWED = 0.15
"""Of a logprob, against llama.cpp, which rounds activations to 8 bits."""
KNOWN = [name for name in gguf_files.NAMES if name != gguf_files.UNKNOWN_TO_LLAMA_CPP]
TYPES = {
    *("Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL", "MXFP4", "Q3_K", "Q2_K", "Q4_1", "Q5_0", "Q5_1"),
    *("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "F32", "F16", "BF16"),
}


@functools.cache
def model_of(name):
    return dequantised.model_and_state(name)[0]


def error(name):
    tokens, theirs = gguf_files.logprobs(name)
    return (dequantised.logprobs(model_of(name), tokens) - torch.tensor(theirs)).abs().max()


def test_they_hold_every_type():
    assert {each.tensor_type.name for name in gguf_files.NAMES for each in dequantised.stored(name).values()} == TYPES


@pytest.mark.parametrize("name", KNOWN)
def test_llama_cpp_agrees_with_transformers(name):
    assert error(name) < ALLOWED / 2  # The rest is for a server's own rounding.


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN)
def test_any_tensor_in_the_wrong_order_would_show(name):
    unseen = []
    for key, parameter in model_of(name).named_parameters():
        right = parameter.data
        parameter.data = right.flip(0 if len(right) > 1 else -1)
        if error(name) < ALLOWED:
            unseen.append(key)
        parameter.data = right
    assert unseen == []


@pytest.mark.parametrize("name", gguf_files.NAMES)
def test_no_router_is_near_a_tie(name):
    model, gaps = model_of(name), []

    def record(router, arguments):
        scores = arguments[0].flatten(0, -2) @ router.weight.T
        if hasattr(router, "e_score_correction_bias"):
            scores = 4 * (scores.sigmoid() + router.e_score_correction_bias)  # A sigmoid's slope is at most a quarter.
        elif getattr(router, "bias", None) is not None:
            scores = scores + router.bias
        ranked = scores.sort(descending=True).values
        gaps.append((ranked[:, 1] - ranked[:, 2]).min().item())

    routers = [
        model.get_submodule(key.removesuffix(".weight")) for key in model.state_dict() if models.ROUTER.fullmatch(key)
    ]
    hooks = [router.register_forward_pre_hook(record) for router in routers]
    dequantised.logprobs(model, list(range(models.VOCABULARY)))
    for hook in hooks:
        hook.remove()
    assert min(gaps) > 0.25
