"""The Transformer layer, and stacks of layers whose variables have a leading layer axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from longseq import sharding
from longseq.kernels import cpu
from longseq.kernels.dropout import apply_dropout
from longseq.models.abstract_model import TrainOnlyState
from longseq.models.attention import MultiHeadAttention
from longseq.models.branches import Branch
from longseq.models.config import ModelConfig
from longseq.models.layers import (
    ACTIVATIONS,
    COLUMN_PARALLEL,
    ROW_PARALLEL,
    LayerNorm,
    create_linear,
    fold_in_optional,
    remat_elementwise,
)
from longseq.models.remat import choose_remat_policy, should_scan_layers

Sublayer = tuple[Callable[[Array], Array], LayerNorm]
# Takes a layer, its input and its index. Returns its output, and any arrays to collect.
ApplyLayerFn = Callable[[Any, Array, Array], tuple[Array, Any]]
_ScanBody = Callable[[Array, Any], tuple[Array, Any]]


class TransformerLayer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention = MultiHeadAttention(config, rngs)
        self.attention_norm = LayerNorm(config)
        widths = config.width, config.mlp_dim
        self.expand = create_linear(config, *widths, rngs, COLUMN_PARALLEL, "mlp")
        self.contract = create_linear(config, *widths[::-1], rngs, ROW_PARALLEL, "mlp")
        if config.gated_mlp:
            self.mlp_gate = create_linear(config, *widths, rngs, COLUMN_PARALLEL, "mlp")
        self.mlp_norm = LayerNorm(config)

    def __call__(
        self,
        x: Float[Array, "B L E"],
        branches: Sequence[Branch],
        index: Array | int,
        key: PRNGKeyArray | None,
        cross_attention: Sublayer | None = None,
    ) -> Array:
        key = fold_in_optional(key, index)

        def apply_attention(x: Array) -> Array:
            return self.attention(x, branches, index, fold_in_optional(key, 2))

        sublayers: list[Sublayer] = [(apply_attention, self.attention_norm)]
        sublayers += [cross_attention] if cross_attention else []
        sublayers.append((self._apply_mlp, self.mlp_norm))
        return sharding.shard_activations(_apply_sublayers(self.config, x, sublayers, index, key))

    def _apply_mlp(self, x: Array) -> Array:
        activation = ACTIVATIONS[self.config.activation]

        @remat_elementwise
        def contract(hidden: Array, gate: Array | None) -> Array:
            return self.contract(activation(hidden) if gate is None else activation(gate) * hidden)

        def apply_mlp(x: Array) -> Array:
            return contract(self.expand(x), self.mlp_gate(x) if self.config.gated_mlp else None)

        should_remat = choose_remat_policy(self.config, x) == "mlp"
        return (jax.checkpoint(apply_mlp) if should_remat else apply_mlp)(x)


def _apply_sublayers(
    config: ModelConfig,
    x: Float[Array, "B L E"],
    sublayers: Sequence[Sublayer],
    layer_index: Array | int,
    key: PRNGKeyArray | None,
) -> Array:
    """Applies each (function, norm) with dropout and a residual connection."""
    if config.norm == "post":
        for index, (function, norm) in enumerate(sublayers):
            _, x = norm.add_and_normalize(x, function(x), fold_in_optional(key, index))
        return x
    # Each residual connection is fused with the next sublayer's norm.
    update = update_key = None
    for index, (function, norm) in enumerate(sublayers):
        x, normalized = norm.add_and_normalize(x, update, update_key)
        if config.embedding_norm and index == 0:
            x = jnp.where(layer_index == 0, normalized, x)
        update, update_key = function(normalized), fold_in_optional(key, index)
    assert update is not None
    return x + apply_dropout(update, config.dropout, update_key)


def create_stack(
    config: ModelConfig, rngs: nnx.Rngs, create_layer: Callable[..., nnx.Module] = TransformerLayer
) -> Any:
    keys = jax.random.split(rngs.params(), config.num_layers)
    stack = nnx.vmap(lambda key: create_layer(config, nnx.Rngs(key)))(keys)
    for _, node in nnx.iter_graph(stack):
        if isinstance(node, nnx.Variable):
            node.set_metadata(is_stacked=True)
    return stack


def split_stack(stack: TransformerLayer, starts: Sequence[int]) -> list[TransformerLayer]:
    """Shorter stacks that begin at the layer indices `starts`, the first of which is 0."""
    if len(starts) == 1:
        return [stack]
    graph, state = nnx.split(stack)
    leaves, treedef = jax.tree.flatten(state)
    parts = zip(*(jnp.split(x, starts[1:]) for x in leaves), strict=True)
    return [nnx.merge(graph, jax.tree.unflatten(treedef, part)) for part in parts]


def scan_layers(
    stack: Any, layer_fns: Sequence[ApplyLayerFn], x: Array, training: bool, first_index: int = 0
) -> tuple[Array, Any]:
    """Passes `x` through each layer with its entry of `layer_fns`, scanned or unrolled.

    Each distinct function is traced once. Also returns their second outputs, stacked.
    """
    graph, state = nnx.split(stack)
    policy = choose_remat_policy(stack.config, x)
    is_scanned = len(layer_fns) > 1 and should_scan_layers(stack.config, policy, training)

    def create_body(apply_layer: ApplyLayerFn) -> _ScanBody:
        def run_layer(x: Array, indexed_state: tuple[Array, Any]) -> tuple[Array, Any]:
            layer = nnx.merge(graph, indexed_state[1], copy=True)
            x, output = apply_layer(layer, x, indexed_state[0])
            return x, (nnx.state(layer, TrainOnlyState), output)

        body: _ScanBody = run_layer
        if policy == "full":
            body = jax.checkpoint(run_layer, prevent_cse=not is_scanned)
            if training and not is_scanned:
                body = cpu.preserve_remat(body, _skip_layer)
        # With jit, unrolled layers are traced and differentiated once.
        return jax.jit(body) if training and not is_scanned else body

    bodies = {function: create_body(function) for function in layer_fns}
    inputs = first_index + jnp.arange(len(layer_fns)), state
    if is_scanned:
        body_indices = jnp.array(list(map(list(bodies).index, layer_fns)))
        x, (updated_state, outputs) = jax.lax.scan(
            lambda x, inputs: jax.lax.switch(inputs[0], list(bodies.values()), x, inputs[1]),
            x,
            (body_indices, inputs),
        )
    else:
        x, (updated_state, outputs) = _scan_unrolled([bodies[f] for f in layer_fns], x, inputs)
    nnx.update(stack, updated_state)
    return x, outputs


def _skip_layer(x: Array, indexed_state: tuple[Array, Any]) -> tuple[Array, Any]:
    return x, (nnx.filter_state(indexed_state[1], TrainOnlyState), None)


def _scan_unrolled(bodies: Sequence[_ScanBody], carry: Any, stacked: Any) -> tuple[Any, Any]:
    leaves, treedef = jax.tree.flatten(stacked)
    outputs = []
    for body, *inputs in zip(bodies, *map(jnp.unstack, leaves), strict=True):
        carry, output = body(carry, jax.tree.unflatten(treedef, inputs))
        outputs.append(output)
    return carry, jax.tree.map(lambda *arrays: jnp.stack(arrays), *outputs)
