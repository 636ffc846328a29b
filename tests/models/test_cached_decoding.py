"""Logits from the KV cache equal teacher-forced ones, and a step reads only its keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longseq.attention import BigBird, ClusterFormer, Combiner, Dense, SlidingWindow
from longseq.attention.combiner import PLANS
from longseq.generation.beam_search import BeamState
from longseq.models.cached_decoding import find_cached_attentions
from longseq.tasks import CausalLM
from tests.kernels.checks import assert_close
from tests.models.small import make_random_ids, make_random_variables, make_small_config

GROUPED = {"num_heads": 4, "num_kv_heads": 2, "gated_mlp": True, "norm_type": "rms"}
LENGTHENED = {"source_length": 12, "positions": "learned"}
CACHED = {
    "dense": {"attention": Dense(), "qk_norm": True, **GROUPED},
    "dense-lengthened": {"attention": Dense(), **LENGTHENED},
    "bigbird": {"attention": BigBird(4, 1, 3, 2), **GROUPED},
    "bigbird-windows": {"attention": BigBird(4, 0, 1, 0), "norm": "post"},
    "bigbird-content": {"attention": BigBird(4, 1, 3, 1, content_blocks=2), **GROUPED},
    "bigbird-lengthened": {"source_length": 12, **GROUPED},
    "combiner": {"attention": Combiner(span=5), **GROUPED},
    "combiner-lengthened": {"attention": Combiner(span=5), **LENGTHENED},
    "combiner-baseline": {"attention": Combiner(span=5, summaries=False)},
    "sliding_window": {"attention": SlidingWindow(6), **GROUPED},
    "mixed": {
        "attention": Combiner(span=5),
        "layer_attention": (SlidingWindow(3), None, Dense()),
        "num_layers": 3,
        "local_rope_base": 50.0,
        "embedding_norm": True,
        **LENGTHENED | {"positions": "rotary"},
    },
}
UNCACHED = {
    "cluster_former": {"attention": ClusterFormer(8, 6, clusters=3), **GROUPED},
    **{plan: {"attention": Combiner(plan, 5, clusters=3), **GROUPED} for plan in list(PLANS)[1:]},
}
QUICK_CASES = {*CACHED, "cluster_former", "axial_rowmajor"}
PROMPT_LENGTHS, BEAM_COUNT, STEP_COUNT = np.array([37, 1, 10]), 2, 12


def make_beam_history():
    """Returns each step's state, in a search whose beams descend from random parents."""
    rng, shape = np.random.default_rng(0), (len(PROMPT_LENGTHS), BEAM_COUNT, STEP_COUNT + 1)
    prompts = make_random_ids(len(PROMPT_LENGTHS), 48)
    tokens, indirection, history = np.zeros(shape, np.int32), np.zeros(shape, np.int32), []
    tokens[..., 0] = prompts[np.arange(len(prompts)), PROMPT_LENGTHS - 1, None]
    for step in range(STEP_COUNT):
        history.append(BeamState(np.int32(step), tokens, indirection, np.zeros(shape[:2])))
        parents = rng.integers(BEAM_COUNT, size=(*shape[:2], 1))
        tokens, indirection = (np.take_along_axis(x, parents, 1) for x in (tokens, indirection))
        tokens[..., step + 1] = rng.integers(5, 50, shape[:2])
        indirection[..., step + 1] = np.arange(BEAM_COUNT)
    return prompts, history


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK_CASES)) for x in CACHED | UNCACHED],
)
def test_step_logits_equal_teacher_forced_logits(case):
    config = make_small_config(**(CACHED | UNCACHED)[case])
    assert bool(find_cached_attentions(config)) == (case in CACHED)
    task = CausalLM(beams=BEAM_COUNT, max_tokens=STEP_COUNT)
    abstract_model, (prompts, history) = task.create_abstract_model(config), make_beam_history()
    variables = make_random_variables(abstract_model)
    for name in variables:
        if name.endswith("attention/gate"):  # Half open, given its gain.
            variables[name] = np.abs(variables[name]) / 50

    @jax.jit
    def decode(variables, history):
        batch = {"ids": prompts, "mask": jnp.arange(48) < PROMPT_LENGTHS[:, None]}
        logits_fn, cache = task.create_logits_fn(abstract_model.bind(variables), batch)
        return jax.lax.scan(lambda cache, beams: logits_fn(beams, cache)[::-1], cache, history)[1]

    @jax.jit
    def compute_teacher_forced_logits(variables, ids):
        network = abstract_model.bind(variables)
        batch = {"ids": ids, "mask": jnp.ones(ids.shape, bool)}
        return network.compute_logits(network.encoder(batch).hidden_states)

    actual = decode(variables, jax.tree.map(lambda *x: np.stack(x), *history))
    for step, beams in enumerate(history):
        for index, length in enumerate(PROMPT_LENGTHS):
            ids = np.full((BEAM_COUNT, 64), 7, np.int32)
            ids[:, :length] = prompts[index, :length]
            ids[:, length - 1 : length + step] = beams.tokens[index, :, : step + 1]
            expected = compute_teacher_forced_logits(variables, ids)[:, length - 1 + step]
            assert_close(actual[step, index], expected, 1e-4)


@pytest.mark.parametrize(
    ("scheme", "max_growth"), [(BigBird(), 1), (SlidingWindow(), 1), (Combiner(), 4), (Dense(), 9)]
)
def test_step_flops_grow_only_with_the_attended_keys(scheme, max_growth):
    task = CausalLM(max_tokens=4)
    abstract_model = task.create_abstract_model(
        make_small_config(attention=scheme, max_length=2**16)
    )
    tokens = np.zeros((1, 1, 5), np.int32)
    beams = BeamState(np.int32(0), tokens, tokens, np.zeros((1, 1)))

    def count_attention_flops(length):
        def trace_step(variables):
            batch = {"ids": jnp.zeros((1, length), int), "mask": jnp.ones((1, length), bool)}
            logits_fn, cache = task.create_logits_fn(abstract_model.bind(variables), batch)
            equations = jax.make_jaxpr(logits_fn)(beams, cache).eqns
            products = (x.invars for x in equations if x.primitive.name == "dot_general")
            return jnp.zeros(sum(x.aval.size for operands in products for x in operands))

        return jax.eval_shape(trace_step, abstract_model.shapes).size

    growth = count_attention_flops(32768) / count_attention_flops(4096)
    assert max_growth / 2 < growth <= max_growth
