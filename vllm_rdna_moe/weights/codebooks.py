"""The codebooks of GGUF's types, as the `gguf` package has them."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_GAINS = {"iq3_s": 1, "iq3_xxs": 1 / 4, "iq2_s": 1 / 8, "iq2_xs": 1 / 8, "iq2_xxs": 1 / 8}
"""These make each type's sub-scale an odd integer."""


@functools.cache
def codebook(name: str) -> "np.ndarray":
    """Return fp16 [entries, the type's width]."""
    import numpy as np  # Not sooner: every command imports the plans, and so this.
    from gguf import quants

    if name == "iq4_nl":
        values = np.array(quants.IQ4_NL.kvalues, np.float16)
        return np.stack([np.tile(values, len(values)), values.repeat(len(values))], axis=1)
    quant = getattr(quants, name.upper())
    quant.init_grid()
    return (quant.grid.reshape(quant.grid_shape) * _GAINS[name]).astype(np.float16)
