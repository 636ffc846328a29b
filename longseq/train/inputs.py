"""Loads and validates a run's inputs, before any compilation or write to the workdir."""

import dataclasses
import fnmatch
import functools
import logging
from collections.abc import Sequence

from jax.sharding import Mesh

from longseq import hardware, multihost, settings
from longseq.checkpoint.saved_model import SavedModel, Source
from longseq.checkpoint.warm_start import transfer_weights
from longseq.data.dataset import compute_row_digest
from longseq.data.tokenizers.base import Tokenizer
from longseq.data.tokenizers.vocabulary import load_tokenizer, train_tokenizer
from longseq.errors import require
from longseq.models.abstract_model import Variables
from longseq.tasks.features import FeatureConverter
from longseq.tasks.task import Dataset
from longseq.train.config import PACKING_KEYS, RunConfig
from longseq.train.distillation import load_teacher
from longseq.train.sampling import Sampler, create_sampler
from longseq.train.trackers import require_installed
from longseq.train.workdir import Workdir

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunInputs:
    """The validated inputs of a run.

    Attributes:
      backend: `config.model.backend`, resolved for the target devices.
      source_checksum: checksum of the weights of `config.init_from`, or None if unreadable.
      teacher: the model of `train.distill_from`.
    """

    config: RunConfig
    mesh: Mesh
    tokenizer: Tokenizer
    train_data: Sequence[Dataset]
    eval_data: Dataset | None
    sampler: Sampler
    initial_weights: Variables
    backend: str
    source_checksum: int | None
    teacher: SavedModel | None = None

    @functools.cached_property
    def digests(self) -> dict[str, str | None]:
        digests = [dataset.digest for dataset in self.train_data]
        mixture_digest = compute_row_digest([digests, self.sampler.weights])
        return {
            "data.train": mixture_digest if self.config.data.mixture else digests[0],
            "data.eval": None if self.eval_data is None else self.eval_data.digest,
            "data.tokenizer": self.tokenizer.fingerprint,
            "init_from": None if self.source_checksum is None else f"{self.source_checksum:08x}",
            "train.distill_from": f"{self.teacher.compute_checksum():08x}"
            if self.teacher
            else None,
        }


def prepare_run(config: RunConfig, workdir: Workdir, source: Source | None) -> RunInputs:
    data, train_sources = config.data, config.data.get_training_sources()
    require_installed(config.train.trackers)
    workdir.validate(config)
    stored_run, mesh = workdir.read_stored_run(), config.build_mesh()
    backend = _resolve_backend(config, workdir)
    tokenizer = choose_tokenizer(config, source, workdir)
    require(
        config.task.get_min_vocab_size(tokenizer) <= config.model.vocab_size,
        "model.vocab_size",
        f"is {config.model.vocab_size}, but the tokenizer has {tokenizer.size} tokens",
    )
    datasets = [config.task.read_dataset(x, tokenizer) for x in train_sources]
    eval_data = (
        config.task.read_dataset(data.get_source(data.eval), tokenizer) if data.eval else None
    )
    task = config.task.infer_defaults(datasets, source and source.model.task, config.model)
    for dataset in datasets if eval_data is None else [*datasets, eval_data]:
        task.validate_labels(dataset)
    config = dataclasses.replace(config, task=task)
    weights = {} if stored_run else _load_initial_weights(config, source, datasets)
    _validate_frozen_params(config, None if stored_run else weights)
    if config.train.distill_from and config.train.distill_weight == 1 and not stored_run:
        _require_trained_head(config, source, weights)
    checksum, data_seed = source.model.compute_checksum() if source else None, config.seed
    if stored_run:
        data_seed = stored_run.data_seed
    elif source and source.is_longseq_run:
        # The same seed would repeat the source run's batches.
        data_seed = (data_seed + (checksum or 1)) % 2**31
    sampler = create_sampler(config, datasets, FeatureConverter(tokenizer, config.model), data_seed)
    train = config.train.resolve_steps(sampler.epoch_size)
    message = f"must be at most train.steps, {train.steps}; got {train.warmup_steps}"
    require(stored_run or (train.warmup_steps or 0) <= train.steps, "train.warmup_steps", message)
    config, teacher = dataclasses.replace(config, train=train), load_teacher(config, tokenizer)
    inputs = RunInputs(
        config, mesh, tokenizer, datasets, eval_data, sampler, weights, backend, checksum, teacher
    )
    # File paths may differ between hosts, so compare digests instead.
    shared_config = {
        key: x for key, x in config.to_dict().items() if key not in ("data", "init_from")
    }
    shared_config["data"] = {key: getattr(data, key) for key in PACKING_KEYS}
    multihost.require_same_values(
        settings.flatten_dict(shared_config) | inputs.digests | {"model.backend": backend}
    )
    return inputs


