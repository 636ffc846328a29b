"""A Transformer layer from its definition, in float64 NumPy, on one document."""

import math

import numpy as np

gelu = np.vectorize(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2)


def apply_norm(x, weights, name, config):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.norm_epsilon)
    return x * weights[f"{name}/scale"] + weights[f"{name}/bias"]


def apply_rope(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] / 10_000 ** (np.arange(half) / half)
    rotated = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], -1)


def apply_layer(x, weights, index, config, positions, bias=0):
    """`bias` is added to the [H, L, L] logits; -inf masks a key."""
    layer_weights = {
        name.split("layers/")[1]: w[index] for name, w in weights.items() if "layers/" in name
    }

    def apply_linear(x, name):
        return x @ layer_weights[f"{name}/kernel"] + layer_weights[f"{name}/bias"]

    def attend(x):
        q, k, v = (
            apply_linear(x, f"attention/{name}").reshape(len(x), config.num_heads, -1)
            for name in ("query", "key", "value")
        )
        if config.positions == "rotary":
            q, k = apply_rope(q, positions), apply_rope(k, positions)
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1]) + bias)
        out = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        return apply_linear(out.reshape(x.shape), "attention/output")

    def apply_mlp(x):
        return apply_linear(gelu(apply_linear(x, "expand")), "contract")

    for sublayer, name in (attend, "attention_norm"), (apply_mlp, "mlp_norm"):
        if config.norm == "pre":
            x = x + sublayer(apply_norm(x, layer_weights, name, config))
        else:
            x = apply_norm(x + sublayer(x), layer_weights, name, config)
    return x


def embed_tokens(ids, positions, weights, config):
    x = weights["encoder/embeddings/tokens/embedding"][ids].astype(np.float64)
    if config.positions == "learned":
        x = x + weights["encoder/embeddings/positions/embedding"][positions]
    return apply_norm(x, weights, "encoder/norm", config) if config.norm == "post" else x


def apply_final_norm(x, weights, config):
    return apply_norm(x, weights, "encoder/norm", config) if config.norm == "pre" else x


def encode(ids, weights, config, bias=0):
    positions = np.arange(len(ids))
    x = embed_tokens(ids, positions, weights, config)
    for index in range(config.num_layers):
        x = apply_layer(x, weights, index, config, positions, bias)
    return apply_final_norm(x, weights, config)
