"""Model FLOPs of one forward pass over one example: matmuls only, without rematerialization."""

from longseq.models.config import ModelConfig
from longseq.models.schemes import create_adapter


def estimate_encoder_length(config: ModelConfig, length: int) -> float:
    """`length`, plus the copies in overlapping windows and any global tokens."""
    return create_adapter(config).estimate_layout_length(length)


def estimate_encoder_flops(config: ModelConfig, length: int, causal: bool = False) -> float:
    adapter = create_adapter(config)
    return adapter.estimate_flops(length, causal) + sum(
        adapter.estimate_layer_flops(length, scheme.keys_per_query(length, causal))
        for scheme in filter(None, config.layer_overrides)
    )


def estimate_decoder_flops(
    config: ModelConfig, layer_count: int, input_length: int, target_length: int
) -> float:
    head_tokens = config.num_heads * target_length + config.kv_head_count * input_length
    cross_projections = 4 * config.width * config.head_dim * head_tokens
    key_count = target_length / 2 + input_length
    layer_flops = create_adapter(config).estimate_layer_flops(target_length, key_count)
    return layer_count * (layer_flops + cross_projections)


def estimate_logit_flops(
    config: ModelConfig, target_count: int, has_transform: bool = True
) -> float:
    return 2 * target_count * config.width * (has_transform * config.width + config.vocab_size)
