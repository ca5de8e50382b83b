"""The dense layers, the head and the embedding of a GGUF file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ...checkpoints import Declined
from ...checkpoints.gguf import GgufError
from ...checkpoints.gguf.architectures import Source
from ...core import self_check
from ...core.checks import TYPE_NAMES
from ...families.linear.cases import EmbedCase
from ...families.linear.op import Dense, embed, pack_parts
from ...weights.blocks import Blocks
from ...weights.formats import RUN
from ...weights.parts import shape_of_parts
from ...weights.shapes import round_up
from ..checkpoint import check_loading
from ..families import declining
from ..linear.method import DenseMethod, Use, check_class, check_engine, projections, sizes
from .file import Claim, File, in_16_bits, part_of, placeholder, type_names, vacate


def is_plain(sources: dict[str, Source]) -> bool:
    """Tell whether vLLM's own parameter holds these as they are. It is then taken as any 16-bit layer is."""
    return all(part.format in ("fp32", TYPE_NAMES.get(torch.get_default_dtype())) for part in _matrices(sources))


def _matrices(sources: dict[str, Source]) -> list[Source]:
    return [part for source in sources.values() for part in source.parts or (source,)]


class GgufLinearMethod(DenseMethod, LinearMethodBase):
    """Packs, checks and runs a layer whose projections may each have a type of their own."""

    def __init__(self, layer: Any, file: File, sources: dict[str, Source]) -> None:
        """Take a layer that vLLM is building, or raise `Declined`."""
        self._file, self.use = file, Use(torch.get_default_dtype())
        self._dtype = self.use.dtype
        self._claim = vars(layer)["rdna_moe_claim"] = Claim(sources)
        check_engine(self._dtype)
        check_loading()
        self._check(layer)
        size, is_quantised = sizes(layer)[1], any(part.is_quantised for part in _matrices(sources))
        start = layer.tp_rank * size if size != layer.input_size else 0
        # A share that ends inside a run takes the whole run, and gives it zeros for the other cards' inputs.
        run = RUN if is_quantised else 1
        self._inputs = range(start // run * run, round_up(start + size, run))
        if len(self._inputs) != size:
            self.input_padding = (start - self._inputs.start, self._inputs.stop - start - size)
        parts = self._share(layer)
        self.stored = type_names(parts)
        with declining():
            self.shape = shape_of_parts([part_of(part) for part in parts])

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        layer.register_parameter(self.parameter, placeholder((self.shape.nbytes,)))

    def process_weights_after_loading(self, layer: Any) -> None:
        self.hold(layer, self._pack(layer))

    def _pack(self, layer: Any) -> Dense:
        device = layer.weight.device
        vacate(layer, self.parameter)
        try:
            dense = pack_parts([self._claim.weights(part) for part in self._share(layer)], device)
        except GgufError:
            raise
        except ValueError as error:
            stored = " or ".join(source.stored_name for source in self._claim.sources.values())
            raise GgufError.at(self._file.name, f"{stored} cannot be packed: {error}") from None
        layer.register_parameter(self.parameter, torch.nn.Parameter(dense.data, requires_grad=False))
        return dense

    def _check(self, layer: Any) -> None:
        check_class(layer)
        matrices = self._whole(layer)
        found = (sum(each.shape[0] for each in matrices), *{size for each in matrices for size in each.shape[1:]})
        self._file.require_shape(layer.prefix, found, (sum(projections(layer).values()), layer.input_size))

    def _whole(self, layer: Any) -> list[Source]:
        """Return the matrices that lie one under another in the layer, over all ranks."""
        matrices = _matrices(self._claim.sources)
        if isinstance(layer, QKVParallelLinear) and len(self._claim.sources) == 2:
            matrices.append(matrices[-1])  # Gemma 4 uses some layers' keys as values.
        return [in_16_bits(matrix, self._dtype) for matrix in matrices]

    def _share(self, layer: Any) -> list[Source]:
        """Return this rank's parts of those matrices."""
        parts, first = [], 0
        for matrix in self._whole(layer):
            for held in self._rows(layer):
                if rows := range(max(held.start, first), min(held.stop, first + matrix.shape[0])):
                    part = matrix.rows(rows.start - first, len(rows))
                    parts.append(part.columns(self._inputs))
            first += matrix.shape[0]
        return parts

    def _rows(self, layer: Any) -> Iterator[range]:
        """Yield the rows that this rank holds of each projection. Ranks that outnumber the KV heads share them."""
        first = 0
        for whole, own in zip(projections(layer).values(), layer.output_partition_sizes, strict=True):
            start = first if own == whole else first + layer.tp_rank // (own * layer.tp_size // whole) * own
            yield range(start, start + own)
            first += whole


class GgufVocabularyMethod(GgufLinearMethod):
    """An embedding or a head. A head that is tied reads the embedding's own bytes."""

    _embedding: Any = None

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return embed(ids, self.dense(layer), self._dtype)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        if self._claim.sources.keys() != embed_tokens.rdna_moe_claim.sources.keys():
            raise GgufError.at(self._file.name, "it has a head of its own, which tie_word_embeddings would drop")
        self._embedding, layer.weight = embed_tokens, embed_tokens.weight
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM comes to the embedding first, since the model holds it before its head."""
        if self._embedding is not None:
            layer.weight = self._embedding.weight
            return self.hold(layer, self._embedding.quant_method.dense(self._embedding))
        if isinstance(layer, ParallelLMHead):
            return super().process_weights_after_loading(layer)
        dense = self._pack(layer)
        self._shape_text = dense.shape_text
        self_check.check(EmbedCase.of(dense, self._dtype), dense.data.device)

    def _check(self, layer: Any) -> None:
        if type(layer) not in (VocabParallelEmbedding, ParallelLMHead):
            raise Declined(f"it is a {type(layer).__name__}, which handles its weights itself")
        (table,) = self._claim.sources.values()
        self._file.require_shape(layer.prefix or "the embedding", table.shape, (layer.org_vocab_size, layer.input_size))

    def _rows(self, layer: Any) -> Iterator[range]:
        yield range(layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index)

    def _share(self, layer: Any) -> list[Source]:
        """vLLM pads the vocabulary, so that the ranks' shares are equal. In every type, bytes of zero are zeros."""
        (table,), parts = self._whole(layer), super()._share(layer)
        padding = layer.num_embeddings_per_partition - sum(part.shape[0] for part in parts)

        def zeros() -> Blocks | Tensor:
            row = table.rows(0, 1).read()
            data = row.data.new_zeros(padding, row.data.shape[1])
            return replace(row, data=data) if isinstance(row, Blocks) else data

        return [*parts, replace(table, shape=(padding, table.shape[1]), read=zeros)] if padding else parts
