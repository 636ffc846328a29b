"""Training batch iterator. A batch is a function of (seed, step), so resumption is exact."""

import functools
from collections.abc import Callable, Generator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

Example = dict[str, np.ndarray]
# Builds the example at a position of an infinite sequence.
Stream = Callable[[int], Example]

_PREFETCHED_BATCHES = 4
_MAX_STEPS = 2**40


class TrainingExamples(NamedTuple):
    """`make(index, epoch, rng)` builds one of `size` examples.

    Attributes:
      lengths: the padded length of each example, or None if it is constant.
      packing: a `tasks.packing.Packing`, if several examples may share a sequence.
    """

    size: int
    make: Callable[[int, int, np.random.Generator], Example]
    lengths: np.ndarray | None = None
    packing: Any = None

    def count_epoch_positions(self, batch_size: int) -> int:
        """With `lengths`, a few examples are repeated to fill an epoch's last batch."""
        return self.size + (0 if self.lengths is None else -self.size % batch_size)


def create_stream(examples: TrainingExamples, batch_size: int, seed: int) -> Stream:
    """Reshuffles `examples` in each epoch. With `lengths`, a batch has similar ones."""
    import grain  # It imports JAX.

    # Grain adds the epoch to its seed, so runs with seeds 0 and 1 would share their orders.
    shuffle_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    order: Any = grain.MapDataset.range(examples.size).shuffle(shuffle_seed).repeat()
    epoch_size = examples.count_epoch_positions(batch_size)

    @functools.lru_cache(2)
    def get_epoch_order(epoch: int) -> np.ndarray:
        assert examples.lengths is not None
        return _shuffle_by_length(examples.lengths, batch_size, seed, epoch)

    def make_example_at(position: int) -> Example:
        epoch, offset = divmod(position, epoch_size)
        index = order[position] if examples.lengths is None else get_epoch_order(epoch)[offset]
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[position]))
        return examples.make(int(index), epoch, rng)

    return make_example_at


def mix_streams(streams: Sequence[Stream], weights: Sequence[float], run_length: int) -> Stream:
    """Interleaves runs of `run_length` examples evenly, in proportion to `weights`."""
    exact_weights = list(map(Fraction, weights))
    fractions = [weight / sum(exact_weights[index:]) for index, weight in enumerate(exact_weights)]

    def make_example_at(position: int) -> Example:
        run_index, offset = divmod(position, run_length)
        # Each stream takes its fraction of the runs that the earlier ones left. The last takes all.
        index = 0
        while (used_count := int(run_index * fractions[index])) == int(
            (run_index + 1) * fractions[index]
        ):
            run_index, index = run_index - used_count, index + 1
        return streams[index](used_count * run_length + offset)

    return make_example_at


def iterate_batches(
    stream: Stream, batch_size: int, first_step: int, local_indices: Sequence[int] | None = None
) -> Generator[Example, None, None]:
    """Yields padded batches indefinitely. Only their `local_indices` are built, if set."""
    import grain

    batches = grain.MapDataset.range(first_step, _MAX_STEPS).map(
        lambda step: stack_padded(
            [stream(step * batch_size + index) for index in local_indices or range(batch_size)]
        )
    )
    # More threads would only compete for the GIL.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)
    iterator = iter(batches.to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()


def _shuffle_by_length(lengths: np.ndarray, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch's indices, with a few repeated to fill the last batch."""
    rng = np.random.default_rng([seed, epoch])
    order = np.resize(rng.permutation(len(lengths)), len(lengths) + -len(lengths) % batch_size)
    batches = order[np.argsort(lengths[order], kind="stable")].reshape(-1, batch_size)
    return rng.permutation(batches).ravel()


def stack_padded(examples: Sequence[Example]) -> Example:
    def stack_arrays(arrays: list[np.ndarray]) -> np.ndarray:
        shape = np.max([array.shape for array in arrays], 0).astype(int)
        batch = np.zeros((len(arrays), *shape), arrays[0].dtype)
        for index, array in enumerate(arrays):
            batch[index, *map(slice, array.shape)] = array  # type: ignore[index]
        return batch

    return {name: stack_arrays([np.asarray(x[name]) for x in examples]) for name in examples[0]}
