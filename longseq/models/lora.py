"""Low-rank adapters (Hu et al., 2021) on the linear layers of a model's layer stacks."""

import fnmatch
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from longseq.models.abstract_model import Variables
from longseq.models.layers import COLUMN_PARALLEL, ROW_PARALLEL, WEIGHT_DECAY, Linear

ADAPTER_NAMES = "lora_a", "lora_b"


def add_adapters(
    module: nnx.Module, rank: int, patterns: Sequence[str], rngs: nnx.Rngs
) -> nnx.Module:
    """Modifies `module` in place. `lora_b` starts at 0, so the outputs are unchanged.

    Args:
      patterns: globs of the names of the kernels to adapt.
    """
    for path, linear in list(nnx.iter_graph(module)):
        name = "/".join(map(str, (*path, "kernel")))
        if not (isinstance(linear, Linear) and any(fnmatch.fnmatch(name, x) for x in patterns)):
            continue
        if (metadata := linear.kernel.get_metadata()).get("is_stacked"):
            layer_count, input_width, output_width = linear.kernel.shape
            a = (
                jax.random.normal(rngs.params(), (layer_count, input_width, rank))
                / input_width**0.5
            )
            b = jnp.zeros((layer_count, rank, output_width))
            axis, options = metadata["tensor_axis"], WEIGHT_DECAY | {"is_stacked": True}
            linear.lora_a = nnx.Param(
                a, tensor_axis=axis if axis == ROW_PARALLEL else None, **options
            )
            linear.lora_b = nnx.Param(
                b, tensor_axis=axis if axis == COLUMN_PARALLEL else None, **options
            )
    return module


def merge_adapters(variables: Variables) -> Variables:
    """Returns the variables of the equivalent model without adapters."""
    merged = {name: x for name, x in variables.items() if not name.endswith(ADAPTER_NAMES)}
    for prefix in (x.removesuffix("lora_a") for x in variables if x.endswith("lora_a")):
        a, b = (variables[prefix + name] for name in ADAPTER_NAMES)
        merged[prefix + "kernel"] += jnp.matmul(a, b, precision="highest")
    return merged
