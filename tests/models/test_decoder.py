import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from longseq.attention import BigBird, ClusterFormer, Combiner, Dense
from longseq.generation.beam_search import BeamState
from longseq.models.cached_decoding import CachedDecoder
from longseq.models.config import ModelConfig
from longseq.models.decoder import EncoderMemory
from longseq.tasks import Summarization

RNG = np.random.default_rng(0)
BATCH = {"ids": RNG.integers(4, 50, (2, 40)), "mask": np.arange(40) < np.array([[40], [23]])}


def make_model(is_shared, **overrides):
    task = Summarization(shared_decoder=is_shared, decoder_length=8)
    abstract_model = task.create_abstract_model(ModelConfig(2, 16, 2, 50, 40, **overrides))
    weights = jax.jit(abstract_model.init_variables)(jax.random.key(0))
    gates = {
        k: RNG.uniform(0, 0.02, x.shape).astype("f") for k, x in weights.items() if "gate" in k
    }
    return abstract_model.bind, weights | gates


@pytest.mark.parametrize(
    ("is_shared", "overrides"),
    [
        (False, {"attention": BigBird(block_size=4)}),
        (False, {"attention": ClusterFormer(window=8, stride=6), "positions": "learned"}),
        (
            True,
            {
                "attention": Combiner(span=4),
                "positions": "learned",
                "norm": "post",
                "segments": 2,
                "source_length": 16,
            },
        ),
    ],
)
def test_cached_logits_match_teacher_forcing(is_shared, overrides):
    bind, weights = make_model(is_shared, **overrides)
    tokens = jnp.array(RNG.integers(4, 50, (2, 2, 7)))
    # The two beams swap indices at every step.
    swaps = (np.arange(2)[:, None] + np.arange(7)) % 2

    @jax.jit
    def compute_both_logits(weights):
        network = bind(weights)
        memory = EncoderMemory(network.encoder(BATCH).hidden_states, BATCH["mask"])
        decoder = CachedDecoder(network, memory)

        def decode_step(cache, t):
            order = jnp.array(swaps)[:, t]
            indirection = jnp.broadcast_to(jnp.array(swaps)[order], tokens.shape)
            logits, cache = decoder(BeamState(t, tokens[:, order], indirection, None), cache)
            return cache, logits[:, order]

        cached = jax.lax.scan(decode_step, decoder.create_cache(2, 6), jnp.arange(6))[1]
        teacher_forced_logits = [
            network.compute_logits(network.decode(memory, tokens[:, k, :6], None)) for k in (0, 1)
        ]
        return cached.transpose(2, 1, 0, 3), jnp.stack(teacher_forced_logits)

    np.testing.assert_allclose(*compute_both_logits(weights), atol=2e-5)


def test_label_smoothing_matches_optax():
    bind, weights = make_model(False, attention=Dense())
    network, states, targets = bind(weights), RNG.random((2, 3, 16), "f"), BATCH["ids"][:, :3]
    labels = optax.smooth_labels(jax.nn.one_hot(targets, 50), 0.1)
    expected = optax.softmax_cross_entropy(network.compute_logits(states), labels)
    np.testing.assert_allclose(
        network.compute_cross_entropy(states, targets, 0.1)[0], expected, atol=1e-5
    )
