"""Pallas kernels, which read key blocks in place and keep the scores in on-chip memory.

The arithmetic (flash.py), the block index and the VJP are shared. gpu.py and tpu.py move tiles.
"""

from typing import NamedTuple

# Callers need these definitions without importing Pallas.
GPU_TILE_SIZE = 64
# A warp holds one token's features in registers, and a warpgroup has four warps.
GPU_TOKENS_PER_STEP = 4


class NormSettings(NamedTuple):
    """`is_centered` is True for LayerNorm, and False for RMSNorm."""

    epsilon: float
    dropout_rate: float
    is_centered: bool = True
