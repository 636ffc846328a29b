"""The sequences that a run trains on: its datasets' examples, packed and mixed."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from longseq.data.batches import Stream, TrainingExamples, create_stream, mix_streams
from longseq.data.packing import PackingPlan, choose_capacity
from longseq.tasks.features import MAX_PADDING_FRACTION, FeatureConverter
from longseq.tasks.packing import pack_examples
from longseq.tasks.task import Dataset
from longseq.train.config import RunConfig

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """`sources` holds the sequences of each dataset.

    Attributes:
      min_length: the length of the shortest batch.
      document_length: in packed sequences, the mean length of a token's document.
    """

    sources: Sequence[TrainingExamples]
    weights: Sequence[float]
    batch_size: int
    seed: int
    min_length: int
    document_length: int | None = None

    @property
    def epoch_size(self) -> int:
        return sum(source.count_epoch_positions(self.batch_size) for source in self.sources)

    def create_stream(self) -> Stream:
        """Under length buckets, each batch comes from one source."""
        streams = [
            create_stream(source, self.batch_size, self.seed + index)
            for index, source in enumerate(self.sources)
        ]
        has_buckets = any(source.lengths is not None for source in self.sources)
        return mix_streams(streams, self.weights, self.batch_size if has_buckets else 1)


def create_sampler(
    config: RunConfig, datasets: Sequence[Dataset], converter: FeatureConverter, seed: int
) -> Sampler:
    task, model, data = config.task, config.model, config.data
    is_joined = data.join_documents and not data.pack_documents
    make_examples = task.make_joined_examples if is_joined else task.make_training_examples
    sources = [make_examples(dataset, converter, seed) for dataset in datasets]
    min_length = min(
        model.max_length if x.lengths is None else int(x.lengths.min()) for x in sources
    )
    weights = [weight for _, weight in data.weighted_paths]
    sampler = Sampler(sources, weights, config.train.batch_size, seed, min_length)
    can_pack = config.can_pack_documents and all(source.packing for source in sources)
    return _pack_sources(config, sampler) if can_pack else sampler


def _pack_sources(config: RunConfig, sampler: Sampler) -> Sampler:
    """Returns `sampler` itself if its length buckets are the better choice."""
    model, sources = config.model, sampler.sources
    capacity = max(model.max_length, *(int(x.packing.slot_lengths.max()) for x in sources))
    # A slot that fills its sequence needs no alignment.
    slot_lengths = [source.packing.align_slots(model).clip(max=capacity) for source in sources]
    if not sources[0].packing.fills_max_length:
        capacity = choose_capacity(slot_lengths, model.max_length)
    plans = [PackingPlan(lengths, capacity) for lengths in slot_lengths]
    token_counts = np.concatenate([source.packing.token_counts for source in sources])
    sequence_count = sum(plan.size for plan in plans)
    padding = 1 - token_counts.sum() / (sequence_count * capacity)
    bucket_padding = 1 - token_counts.sum() / sum(
        x.lengths.sum() for x in sources if x.lengths is not None
    )
    if not sampler.batch_size <= sequence_count < len(token_counts) or padding > max(
        bucket_padding, MAX_PADDING_FRACTION
    ):
        _log.info(
            "Using one example in each sequence, with %.1f%% padding. data.pack_documents would "
            "give %d sequences for %d examples, with %.1f%%",
            *(100 * bucket_padding, sequence_count, len(token_counts), 100 * padding),
        )
        return sampler
    _log.info(
        "Packed %d examples into %d sequences of %d tokens, with %.1f%% padding. "
        "A batch has %.1f examples on average",
        *(len(token_counts), sequence_count, capacity, 100 * padding),
        sampler.batch_size * len(token_counts) / sequence_count,
    )
    packed = [
        pack_examples(source, model, config.task.causal, plan, sampler.seed)
        for source, plan in zip(sources, plans, strict=True)
    ]
    document_length = round(np.average(token_counts, weights=token_counts))
    return dataclasses.replace(
        sampler, sources=packed, min_length=capacity, document_length=document_length
    )
