"""BigBird's random blocks: a uniform sample, and the plans of the official release."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from longseq.array_ops import hash_words
from longseq.kernels import NO_BLOCK

# The official release draws from this many leading tokens.
_OFFICIAL_CANDIDATE_TOKENS = 1024


def sample_without_replacement(
    population_size: Int[Array, "B 1 N"],
    sample_count: int,
    head_indices: Int[Array, "H"],
    row: Int[Array, "... N"],
    seed: int,
    layer: int | Array,
) -> Int[Array, "B H N sample_count"]:
    """Samples distinct indices below `population_size` for each head and query block.

    Uses Floyd's algorithm: one uniform draw per sample. Pads with NO_BLOCK if `sample_count`
    exceeds `population_size`.
    """
    head = head_indices[:, None]
    block_indices = jnp.zeros(
        (len(population_size), len(head_indices), row.shape[-1], 0), jnp.int32
    )
    for step in range(sample_count):
        max_index = population_size - sample_count + step
        candidate = (hash_words(seed, layer, head, row, step) >> 1).astype(jnp.int32) % (
            max_index.clip(0) + 1
        )
        sample = jnp.where((block_indices == candidate[..., None]).any(-1), max_index, candidate)
        block_indices = jnp.concatenate(
            [block_indices, jnp.where(max_index < 0, NO_BLOCK, sample)[..., None]], -1
        )
    return block_indices


@functools.cache
def make_official_paper_plan(
    seed: int, head_count: int, block_count: int, block_size: int, sample_count: int, length: int
) -> np.ndarray:
    """Returns [H, N, sample_count] indices for PAPER_LENGTHS, sliced from a `length` plan."""
    generator = np.random.RandomState(seed)
    row_count = length // block_size
    plan = np.full((head_count, max(row_count, block_count), sample_count), NO_BLOCK, np.int32)
    for head in range(head_count):
        for row in range(1, row_count - 1):
            candidates = range(1, min(_OFFICIAL_CANDIDATE_TOKENS // block_size, row_count - 1))
            allowed = [
                block for block in candidates if abs(block - row) > 1 or row >= row_count - 3
            ]
            block_indices = generator.permutation(allowed)[:sample_count]
            plan[head, row, : len(block_indices)] = block_indices
    return plan[:, :block_count]


@functools.cache
def make_official_general_plan(
    seed: int, head_count: int, block_count: int, sample_count: int
) -> np.ndarray:
    """Returns [H, N, sample_count] block indices for lengths outside PAPER_LENGTHS."""
    generator = np.random.RandomState(seed)
    pool_size = 2 * sample_count + 5
    plan = np.full((head_count, block_count, sample_count), NO_BLOCK, np.int32)
    for row in range(1, block_count):
        excluded = {0, pool_size - 1, row - 1, row, row + 1}
        excluded |= {1: {pool_size - 2}, pool_size - 2: {1}}.get(row, set())
        for head in range(head_count):
            plan[head, row] = [b for b in generator.permutation(pool_size) if b not in excluded][
                :sample_count
            ]
    return plan


# The lengths at which each release uses the paper's plan of random blocks.
PAPER_LENGTHS = {"official": (1024, 2048, 3072, 4096), "transformers": (1024, 3072, 4096)}
