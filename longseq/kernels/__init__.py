"""Attention kernels and backends, independent of the attention schemes."""

from longseq.kernels.backend import BACKENDS, Backend
from longseq.kernels.fused import GPU_TILE_SIZE
from longseq.kernels.pattern import (
    MASK_VALUE,
    NO_BLOCK,
    AttentionOutput,
    EdgeBias,
    Kernel,
    Pattern,
    Span,
    merge,
)

__all__ = [
    "BACKENDS",
    "GPU_TILE_SIZE",
    "MASK_VALUE",
    "NO_BLOCK",
    "AttentionOutput",
    "Backend",
    "EdgeBias",
    "Kernel",
    "Pattern",
    "Span",
    "merge",
]
