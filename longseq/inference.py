"""Batched inference over examples of varying shapes."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from longseq import hardware, multihost, sharding
from longseq.data.batches import stack_padded
from longseq.models.abstract_model import Variables
from longseq.models.config import ModelConfig
from longseq.tasks.task import ComputeFn, Example, InferenceFn, KeyedExample, Task

# Tokens per device and batch. Small batches saturate a CPU, and shorten the final batch.
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 2**10, 2**15
# (max sequences, max tokens) per device. Decoding reads all parameters for each token, so it
# uses the largest batch whose KV cache fits.
_CPU_GENERATION_LIMITS, _ACCELERATOR_GENERATION_LIMITS = (4, 2**14), (32, 2**16)
_MAX_IN_FLIGHT_BATCHES = 2
# On an accelerator, more single-example batches than this take longer than one padded batch.
_MAX_REMAINDER_BATCHES = 8


class Evaluator:
    def __init__(
        self, task: Task, model: ModelConfig, mesh: Mesh, batch_size: int | None = None
    ) -> None:
        self._mesh, self._batch_size = mesh, batch_size
        self._shard_count = sharding.get_batch_shard_count(mesh)
        abstract_model = task.create_abstract_model(model.resolve_backend(task.causal))
        bind, self._param_specs = abstract_model.bind, abstract_model.specs
        self._jitted_predict = jax.jit(
            lambda variables, batch, compute_fn: (compute_fn or task.predict_step)(
                bind(variables), batch
            ),
            static_argnums=2,
            compiler_options=hardware.get_compiler_options(),
        )
        self._programs: dict[tuple, Any] = {}
        # A second concurrent program uses the CPU cores that are idle between operations.
        # Multi-device programs must be dispatched in a fixed order, so they use no threads.
        is_single_cpu = hardware.is_cpu_target() and mesh.size == 1
        self._executor = ThreadPoolExecutor(_MAX_IN_FLIGHT_BATCHES) if is_single_cpu else None

    def bind_variables(self, variables: Variables) -> InferenceFn:
        sharded_variables = multihost.device_put_global(
            variables, sharding.get_param_shardings(self._mesh, variables, self._param_specs)
        )
        return functools.partial(self._run_inference, sharded_variables)

    def _run_inference(
        self,
        variables: Variables,
        examples: Iterable[KeyedExample],
        compute_fn: ComputeFn | None = None,
        is_generation: bool = False,
    ) -> Iterator[KeyedExample]:
        def start_batch(group: list[KeyedExample]) -> tuple[tuple, Callable[[], Any]]:
            keys, batch_examples = zip(*group, strict=True)
            padding_count = -len(batch_examples) % self._shard_count
            if len(group) > self._shard_count and not is_generation:
                padding_count = self._get_batch_size(batch_examples[0]) - len(group)
            padding_examples = [jax.tree.map(np.zeros_like, batch_examples[0])] * padding_count
            batch = stack_padded([*batch_examples, *padding_examples])
            return keys, self._dispatch_batch(variables, batch, compute_fn)

        def finish_batch(
            keys: tuple, wait_for_outputs: Callable[[], Any]
        ) -> Iterator[KeyedExample]:
            outputs = wait_for_outputs()
            for index, key in enumerate(keys):
                yield key, {name: x[index] for name, x in outputs.items()}

        group_examples = self._group_consecutive if is_generation else self._group_by_shape
        # Batches run asynchronously while the caller consumes earlier outputs.
        in_flight: collections.deque = collections.deque()
        for pending_batch in map(start_batch, group_examples(examples)):
            in_flight.append(pending_batch)
            if len(in_flight) > _MAX_IN_FLIGHT_BATCHES:
                yield from finish_batch(*in_flight.popleft())
        for pending_batch in in_flight:
            yield from finish_batch(*pending_batch)

    def _dispatch_batch(
        self, variables: Variables, example: Example, compute_fn: ComputeFn | None
    ) -> Callable[[], Any]:
        """Dispatches one batch, and returns a function that waits for its outputs."""
        with jax.set_mesh(self._mesh):
            batch = multihost.device_put_global(example, sharding.get_batch_sharding(self._mesh))
            key = compute_fn, *((name, x.shape) for name, x in batch.items())
            if key not in self._programs:
                self._programs[key] = self._jitted_predict.lower(
                    variables, batch, compute_fn
                ).compile()
        program = self._programs[key]
        if self._executor:
            return self._executor.submit(lambda: jax.device_get(program(variables, batch))).result
        return functools.partial(multihost.allgather_to_host, program(variables, batch))

    def _group_consecutive(self, examples: Iterable[KeyedExample]) -> Iterator[list[KeyedExample]]:
        """Groups consecutive examples, which are then padded to the group's maximum length."""
        max_sequences, max_tokens = (
            _CPU_GENERATION_LIMITS if hardware.is_cpu_target() else _ACCELERATOR_GENERATION_LIMITS
        )
        group: list[KeyedExample] = []
        for keyed_example in examples:
            max_length = max(len(example["mask"]) for _, example in [*group, keyed_example])
            batch_size = (
                self._batch_size
                or min(max_sequences, max(max_tokens // max_length, 1)) * self._shard_count
            )
            if len(group) >= batch_size:
                yield group
                group = []
            group.append(keyed_example)
        if group:
            yield group

    def _get_batch_size(self, example: Example) -> int:
        max_tokens = _CPU_BATCH_TOKENS if hardware.is_cpu_target() else _ACCELERATOR_BATCH_TOKENS
        size = self._batch_size or max(max_tokens // len(example["mask"]), 1) * self._shard_count
        return size + -size % self._shard_count

    def _group_by_shape(self, examples: Iterable[KeyedExample]) -> Iterator[list[KeyedExample]]:
        """Groups examples by shape. A remainder runs with one example per shard, or is padded."""
        shard_count = self._shard_count
        buckets = collections.defaultdict(list)
        for key, example in examples:
            shape = tuple(x.shape for x in example.values())
            buckets[shape].append((key, example))
            if len(buckets[shape]) == self._get_batch_size(example):
                yield buckets.pop(shape)
        for remainder in buckets.values():
            is_large = len(remainder) > _MAX_REMAINDER_BATCHES * shard_count
            step = len(remainder) if is_large and not hardware.is_cpu_target() else shard_count
            yield from (remainder[x : x + step] for x in range(0, len(remainder), step))
