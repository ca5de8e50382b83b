import pytest
import torch


@pytest.fixture
def gemm_arguments():
    """Two rows, each routed to both of two experts."""
    generator = torch.Generator().manual_seed(0)

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)

    return {
        "a": torch.randn(2, 128, generator=generator).half(),
        "c": torch.zeros(4, 64, dtype=torch.float16),
        "b_q_weight": words(2, 16, 64),
        "b_scales": torch.full((2, 4, 64), 0.01, dtype=torch.float16),
        "b_qzeros": words(2, 4, 8),
        "topk_weights": torch.full((4,), 0.5),
        "sorted_token_ids": torch.tensor([0, 2, 1, 3], dtype=torch.int32),
        "expert_ids": torch.tensor([0, 1], dtype=torch.int32),
        "num_tokens_post_padded": torch.tensor([4], dtype=torch.int32),
        "top_k": 2,
        "block_size_m": 2,
        "mul_topk_weight": True,
    }
