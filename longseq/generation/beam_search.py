"""Logits processing, and beam search in one `while_loop`. Greedy search and sampling use 1 beam.

Axes: B batch, K beams, T tokens, V vocabulary.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from longseq.generation.config import GenerationConfig


def process_logits(
    scores: Float[Array, "B K V"],
    tokens: Int[Array, "B K T"],
    step: Array,
    end_id: int,
    config: GenerationConfig,
) -> Float[Array, "B K V"]:
    """Sets the scores of tokens banned at `step` to -inf, and that of a forced token to 0."""
    ids = jnp.arange(scores.shape[-1])
    if 0 < config.no_repeat_ngram < tokens.shape[-1]:
        scores = _block_repeated_ngrams(scores, tokens, step, config.no_repeat_ngram)
    scores = jnp.where(
        _is_end(ids, end_id, config) & (step < (config.min_tokens or 0)), -jnp.inf, scores
    )
    last_id = end_id if config.force_end else None
    for forced_step, forced_id in (0, config.first_id), (config.max_new_tokens - 1, last_id):
        if forced_id is not None:
            scores = jnp.where(
                step == forced_step, jnp.where(ids == forced_id, 0, -jnp.inf), scores
            )
    return scores


def _is_end(ids: Array, end_id: int, config: GenerationConfig) -> Array:
    return jnp.isin(ids, jnp.array([end_id, *config.extra_end_ids]))


def _block_repeated_ngrams(scores: Array, tokens: Array, step: Array, ngram_size: int) -> Array:
    starts = jnp.arange(tokens.shape[-1] - ngram_size + 1)
    ngrams = tokens[..., starts[:, None] + jnp.arange(ngram_size)]
    suffix = jax.lax.dynamic_slice_in_dim(tokens, step + 2 - ngram_size, ngram_size - 1, axis=-1)
    is_repeat = (ngrams[..., :-1] == suffix[..., None, :]).all(-1) & (
        starts + ngram_size - 1 <= step
    )
    banned_ids = jnp.where(is_repeat, ngrams[..., -1], scores.shape[-1])
    return jnp.put_along_axis(scores, banned_ids, -jnp.inf, -1, inplace=False, mode="drop")


def sample_token(scores: Float[Array, "K V"], key: PRNGKeyArray, config: GenerationConfig) -> Array:
    """Samples one token per beam, and sets the scores of all other tokens to -inf."""
    logits = scores / config.temperature
    if config.top_k or config.top_p < 1:
        vocab_size = scores.shape[-1]
        top_logits = jax.lax.top_k(logits, min(config.top_k or vocab_size, vocab_size))[0]
        probs = jax.nn.softmax(top_logits)
        nucleus_logits = jnp.where(probs.cumsum(-1) - probs < config.top_p, top_logits, jnp.inf)
        logits = jnp.where(logits >= nucleus_logits.min(-1, keepdims=True), logits, -jnp.inf)
    sampled_ids = jax.random.categorical(key, logits)
    return jnp.where(jnp.arange(scores.shape[-1]) == sampled_ids[:, None], scores, -jnp.inf)


class BeamState(NamedTuple):
    """The live beams, in descending order of score.

    Attributes:
      step: the index in `tokens` of each beam's latest token. Index 0 is the start token.
      cache_indirection: the beam index at which each token's cache entry was written. Reading
        the KV cache through it avoids reordering the cache at every step.
    """

    step: Int[Array, ""]
    tokens: Int[Array, "B K T"]
    cache_indirection: Int[Array, "B K T"]
    scores: Float[Array, "B K"]


class FinishedState(NamedTuple):
    """The top K finished scores, descending, and the best sequence without its start token."""

    scores: Float[Array, "B K"]
    tokens: Int[Array, "B T"]
    length: Int[Array, "B"]


# Returns the [B, K, V] logits of the next token, and the updated cache.
LogitsFn = Callable[[BeamState, Any], tuple[Array, Any]]


def run_beam_search(
    logits_fn: LogitsFn,
    cache: Any,
    start_ids: Int[Array, "B"],
    end_id: int,
    config: GenerationConfig,
    seeds: Int[Array, "B"],
    is_valid: Bool[Array, "B"],
) -> FinishedState:
    """`seeds` are per-example sampling seeds. Examples with `is_valid=False` are batch padding."""
    shape = batch_size, beam_count, max_new_tokens = (
        len(start_ids),
        config.beams,
        config.max_new_tokens,
    )
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(config.sampling_seed), seeds)

    def run_step(
        carry: tuple[BeamState, FinishedState, Array, Any],
    ) -> tuple[BeamState, FinishedState, Array, Any]:
        state, finished, is_active, cache = carry
        step = state.step
        logits, cache = logits_fn(state, cache)
        scores = process_logits(jax.nn.log_softmax(logits), state.tokens, step, end_id, config)
        if config.temperature:
            scores = jax.vmap(
                lambda x, key: sample_token(x, jax.random.fold_in(key, step), config)
            )(scores, keys)
        # At most K candidates are each end token, so these include K live candidates.
        candidate_count = (2 + len(config.extra_end_ids)) * beam_count
        top_scores = (state.scores[..., None] + scores).reshape(batch_size, -1)
        top_scores, top_indices = jax.lax.top_k(top_scores, candidate_count)
        parent_beams, ids = jnp.divmod(top_indices, scores.shape[-1])
        tokens = _gather_beams(state.tokens, parent_beams).at[..., step + 1].set(ids)
        is_finished = _is_end(ids, end_id, config) | (step + 1 == max_new_tokens)
        is_eligible = is_finished & (jnp.arange(candidate_count) < beam_count) & is_active[:, None]
        finished_scores = jnp.where(
            is_eligible, _apply_length_penalty(top_scores, step + 1, config), -jnp.inf
        )
        finished = _update_finished(finished, finished_scores, tokens[..., 1:], step + 1)
        top_scores, live_indices = jax.lax.top_k(
            jnp.where(is_finished, -jnp.inf, top_scores), beam_count
        )
        indirection = _gather_beams(
            state.cache_indirection, _gather_beams(parent_beams, live_indices)
        )
        indirection = indirection.at[..., step + 1].set(jnp.arange(beam_count))
        state = BeamState(step + 1, _gather_beams(tokens, live_indices), indirection, top_scores)
        return state, finished, is_active & _can_improve(state, finished, config), cache

    empty_scores = jnp.full(shape[:2], -jnp.inf)
    tokens = jnp.zeros((batch_size, beam_count, max_new_tokens + 1), jnp.int32)
    state = BeamState(
        jnp.int32(0),
        tokens.at[..., 0].set(start_ids[:, None]),
        tokens,
        empty_scores.at[:, 0].set(0),
    )
    finished = FinishedState(empty_scores, tokens[:, 0, 1:], tokens[:, 0, 0])
    initial_carry = state, finished, is_valid, cache
    return jax.lax.while_loop(lambda carry: carry[2].any(), run_step, initial_carry)[1]


def _gather_beams(values: Array, index: Int[Array, "B N"]) -> Array:
    return jax.vmap(lambda x, index: x[index])(values, index)


def _apply_length_penalty(scores: Array, length: Array | int, config: GenerationConfig) -> Array:
    return scores / jnp.float32(length + config.length_offset) ** config.length_penalty


def _update_finished(
    previous: FinishedState, scores: Array, tokens: Array, length: Array
) -> FinishedState:
    is_improved = scores.max(1) > previous.scores[:, 0]
    best_tokens = _gather_beams(tokens, scores.argmax(1))
    return FinishedState(
        jax.lax.top_k(jnp.concatenate([previous.scores, scores], 1), previous.scores.shape[1])[0],
        jnp.where(is_improved[:, None], best_tokens, previous.tokens),
        jnp.where(is_improved, length, previous.length),
    )


def _can_improve(
    state: BeamState, finished: FinishedState, config: GenerationConfig
) -> Bool[Array, "B"]:
    worst_score = finished.scores[:, -1]
    if config.early_stop == "when_full" or config.beams == 1:
        return jnp.isneginf(worst_score) & jnp.isfinite(state.scores[:, 0])
    favors_longer = config.early_stop == "never" and config.length_penalty > 0
    length = config.max_new_tokens if favors_longer else state.step
    return _apply_length_penalty(state.scores[:, 0], length, config) > worst_score
