"""Beam search and sampling, tested on a trigram stub model."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from longseq.errors import UserError
from longseq.generation.beam_search import run_beam_search
from longseq.generation.config import GenerationConfig

END, START = 0, 1


def run_search(tables, seeds=None, **settings):
    """`tables` holds logits as [batch, token t-1, token t, token t+1]. Token t-1 is cached."""
    tables, settings = jnp.asarray(tables, jnp.float32), GenerationConfig(**settings)
    batch_indices = jnp.arange(len(tables))[:, None]

    def compute_next_logits(beams, cache):
        last, previous_step = beams.tokens[..., beams.step], jnp.maximum(beams.step - 1, 0)
        cache = cache.at[..., beams.step].set(last)
        return tables[
            batch_indices,
            cache[batch_indices, beams.cache_indirection[..., previous_step], previous_step],
            last,
        ], cache

    cache = jnp.zeros((len(tables), settings.beams, settings.max_new_tokens), int)
    seeds = batch_indices[:, 0] if seeds is None else jnp.array(seeds)
    start_ids, is_valid = jnp.full(len(tables), START), jnp.ones(len(tables), bool)
    best = jax.device_get(
        run_beam_search(compute_next_logits, cache, start_ids, END, settings, seeds, is_valid)
    )
    return [ids[:length].tolist() for ids, length in zip(best.tokens, best.length, strict=True)]


def make_random_tables(batch_size=12, vocab_size=4):
    return np.random.default_rng(0).normal(0, 1.5, (batch_size, vocab_size, vocab_size, vocab_size))


@pytest.mark.parametrize(("penalty", "offset", "min_tokens"), [(0, 0, 0), (2, 0, 0), (0.8, 5, 2)])
def test_wide_beam_matches_exhaustive_search(penalty, offset, min_tokens):
    sequences = [
        [*x, END] for n in range(min_tokens, 4) for x in itertools.product((1, 2, 3), repeat=n)
    ]
    sequences += map(list, itertools.product((1, 2, 3), repeat=4))

    def compute_score(table, sequence):
        ids = [START, START, *sequence]
        log_probs = [
            special.log_softmax(table[a, b])[c]
            for a, b, c in zip(ids, ids[1:], sequence, strict=False)
        ]
        return sum(log_probs) / ((offset + len(sequence)) / (offset + 1)) ** penalty

    tables = make_random_tables()
    expected = [
        max(sequences, key=lambda sequence, table=table: compute_score(table, sequence))
        for table in tables
    ]
    settings = {"length_penalty": penalty, "length_offset": offset, "min_tokens": min_tokens}
    assert run_search(tables, beams=108, max_tokens=4, early_stop="never", **settings) == expected


def test_single_beam_matches_greedy_search():
    def search_greedily(table):
        ids = [START, START]
        while ids[-1] != END and len(ids) < 11:
            ids.append(table[ids[-2], ids[-1]].argmax())
        return ids[2:]

    tables = make_random_tables()
    assert run_search(tables, max_tokens=9, length_penalty=3.0) == list(
        map(search_greedily, tables)
    )
    assert run_search(tables, max_tokens=9, temperature=5.0, top_k=1) == list(
        map(search_greedily, tables)
    )


@pytest.mark.parametrize("ngram_size", [1, 2, 3])
def test_no_repeat_ngram_blocks_repeats(ngram_size):
    cycle = make_random_tables(1, 16) / 100
    cycle[0, :, [1, 2, 3], [2, 3, 1]], cycle[..., END] = 9, -9
    assert run_search(cycle, max_tokens=9) == [[2, 3, 1] * 3]
    ids = [START, *run_search(cycle, max_tokens=9, beams=2, no_repeat_ngram=ngram_size)[0]]
    assert ids[:3] == [1, 2, 3]
    assert len({tuple(ids[i : i + ngram_size]) for i in range(11 - ngram_size)}) == 11 - ngram_size


def test_forced_tokens():
    for sequence in run_search(
        make_random_tables(), beams=2, max_tokens=6, min_tokens=9, first_id=3, force_end=True
    ):
        assert (sequence[0], sequence.index(END)) == (3, 5)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1.0}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 4, 9, 16]),
        ({"temperature": 1.0, "top_k": 3}, [0, 2, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.5}, [0, 0, 3, 4]),
    ],
)
def test_sampling_matches_distribution(settings, weights):
    tables = np.broadcast_to(np.log([1, 2, 3, 4]), (4000, 4, 4, 4))
    first = [sequence[0] for sequence in run_search(tables, max_tokens=2, **settings)]
    np.testing.assert_allclose(
        np.bincount(first) / 4000, np.divide(weights, sum(weights)), atol=0.03
    )


def test_sampling_is_determined_by_seeds():
    tables, settings = (
        np.zeros((3, 9, 9, 9)),
        {"temperature": 1.0, "max_tokens": 8, "min_tokens": 8},
    )
    first, second, repeated = run_search(tables, [5, 6, 5], **settings)
    assert first == repeated != second
    assert run_search(tables[:1], [5], sampling_seed=1, **settings) != [first]


@pytest.mark.parametrize("settings", [{"beams": 2, "temperature": 1.0}, {"top_k": 5}, {"beams": 0}])
def test_generation_config_rejects_invalid_settings(settings):
    with pytest.raises(UserError):
        GenerationConfig(**settings)
