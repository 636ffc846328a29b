"""Random patterns, and the comparison of a kernel with the reference kernel."""

import dataclasses

import jax
import numpy as np

from longseq.kernels import NO_BLOCK, AttentionOutput, EdgeBias, Pattern, Span, reference
from tests.kernels.checks import add_gradient_outputs, assert_close, sample_normal

ALL_MASK_FIELDS = "query_mask key_mask within outside"
SLOT_COUNT = 3
LABEL_COUNT = 5


def make_random_pattern(
    seed, query_count, key_count, fields, shared, global_blocks, block_size, batch_size, head_count
):
    generator = np.random.default_rng(seed)
    batch_size, head_count = (1, 1) if shared else (batch_size, head_count)

    def make_span():
        # Nearby starts let entire key blocks be skipped. Some spans are empty or out of range.
        start = np.arange(query_count) * key_count // query_count + generator.integers(
            -9, 4, (batch_size, query_count)
        )
        return Span(start, start + generator.integers(-2, 14, start.shape))

    table_shape = (batch_size, head_count, -(-query_count // block_size), SLOT_COUNT)
    field_values = {
        "query_mask": generator.random((batch_size, query_count)) < 0.8,
        "key_mask": generator.random((batch_size, key_count))
        < generator.random((batch_size, 1)) * 1.5,
        "within": make_span(),
        "outside": make_span(),
        "table": generator.integers(NO_BLOCK, -(-key_count // block_size), table_shape),
    }
    if "edge_bias" in fields:
        block_ids = np.arange(NO_BLOCK, -(-key_count // block_size))
        distinct = generator.permuted(np.tile(block_ids, (*table_shape[:3], 1)), axis=3)
        field_values["table"] = distinct[..., :SLOT_COUNT]
        shapes = (
            (batch_size, query_count, SLOT_COUNT * block_size),
            (batch_size, min(global_blocks * block_size, query_count), key_count),
        )
        labels, global_labels = (generator.integers(-1, LABEL_COUNT, x, np.int8) for x in shapes)
        field_values["edge_bias"] = EdgeBias(None, labels, global_labels if global_blocks else None)
    selected_fields = {field: field_values[field] for field in fields.split()}
    return Pattern(**selected_fields, block_size=block_size, global_blocks=global_blocks)


def fill_padding_with_nan(x, mask):
    return x if mask is None else np.where(mask[..., None, None], x, np.float32("nan"))


def assert_matches_reference(
    kernel, seed_count, query_count, key_count, *settings, block_size=4, batch_size=3, head_count=5
):
    """The default sizes are primes, so the last block, chunk and group are all partial."""

    def differentiate(kernel):
        def attend(query_inputs, k, v, pattern):
            q, logits = query_inputs
            bias = pattern.edge_bias and pattern.edge_bias.replace_logits(logits)
            return kernel(q, k, v, dataclasses.replace(pattern, edge_bias=bias))

        return jax.jit(add_gradient_outputs(attend))

    kernel, reference_kernel = map(differentiate, (kernel, reference.attend_blocks))
    query_shape, key_shape = (
        (batch_size, query_count, head_count),
        (batch_size, key_count, head_count),
    )
    for seed in range(seed_count):
        pattern = make_random_pattern(
            seed, query_count, key_count, *settings, block_size, batch_size, head_count
        )
        shapes = (
            (*query_shape, 6),
            (*key_shape, 6),
            (*key_shape, 2),
            (*query_shape, 2),
            query_shape,
            (*query_shape, LABEL_COUNT),
        )
        q, k, v, d_out, d_lse, logits = sample_normal(*shapes, seed=seed)
        q, logits = (fill_padding_with_nan(x, pattern.query_mask) for x in (q, logits))
        k, v = (fill_padding_with_nan(x, pattern.key_mask) for x in (k, v))
        inputs = (q, logits), k, v, AttentionOutput(d_out, d_lse), pattern
        assert_close(kernel(*inputs), reference_kernel(*inputs))
