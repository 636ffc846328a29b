"""The Combiner scheme: settings and dispatch to a plan."""

import dataclasses
import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from longseq.attention import routing
from longseq.attention.base import AttentionContext, Scheme, list_key_range
from longseq.attention.combiner import axial, fixed, learnable, logsparse
from longseq.attention.combiner.ops import Plan, PlanContext, map_heads
from longseq.errors import require, require_at_least, require_choice, require_seed
from longseq.kernels import AttentionOutput

PLANS: dict[str, Plan] = {
    "fixed": fixed.attend,
    "logsparse": logsparse.attend,
    "axial_vertical": axial.attend_vertical,
    "axial_horizontal": axial.attend_horizontal,
    "axial_rowmajor": fixed.attend_rowmajor,
    "mixture": axial.attend_mixture,
    "learnable": learnable.attend,
}
# How often a row and a column are read: as tokens, to make summaries, and as those summaries.
_AXIAL_PASSES = {"axial_vertical": 2, "axial_horizontal": 3, "mixture": 5}


@dataclasses.dataclass(frozen=True)
class Combiner(Scheme):
    """Attention to a few keys directly, and to all other keys through region summaries.

    Attributes:
      plan: which tokens are direct and what the regions are; one of PLANS.
      span: tokens in a span or row, best near sqrt(L). "logsparse" and "learnable" ignore it.
      summaries: False gives the plan's sparse baseline, without region summaries.
      clusters: the cluster count of "learnable", best near sqrt(L); `centroids` overrides it.
      seed: fixes the centroids that "learnable" uses if it is given none.
    """

    name = "combiner"

    plan: str = "fixed"
    span: int = 64
    summaries: bool = True
    clusters: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("plan", self.plan, PLANS)
        require_at_least(self, 1, "span", "clusters")
        require_seed("seed", self.seed)

    @property
    def supports_grouped_queries(self) -> bool:
        """The other two plans route or summarize with a key for each query head."""
        return self.plan not in ("learnable", "axial_rowmajor")

    def get_input_shapes(
        self, batch_size: int, length: int, head_count: int, head_dim: int
    ) -> dict[str, tuple]:
        if self.plan == "learnable":
            return {"centroids": (head_count, None, head_dim)}
        if self.plan == "axial_rowmajor" and self.summaries:
            token_shape = batch_size, length, head_count
            return {"row_keys": (*token_shape, head_dim), "row_values": (*token_shape, None)}
        return {}

    def list_causal_keys(
        self, positions: Int[Array, "B"], length: int, layer: int, head_count: int
    ) -> list[Int[Array, "B 1 N"]] | None:
        """The query's span, and the last token of each earlier span, which represents that span."""
        if self.plan != "fixed":
            return None
        span_start = positions // self.span * self.span
        last_tokens = jnp.arange(1, length // self.span + 2) * self.span - 1
        return [
            list_key_range(span_start, min(self.span, length)),
            jnp.where(last_tokens < span_start[:, None, None], last_tokens, -1),
        ]

    def keys_per_query(self, length: int, causal: bool) -> float:
        span = self.clusters if self.plan == "learnable" else min(self.span, length)
        keys = 2 * math.log2(length) if self.plan == "logsparse" else span + length / span
        return keys * (_AXIAL_PASSES.get(self.plan, 1) if self.summaries else 1) / (1 + causal)

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        if self.plan == "learnable":
            extra_inputs = {
                "ids": learnable.assign_clusters(
                    q, k, self._get_centroids(q, context), context.mask
                )
            }
        else:
            names = self.get_input_shapes(*q.shape).keys() & context.inputs.keys()
            extra_inputs = {name: context.inputs[name].astype(q.dtype) for name in names}
        shape = extra_inputs.get("row_values", v).shape
        require(shape == v.shape, "row_values", f"must have the shape {v.shape}, got {shape}")
        return self._run_plan(PLANS[self.plan], context, q=q, k=k, v=v, **extra_inputs)

    def row_values(
        self, q: Array, k: Array, v: Array, context: AttentionContext
    ) -> Float[Array, "B L H D"]:
        """Returns non-causal attention within each row, from which a model computes `row_keys`."""
        return self._run_plan(fixed.attend_full_row, context, q=q, k=k, v=v).out

    def centroid_sums(
        self, q: Array, k: Array, context: AttentionContext
    ) -> Float[Array, "B H P D"]:
        """Returns each cluster's sum of l2_normalize(q + k), in float32, with no gradient."""
        return learnable.compute_centroid_sums(q, k, self._get_centroids(q, context), context.mask)

    def _get_centroids(self, q: Array, context: AttentionContext) -> Float[Array, "H P D"]:
        if "centroids" in context.inputs:
            require(context.inputs["centroids"].size, "centroids", "must not be empty")
            return context.inputs["centroids"]
        shape = q.shape[2], self.clusters, q.shape[3]
        return jnp.asarray(routing.make_random_centroids(self.seed, shape))

    def _run_plan(self, plan: Plan, context: AttentionContext, **arrays: Array) -> AttentionOutput:
        # Spans of L or more tokens are equivalent, so clipping changes no result.
        span = min(self.span, context.mask.shape[1])
        centroids = context.inputs.get("centroids")
        clusters = self.clusters if centroids is None else centroids.shape[1]
        plan_context = PlanContext(context.kernel, context.causal, span, self.summaries, clusters)
        return map_heads(functools.partial(plan, plan_context), context.mask, arrays)
