"""The step is invariant to the mesh. `pytest -m slow` covers more axis pairs and schemes."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from longseq.attention import ETC, BigBird, ClusterFormer, Combiner, SlidingWindow
from longseq.data.batches import stack_padded
from longseq.sharding.mesh import AXES
from longseq.tasks import CausalLM, Classification, MaskedLM, QuestionAnswering, Summarization
from longseq.train.sampling import create_sampler
from tests.models.small import make_small_config
from tests.sharding.steps import make_run_config, run_two_steps
from tests.tasks.test_packing import EXTENDED, LENGTHS, read_task_data, write_records

CLUSTER_FORMER = ClusterFormer(
    13, 9, clusters=3, cluster_layers=(1,), bank_size=64, refresh_every=1
)
RUNS = {
    "bigbird": (MaskedLM(), {"attention": BigBird(4, 1, 1, 2)}),
    "combiner": (CausalLM(), {"attention": Combiner("fixed", span=7)}),
    "cluster_former": (MaskedLM(), {"attention": CLUSTER_FORMER}),
    "official": (Classification(), {"attention": BigBird(4, 2, 3, 1, pattern="official")}),
    "learnable": (MaskedLM(), {"attention": Combiner("learnable", clusters=3)}),
    "rowmajor": (QuestionAnswering(), {"attention": Combiner("axial_rowmajor", span=7)}),
    "etc": (MaskedLM(cpc_weight=0.2), {"attention": ETC(7, 5, 3), "positions": "none"}),
    "lengthened": (Summarization(max_tokens=7, decoder_layers=1), {"source_length": 19}),
    # Four head shards need copies of the two key heads.
    "grouped": (
        QuestionAnswering(),
        {"attention": SlidingWindow(3, True), "layer_attention": (None, BigBird(4, 1, 1, 2))}
        | {"num_kv_heads": 2, "gated_mlp": True, "norm_type": "rms"},
    ),
}
LAYOUTS = [*itertools.combinations(AXES, 1), *itertools.combinations(AXES, 2)]
FAST_LAYOUTS = {
    "bigbird": [("sequence", "tensor")],
    "combiner": [AXES[1:]],
    "cluster_former": [AXES[1:]],
    "lengthened": [("sequence", "tensor")],
    "grouped": [("sequence", "tensor")],
}
SLOW_LAYOUTS = {name: LAYOUTS if name in list(RUNS)[:3] else [AXES[1:]] for name in RUNS}


@functools.cache
def run_case(name, axes=()):
    task, settings = RUNS[name]
    model = make_small_config(width=32, num_heads=4, vocab_size=260, dropout=0.1, **settings)
    return run_two_steps(make_run_config(task, model), **dict.fromkeys(axes, 2))


def make_cases(layouts, *marks):
    return [
        pytest.param(name, axes, id="-".join([name, *axes]), marks=marks)
        for name in layouts
        for axes in layouts[name]
    ]


@pytest.mark.parametrize(
    ("name", "axes"), make_cases(FAST_LAYOUTS) + make_cases(SLOW_LAYOUTS, pytest.mark.slow)
)
def test_sharded_step_matches_single_device(name, axes):
    for actual, expected in zip(run_case(name, axes), run_case(name), strict=True):
        for key, value in expected.items():
            scale = value if key == "gradient_norm" else 1
            np.testing.assert_allclose(actual[key] / scale, value / scale, rtol=0, atol=1e-4)
    assert run_case(name)[1]["loss"] != run_case(name)[2]["loss"]


def test_sharded_packed_lora_step_matches_single_device(tmp_path):
    sizes = {"width": 32, "num_heads": 4, "vocab_size": 260, "max_length": 80, "num_layers": 1}
    model = make_small_config(**sizes, **EXTENDED)
    task = QuestionAnswering(question_tokens=8, overlap=4)
    task, data, converter = read_task_data(
        task, model, write_records(tmp_path / "a.jsonl", LENGTHS)
    )
    config = make_run_config(task, model)
    train = dataclasses.replace(config.train, lora_rank=2, lora_params=("*",))
    config = dataclasses.replace(config, train=train, init_from="source")
    batch = stack_padded(
        list(map(create_sampler(config, [data], converter, 0).create_stream(), range(4)))
    )
    assert batch["segment_ids"].max() > 1
    results = (run_two_steps(config, batch, **axes) for axes in (dict.fromkeys(AXES[1:], 2), {}))
    for actual, expected in zip(*results, strict=True):
        for key, value in expected.items():
            np.testing.assert_allclose(actual[key], value, rtol=1e-4, atol=1e-4, err_msg=key)
