"""longseq's BigBird MLM step as an optimized PyTorch baseline.

It has the same weights, batch and block masks, under torch.compile with FlexAttention, autocast,
one QKV projection, fused AdamW, and logits at the masked positions only.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

from benchmarks import attention_peers
from benchmarks.timing import BenchmarkFn
from longseq.models.config import ModelConfig
from longseq.planning.plan import make_dummy_batch
from longseq.tasks import MaskedLM

_Params = Mapping[str, torch.Tensor]
_LAYER_PREFIX = "encoder/layers/"


def convert_weights(weights: Mapping[str, Any], device: str) -> tuple[_Params, list[_Params]]:
    """Returns the parameters outside the layers, and a list of per-layer parameters."""

    def to_parameter(name: str, x: np.ndarray) -> torch.Tensor:
        x = x.T if name.endswith("kernel") else x
        return torch.nn.Parameter(torch.from_numpy(x.copy()).to(device))

    shared = {name: np.asarray(x) for name, x in weights.items()}
    stacked = {
        name.removeprefix(_LAYER_PREFIX): shared.pop(name)
        for name in weights
        if name.startswith(_LAYER_PREFIX)
    }
    for kind in "kernel", "bias":
        parts = [stacked.pop(f"attention/{name}/{kind}") for name in ("query", "key", "value")]
        stacked[f"qkv/{kind}"] = np.concatenate(parts, -1)
    return {name: to_parameter(name, x) for name, x in shared.items()}, [
        {name: to_parameter(name, x[index]) for name, x in stacked.items()}
        for index in range(len(stacked["qkv/bias"]))
    ]


def compute_loss(
    config: ModelConfig,
    shared: _Params,
    layers: list[_Params],
    block_masks: list[Any],
    rope_tables: tuple[torch.Tensor, torch.Tensor],
    batch: _Params,
) -> torch.Tensor:
    def project(params: _Params, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, params[f"{name}/kernel"], params[f"{name}/bias"])

    def normalize(params: _Params, name: str, x: torch.Tensor) -> torch.Tensor:
        affine = params[f"{name}/scale"], params[f"{name}/bias"]
        return functional.layer_norm(x, (config.width,), *affine, config.norm_epsilon)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        (first_half, second_half), (cos, sin) = x.chunk(2, -1), rope_tables
        return torch.cat(
            [first_half * cos - second_half * sin, second_half * cos + first_half * sin], -1
        ).to(x.dtype)

    table = shared["encoder/embeddings/tokens/embedding"]
    dropout = functools.partial(functional.dropout, p=config.dropout)
    x = dropout(functional.embedding(batch["ids"], table).to(getattr(torch, config.dtype)))
    options = attention_peers.FLEX_KERNEL_OPTIONS
    for layer, block_mask in zip(layers, block_masks, strict=True):
        qkv = project(layer, "qkv", normalize(layer, "attention_norm", x))
        q, k, v = qkv.unflatten(2, (3, config.num_heads, -1)).permute(2, 0, 3, 1, 4)
        out = flex_attention(rotate(q), rotate(k), v, block_mask=block_mask, kernel_options=options)
        x = x + dropout(project(layer, "attention/output", out.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(project(layer, "expand", normalize(layer, "mlp_norm", x)))
        x = x + dropout(project(layer, "contract", hidden))
    x = normalize(shared, "encoder/norm", x.take_along_dim(batch["positions"][..., None], 1))
    x = functional.gelu(project(shared, "token_head/transform", x))
    x = normalize(shared, "token_head/norm", x)
    logits = functional.linear(x, table, shared["token_head/bias"])
    targets = torch.where(batch["is_target"] > 0, batch["targets"], -100)
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def create_loss(config: ModelConfig, batch_size: int) -> tuple[BenchmarkFn, list[torch.Tensor]]:
    """Returns the compiled loss of the initial model on a fixed batch, and the parameters."""
    task, device, length = MaskedLM(), attention_peers.DEVICE, config.max_length
    shared, layers = convert_weights(
        task.create_abstract_model(config).init_variables(jax.random.key(0)), device
    )
    batch = {
        name: torch.from_numpy(x.astype(np.int64)).to(device)
        for name, x in make_dummy_batch(task, config, batch_size).items()
    }
    block_masks = [
        attention_peers.create_block_mask(length, config.num_heads, False, layer)
        for layer in range(config.num_layers)
    ]
    frequencies = 10_000 ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    angles = (torch.arange(length)[:, None] * frequencies).to(device)
    arguments = config, shared, layers, block_masks, (angles.cos(), angles.sin()), batch
    compiled = torch.compile(compute_loss, dynamic=False, fullgraph=True)

    def run_forward() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=config.dtype == "bfloat16"):
            return compiled(*arguments)

    return run_forward, [x for params in (shared, *layers) for x in params.values()]


def create_step(config: ModelConfig, batch_size: int) -> BenchmarkFn:
    run_forward, parameters = create_loss(config, batch_size)
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)

    def run_step() -> None:
        loss: Any = run_forward()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step
