"""The files' models as transformers would hold them. Only the `gguf` package and our converter take part."""

import gguf
import torch

from tools.llama_cpp import tensors

from . import FOLDER, models


def stored(name):
    """Return every tensor of a model's files, by GGUF's name, as the `gguf` package reads it."""
    parts = sorted(FOLDER.glob(f"{name}*.gguf"))
    return {tensor.name: tensor for part in parts for tensor in gguf.GGUFReader(part).tensors}


def model_and_state(name):
    """Return the model in fp32, and its state by transformers' names with the draft head's added."""
    model = models.MODELS[name].in_transformers()
    values = {key: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for key, each in stored(name).items()}
    state = tensors.restored(values, like=models.blank_state(model), config=models.MODELS[name].full_config())
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    return model, state


def logprobs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
