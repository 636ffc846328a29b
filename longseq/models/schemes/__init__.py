"""The model-side half of each attention scheme: parameters, features, layout and cost."""

import dataclasses

from longseq.attention import SCHEMES, Scheme
from longseq.errors import require
from longseq.models.config import ModelConfig
from longseq.models.layouts import Layout, OverrideLayout
from longseq.models.schemes.base import DenseAdapter, SchemeAdapter
from longseq.models.schemes.bigbird import BigBirdAdapter
from longseq.models.schemes.cluster_former import ClusterFormerAdapter
from longseq.models.schemes.combiner import CombinerAdapter
from longseq.models.schemes.etc import ETCAdapter
from longseq.models.schemes.sliding_window import SlidingWindowAdapter

__all__ = [
    "ADAPTERS",
    "SchemeAdapter",
    "create_adapter",
    "create_override_layout",
    "get_adapter_class",
]

# A scheme that needs nothing from the model needs no entry.
ADAPTERS: list[type[SchemeAdapter]] = [
    DenseAdapter,
    BigBirdAdapter,
    CombinerAdapter,
    ClusterFormerAdapter,
    ETCAdapter,
    SlidingWindowAdapter,
]


def get_adapter_class(scheme_name: str) -> type[SchemeAdapter]:
    scheme_class = SCHEMES.get(scheme_name, object)
    return next((x for x in ADAPTERS if issubclass(scheme_class, x.scheme_class)), SchemeAdapter)


def create_adapter(config: ModelConfig) -> SchemeAdapter:
    """Raises SettingError if the scheme's settings do not fit the model's."""
    adapter = get_adapter_class(config.attention.name)(config)
    for scheme in filter(None, config.layer_attention):
        adapter_class = get_adapter_class(scheme.name)
        require(
            adapter_class.supports_layer_override
            and (
                adapter.shares_params(scheme)
                or not adapter_class(config.with_layer_scheme(scheme)).has_params
            ),
            "model.layer_attention",
            f"cannot contain {scheme}, which has parameters or rearranges the tokens. "
            "Set it as model.attention",
        )
    return adapter


def create_override_layout(config: ModelConfig, outer: Layout, scheme: Scheme) -> Layout:
    """The layout of the layers in which `scheme` replaces `config.attention`."""
    adapter = create_adapter(config.with_layer_scheme(scheme))
    branch = adapter.create_layout(outer.batch, outer.branch.causal).branch
    if not create_adapter(config).shares_params(scheme):
        branch = dataclasses.replace(branch, scheme_inputs={}, uses_scheme_params=False)
    return OverrideLayout(outer.batch, branch, outer)
