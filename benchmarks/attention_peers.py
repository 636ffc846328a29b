"""PyTorch attention baselines. They take [B, H, L, D] tensors."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.timing import BenchmarkFn
from longseq import kernels
from longseq.attention import BigBird, attend
from longseq.attention.base import AttentionContext

AttentionFn = Callable[..., torch.Tensor]

_SCHEME = BigBird()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A GPU's default tiles are larger than BigBird's blocks.
_FLEX_TILES = {f"BLOCK_{x}": _SCHEME.block_size for x in ("M", "N", "M1", "N1", "M2", "N2")}
FLEX_KERNEL_OPTIONS = _FLEX_TILES if DEVICE == "cuda" else None


def create_transformers_bigbird(
    length: int, dtype: torch.dtype = torch.float32, batch_size: int = 1
) -> AttentionFn:
    """In train mode, since eval mode replaces every random block by block 0."""
    from transformers.models.big_bird import modeling_big_bird as big_bird

    block_size = _SCHEME.block_size
    layer = big_bird.BigBirdBlockSparseAttention(big_bird.BigBirdConfig(), seed=0).train()
    mask = torch.ones(batch_size, length, dtype=dtype, device=DEVICE)
    blocked, *masks = big_bird.BigBirdModel.create_masks_for_block_sparse_attn(mask, block_size)

    def attend_block_sparse(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        _, head_count, _, head_dim = q.shape
        sizes = (
            head_count,
            _SCHEME.random_blocks,
            head_dim,
            block_size,
            block_size,
            batch_size,
            length,
            length,
        )
        return layer.bigbird_block_sparse_attention(
            *(q, k, v, *masks, blocked, blocked, *sizes),
            seed=0,
            plan_from_length=None,
            plan_num_rand_blocks=None,
        )[0]

    return attend_block_sparse


def attend_dense(causal: bool, *qkv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(
        SDPBackend.CUDNN_ATTENTION if DEVICE == "cuda" else SDPBackend.FLASH_ATTENTION
    ):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=causal)


def create_block_mask(length: int, head_count: int, causal: bool, layer: int = 0) -> BlockMask:
    """The blocks of longseq's default BigBird pattern."""
    context = AttentionContext(
        kernels.Backend("xla"), jax.numpy.ones((1, length), bool), causal, layer, layer + 1
    )
    table = np.asarray(_SCHEME.build_block_table(context, head_count))
    block_count = table.shape[2]
    # The extra last column absorbs the unused slots, whose index is -1.
    is_active = np.zeros((1, head_count, block_count, block_count + 1), bool)
    np.put_along_axis(is_active, table, True, -1)
    is_active = is_active[..., :block_count]
    is_active[:, :, : _SCHEME.global_blocks] = True
    diagonal = is_active & np.eye(block_count, dtype=bool)
    full_blocks = np.tril(is_active, -1) if causal else is_active & ~diagonal

    def list_blocks(is_selected: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        order = np.argsort(~is_selected, -1, kind="stable")
        return torch.from_numpy(is_selected.sum(-1)).int(), torch.from_numpy(order).int()

    # Only diagonal blocks consult mask_mod; full blocks take FlexAttention's faster path.
    return BlockMask.from_kv_blocks(
        *list_blocks(diagonal),
        *list_blocks(full_blocks),
        BLOCK_SIZE=_SCHEME.block_size,
        mask_mod=(lambda example, head, query, key: query >= key) if causal else None,
    ).to(DEVICE)


def create_flex_bigbird(length: int, head_count: int, causal: bool) -> AttentionFn:
    # Past its limit of recompilations, PyTorch would fall back to eager, quadratic code.
    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    block_mask = create_block_mask(length, head_count, causal)
    return functools.partial(compiled, block_mask=block_mask, kernel_options=FLEX_KERNEL_OPTIONS)


def create_jobs(
    name: str, inputs: Sequence[jax.Array], causal: bool
) -> dict[tuple[str, bool], BenchmarkFn]:
    """Jobs by the baseline's label and by whether they include the backward pass.

    Args:
      name: "dense", "Transformers" or "FlexAttention".
      inputs: q, k, v and the output's cotangent, as [B, L, H, D].
    """
    batch_size, length, head_count, _ = inputs[0].shape
    dtype = getattr(torch, inputs[0].dtype.name)
    *qkv, cotangent = (
        torch.from_numpy(np.asarray(x, np.float32).swapaxes(1, 2).copy()).to(DEVICE, dtype)
        for x in inputs
    )
    differentiable_qkv = [x.clone().requires_grad_() for x in qkv]
    attention_fn: AttentionFn
    if name == "dense":
        name = "dense cuDNN" if DEVICE == "cuda" else "dense SDPA"
        attention_fn = functools.partial(attend_dense, causal)
    elif name == "Transformers":
        attention_fn = create_transformers_bigbird(length, dtype, batch_size)
    else:
        attention_fn = create_flex_bigbird(length, head_count, causal)
        expected = attend(inputs[0][-1:], inputs[1][-1:], inputs[2][-1:], _SCHEME, causal=causal)
        actual = attention_fn(*qkv)[-1:].float().cpu().numpy().swapaxes(1, 2)
        tolerance = 1e-4 if dtype.itemsize == 4 else 0.05
        np.testing.assert_allclose(actual, np.float32(expected), atol=tolerance)

    def differentiate() -> object:
        out = attention_fn(*differentiable_qkv)
        return torch.autograd.grad(out, differentiable_qkv, cotangent.view(out.shape))

    jobs: dict[tuple[str, bool], BenchmarkFn] = {
        (name, False): functools.partial(attention_fn, *qkv)
    }
    if name != "FlexAttention" or DEVICE == "cuda":  # It has no backward pass on the CPU.
        jobs[name, True] = differentiate
    return jobs