def _resolve_backend(config: RunConfig, workdir: Workdir) -> str:
    """A resumed run reuses the backend recorded for this device kind, if it is still usable."""
    model, recorded_backend = config.model, workdir.read_backend(config.model.dtype)
    backend = model.resolve_backend(config.task.causal, recorded_backend).backend
    if model.backend == "auto" and backend == recorded_backend and not hardware.is_cpu_target():
        _log.info(
            "Resuming with the run's backend %r. --config.model.backend overrides it", backend
        )
    return backend


def _load_initial_weights(
    config: RunConfig, source: Source | None, data: Sequence[Dataset]
) -> Variables:
    if source is None:
        return {}
    reinitialized_names = config.task.get_params_to_reinitialize(data, source.model.task)
    transfer = transfer_weights(
        source, config.task.create_abstract_model(config.model), reinitialized_names
    )
    _log.info(
        "Loaded %d arrays unchanged from %s", len(transfer.report["loaded"]), config.init_from
    )
    for category, names in transfer.report.items():
        if names and category != "loaded":
            _log.info("  %s: %s", category, ", ".join(names))
    return transfer.weights


def _validate_frozen_params(config: RunConfig, initial_weights: Variables | None) -> None:
    """`initial_weights` is None for a resumed run."""
    if not (config.train.frozen_params or config.train.lora_rank):
        return
    abstract_model = config.create_abstract_model()
    for pattern in config.train.frozen_params or ():
        message = f"has {pattern!r}, which matches no parameter name"
        require(fnmatch.filter(abstract_model.trainable, pattern), "train.frozen_params", message)
    adapted_names = [
        x.replace("lora_a", "kernel") for x in abstract_model.trainable if "lora_a" in x
    ]
    for pattern in config.train.lora_params if config.train.lora_rank else ():
        message = f"has {pattern!r}, which matches no kernel of the layers"
        require(fnmatch.filter(adapted_names, pattern), "train.lora_params", message)
    trained_names = config.select_trained_params(abstract_model)
    require(trained_names, "train.frozen_params", "matches every parameter that would be trained")
    if config.train.lora_rank and initial_weights is not None:
        random_names = sorted(abstract_model.trainable - trained_names - initial_weights.keys())
        message = (
            f"must be 0, since init_from lacks {''.join(random_names[:1])}, which LoRA freezes"
        )
        require(not random_names, "train.lora_rank", message)


def _require_trained_head(config: RunConfig, source: Source | None, weights: Variables) -> None:
    """The distillation loss alone gives a head no gradient."""
    names = config.task.create_abstract_model(config.model).trainable
    if not (source and source.model.has_untrained_head):
        names -= weights.keys()
    # The QA head's optional outputs are zero-initialized, and have no effect until trained.
    ignored_prefixes = "encoder/", "answer_head/kind", "answer_head/unit"
    untrained_names = sorted(name for name in names if not name.startswith(ignored_prefixes))
    require(
        not untrained_names,
        "train.distill_weight",
        f"is 1, which would leave {', '.join(untrained_names[:1])} untrained. "
        "Set init_from to a model with this head, or lower the weight to add the task's loss",
    )


def choose_tokenizer(
    config: RunConfig, source: Source | None, workdir: Workdir | None = None
) -> Tokenizer:
    if config.data.tokenizer:
        tokenizer = load_tokenizer(config.data.tokenizer)
        require(
            source is None or source.model.tokenizer.fingerprint == tokenizer.fingerprint,
            "data.tokenizer",
            f"is {config.data.tokenizer!r}, which is not the vocabulary of {config.init_from}. "
            "Unset it to use the tokenizer of init_from",
        )
        return tokenizer
    # Another release may train or import a different vocabulary, so prefer the stored one.
    if workdir and (directory := workdir.find_tokenizer()):
        return load_tokenizer(directory)
    if source:
        return source.model.tokenizer
    require(
        not config.init_from, "init_from", f"cannot be opened for its tokenizer: {config.init_from}"
    )
    first, *others = config.data.get_training_sources()
    return train_tokenizer(
        first, config.model.vocab_size, config.task.read_vocabulary_texts, others
    )
