"""The named backends: their hardware requirements and their kernel dispatch."""

import dataclasses
import functools
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longseq import hardware
from longseq.errors import require, require_choice
from longseq.kernels import dense, reference, xla
from longseq.kernels.pattern import AttentionOutput, Kernel, Pattern, mask_padding

_MIN_JAX_VERSION_GPU = 0, 11, 2
_MAX_HEAD_DIM = 128
_MAX_SEQ_LEN = 2**24  # The fused kernels hold positions in float32.


@dataclasses.dataclass(frozen=True)
class FusedKernel:
    """A Pallas kernel. With `interpret` it runs slowly on any device, and also takes float32."""

    platform: str
    interpret: bool = False

    def __call__(self, q: Array, k: Array, v: Array, pattern: Pattern) -> AttentionOutput:
        # Pallas takes most of a second to import.
        from longseq.kernels.fused.attention import attend_tiles

        if self.platform == "tpu":
            from longseq.kernels.fused.tpu import Tpu

            return attend_tiles(Tpu(self.interpret), q, k, v, pattern)
        from longseq.kernels.fused.gpu import Gpu

        architecture = 9 if self.interpret else hardware.get_compute_capability()[0]
        return attend_tiles(Gpu(architecture, self.interpret), q, k, v, pattern)


BACKENDS: dict[str, Kernel] = {
    "xla": xla.attend_blocks,
    "reference": reference.attend_blocks,
    "gpu": FusedKernel("gpu"),
    "cudnn": xla.attend_blocks,
    "tpu": FusedKernel("tpu"),
    "gpu_interpreted": FusedKernel("gpu", interpret=True),
    "tpu_interpreted": FusedKernel("tpu", interpret=True),
}
_DENSE_KERNELS: dict[str, dense.DenseKernel] = {
    "gpu": dense.attend_cudnn,
    "cudnn": dense.attend_cudnn,
    "tpu": dense.attend_splash,
    "gpu_interpreted": functools.partial(dense.attend_cudnn, interpret=True),
    "tpu_interpreted": functools.partial(dense.attend_splash, interpret=True),
}
# The backends that need each accelerator, fastest first.
ACCELERATOR_BACKENDS = {"gpu": ("gpu", "cudnn"), "tpu": ("tpu",)}


@dataclasses.dataclass(frozen=True)
class Backend:
    """Calls the kernel `BACKENDS[name]`, or the vendor's for dense attention.

    Attributes:
      finite_padding: the caller guarantees that padding has no NaN or infinity, in the inputs or
        the cotangents. That saves a fused kernel one pass over each.
    """

    name: str
    finite_padding: bool = False

    def __post_init__(self) -> None:
        require_choice("backend", self.name, BACKENDS)

    @property
    def is_fused_gpu(self) -> bool:
        """Whether a block table of GPU_TILE_SIZE reads keys in place, without a gather."""
        return self.name in ("gpu", "gpu_interpreted")

    def get_unsupported_reason(self, dtype: Any, head_dim: int, length: int) -> str | None:
        platform, kind = hardware.get_target_device()
        if self.is_fused_gpu and jax.__version_info__ < _MIN_JAX_VERSION_GPU:
            return f"needs Python 3.12 and its newer jax; this is jax {jax.__version__}"
        required = next(
            (x for x, names in ACCELERATOR_BACKENDS.items() if self.name in names), None
        )
        if required is None:
            return None
        if platform != required:
            return f"needs a {required.upper()}, but the device is {kind!r}"
        if kind in ("TPU v2", "TPU v3"):  # Their scalar memory is too small for the tables.
            return f"needs a TPU from v4 on, but the device is {kind!r}"
        if not hardware.has_bfloat16_matmul():
            return f"needs an NVIDIA GPU from Ampere on, but the device is {kind!r}"
        if jnp.dtype(dtype) != jnp.bfloat16:
            return f"needs bfloat16, got {jnp.dtype(dtype)}"
        if self.name != "cudnn" and (head_dim > _MAX_HEAD_DIM or length > _MAX_SEQ_LEN):
            return (
                f"needs a head size <= {_MAX_HEAD_DIM} and a length <= {_MAX_SEQ_LEN:,}, "
                f"got {head_dim} and {length:,}"
            )
        return None

    def require_support(self, dtype: Any, head_dim: int, length: int) -> None:
        reason = self.get_unsupported_reason(dtype, head_dim, length)
        require(not reason, "backend", f"{self.name!r} {reason}. 'xla' runs anywhere")

    def _has_dense_kernel(self) -> bool:
        if self.name.startswith("tpu") and is_checking_vma():
            return False  # Splash attention does not declare which axes its outputs vary over.
        if self.name in ACCELERATOR_BACKENDS["gpu"] and not hardware.get_attached_device():
            # Tracing a cuDNN call needs the CUDA plugin. From jax 0.12, compiling it needs a GPU.
            return jax.__version_info__ < (0, 12) and bool(importlib.util.find_spec("jax_plugins"))
        return self.name in _DENSE_KERNELS

    def __call__(
        self, q: Array, k: Array, v: Array, pattern: Pattern, return_lse: bool = True
    ) -> AttentionOutput:
        """Without `return_lse`, the result's `lse` may be None."""
        self.require_support(q.dtype, max(q.shape[3], v.shape[3]), k.shape[1])
        if not return_lse and self._has_dense_kernel() and dense.is_supported(q, v, pattern):
            out = dense.attend_dense(_DENSE_KERNELS[self.name], q, k, v, pattern)
            return AttentionOutput(out, None)  # type: ignore[arg-type]
        kernel, pattern = BACKENDS[self.name], pattern.fold_causal_mask(q.shape[1])
        if self.finite_padding or not isinstance(kernel, FusedKernel):
            return kernel(q, k, v, pattern)
        return _attend_with_zeroed_padding(kernel, q, k, v, pattern)


def is_checking_vma() -> bool:
    """Whether the caller is inside a shard_map with check_vma=True."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes and jax.typeof(jax.lax.axis_index(axes[0])).mat.varying)


def _attend_with_zeroed_padding(
    kernel: Kernel, q: Array, k: Array, v: Array, pattern: Pattern
) -> AttentionOutput:
    query_mask, key_mask = pattern.query_mask, pattern.key_mask
    if bias := pattern.edge_bias:
        bias = bias.replace_logits(mask_padding(bias.logits, query_mask))
        pattern = dataclasses.replace(pattern, edge_bias=bias)
    q, k, v = map(mask_padding, (q, k, v), (query_mask, key_mask, key_mask))
    return kernel(q, k, v, pattern).mask_queries(query_mask)
