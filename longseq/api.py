"""The Python API of a trained model: `load` and `Model`."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from longseq import multihost, settings
from longseq.checkpoint import saved_model
from longseq.data.batches import stack_padded
from longseq.data.classification import ClassificationDataset, LabelledText
from longseq.data.qa.dataset import QuestionDataset
from longseq.data.qa.question import Question
from longseq.data.record import Record, normalize_text
from longseq.data.records import DataSource
from longseq.data.summarization import ArticleDataset, create_article
from longseq.data.texts import Prompts, StrippedTexts, Text
from longseq.errors import UserError, require
from longseq.inference import Evaluator
from longseq.models.abstract_model import Variables, flatten_variables
from longseq.models.config import ModelConfig
from longseq.outputs import create_output_directory
from longseq.sharding import MeshConfig, get_param_shardings
from longseq.tasks import TASKS, Embedding, build_task
from longseq.tasks.features import FeatureConverter
from longseq.tasks.task import Batch, Dataset, InferenceFn, Task

# A token includes its leading space, so the mask replaces that space too.
_MASK_PATTERN = re.compile(r" ?(?:\[MASK\]|<mask>)")
_DatasetT = TypeVar("_DatasetT", bound=Dataset)


class Candidate(NamedTuple):
    token: str
    probability: float


class Model:
    """A loaded model, returned by `longseq.load`.

    Attributes:
      task, config, tokenizer: the saved task, model config and tokenizer.
    """

    def __init__(
        self, saved: saved_model.SavedModel, mesh: Mapping[str, Any] | None = None
    ) -> None:
        self.task, self.config, self.tokenizer = saved.task, saved.config, saved.tokenizer
        self._fields = saved.fields
        self._converter = FeatureConverter(self.tokenizer, self.config)
        with settings.prefix_error_key("mesh"):
            mesh_config = settings.from_dict(MeshConfig, mesh or {})
            self._mesh = mesh_config.create_mesh(self.config.num_heads, self.config.max_length)
        abstract_model = self.task.create_abstract_model(self.config)
        self._module: nnx.Module | None = None
        self._untrained_head = {
            name: x
            for name, x in saved.weights.items()
            if saved.has_untrained_head and not name.startswith("encoder/")
        }
        self._weights = multihost.device_put_global(
            saved.weights, get_param_shardings(self._mesh, saved.weights, abstract_model.specs)
        )
        self._evaluators: dict[int | None, Evaluator] = {}
        self._inference_fns: dict[int | None, InferenceFn] = {}

        def compute_token_probs(weights: Variables, states: Array) -> Array:
            logits = abstract_model.bind(weights).compute_logits(states)
            return jax.nn.softmax(logits[:, : self.tokenizer.size])

        self._compute_token_probs = jax.jit(compute_token_probs)

    @property
    def weights(self) -> Variables:
        """Maps parameter names to arrays. It follows the updates to `get_module()`."""
        if self._module is None:
            return self._weights
        variables = flatten_variables(self._module)
        return {name: variables[name] for name in self._weights}

    @weights.setter
    def weights(self, weights: Variables) -> None:
        self._weights, self._module = weights, None
        self._inference_fns.clear()

    def get_module(self) -> nnx.Module:
        """Returns the Flax NNX module. Updates to it apply to this Model's methods, and `save`."""
        if self._module is None:
            abstract_model = self.task.create_abstract_model(
                self.config.resolve_backend(self.task.causal)
            )
            names = abstract_model.shapes.keys() - self._weights.keys()

            def init_training_state(key: Array) -> Variables:
                variables = abstract_model.init_variables(key)
                return {name: variables[name] for name in names}

            training_state = jax.jit(init_training_state)(jax.random.key(0)) if names else {}
            self._module = abstract_model.bind(self._weights | training_state)
            self._weights = dict.fromkeys(self._weights)
        return self._module

    def make_batch(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the padded inputs of the module's encoder, for texts that fit the model."""
        require(len(texts) and not isinstance(texts, str), "texts", "must be a non-empty list")
        token_ids = self._tokenize(list(texts))
        self._require_max_length(token_ids)
        return stack_padded(list(map(self._converter.convert_document, token_ids)))

    def save(self, directory: str | Path) -> None:
        """Writes a model directory, which must be new or empty."""
        saved = self._gather_saved_model()
        with multihost.synchronize_errors():
            if multihost.is_main_process():
                with create_output_directory(str(directory)) as path:
                    saved_model.save_model(path, saved)

    def compute_checksum(self) -> int:
        """Returns the CRC-32 of the weights."""
        return self._gather_saved_model().compute_checksum()

    def _gather_saved_model(self) -> saved_model.SavedModel:
        weights = multihost.allgather_to_host(self.weights)
        return saved_model.SavedModel(
            self.task, self.config, self.tokenizer, weights, self._fields, self._has_untrained_head
        )

    @property
    def _has_untrained_head(self) -> bool:
        if self._module is None or not self._untrained_head:
            return bool(self._untrained_head)
        weights = self.weights
        head = multihost.allgather_to_host({name: weights[name] for name in self._untrained_head})
        return all(np.array_equal(x, self._untrained_head[name]) for name, x in head.items())

    def encode(self, text: str | Sequence[str]) -> Any:
        """Returns the final [tokens, width] hidden states per text, including [CLS] and [SEP]."""
        texts = [text] if isinstance(text, str) else list(text)
        states = self._compute_hidden_states(self._tokenize(texts))
        return states[0] if isinstance(text, str) else states

    def embed(self, text: str | Sequence[str], batch_size: int | None = None) -> np.ndarray:
        """Returns L2-normalized float32 vectors: [width] for a string, else [texts, width].

        A text may have any length. A task without `pooling` uses the mean of the hidden states.
        """
        texts = [text] if isinstance(text, str) else list(text)
        if not texts:
            return np.zeros((0, self.config.width), np.float32)
        data = StrippedTexts.from_rows(list(map(_make_text_row, texts)), self.tokenizer)
        vectors = np.concatenate(list(self.embed_blocks(data, batch_size)))
        return vectors[0] if isinstance(text, str) else vectors

    def embed_blocks(
        self, texts: StrippedTexts, batch_size: int | None = None, start: int = 0
    ) -> Iterator[np.ndarray]:
        """Yields the vectors of the `read_texts` result `texts`, from the index `start` on."""
        task = Embedding(**settings.select_fields(Embedding, vars(self.task)))
        return task.embed_blocks(self._get_inference_fn(batch_size), texts, self._converter, start)

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[Candidate]]:
        """Returns the `top_k` most probable tokens for each [MASK] or <mask> in `text`."""
        self._require_task("mlm", "fill_mask")
        require(top_k >= 1, "top_k", f"must be at least 1, got {top_k}")
        first_segment, *remaining_segments = self._tokenize(_MASK_PATTERN.split(text))
        if not remaining_segments:
            raise UserError("text contains no [MASK] or <mask> token")
        ids = np.concatenate(
            [
                first_segment,
                *(
                    np.r_[self.tokenizer.require_mask_id(), segment]
                    for segment in remaining_segments
                ),
            ]
        )
        positions = np.cumsum(
            [len(segment) + 1 for segment in (first_segment, *remaining_segments[:-1])]
        )
        probs = np.array(
            self._compute_token_probs(
                self.weights, self._compute_hidden_states([ids])[0][positions]
            )
        )
        probs[:, self.tokenizer.special_ids] = 0
        decode = self.tokenizer.decode
        return [
            [
                Candidate(decode([i]), float(mask_probs[i]))
                for i in np.argsort(-mask_probs)[:top_k].tolist()
            ]
            for mask_probs in probs
        ]

    def answer(self, question: str, context: str) -> dict[str, Any]:
        """Returns the record that `longseq predict` writes, with the answer as "prediction"."""
        self._require_task("qa", "answer")
        questions = [Question("", _validate_text(question), _validate_text(context))]
        return self._predict_single_record(
            QuestionDataset.from_questions(questions, self.tokenizer)
        )

    def classify(self, text: str, text_pair: str | None = None) -> dict[str, Any]:
        """Returns the record that `longseq predict` writes, with the label as "prediction"."""
        self._require_task("classification", "classify")
        first, second = (
            normalize_text(_validate_text(x)).rstrip() for x in (text, text_pair or "")
        )
        texts = [LabelledText("", first, second, None, "the input")]
        return self._predict_single_record(ClassificationDataset.from_rows(texts, self.tokenizer))

    def summarize(self, text: str, query: str = "", **generation: Any) -> str:
        """Returns a summary of `text`. `generation` overrides task settings, e.g. `beams=1`."""
        self._require_task("summarization", "summarize")
        text, query = (normalize_text(_validate_text(x)).strip() for x in (text, query))
        if not text:
            raise UserError("the document is empty")
        articles = [create_article("", query, text, None, "the input")]
        data, task = (
            ArticleDataset.from_rows(articles, self.tokenizer),
            self._get_task_with_overrides(generation),
        )
        return task.predict(self._get_inference_fn(None), data, self._converter)[0]["prediction"]

    def generate(self, prompt: str, **generation: Any) -> str:
        """Returns the continuation of `prompt`. `generation` overrides task settings."""
        self._require_task("lm", "generate")
        data = Prompts.from_rows([_make_text_row(prompt)], self.tokenizer)
        task = self._get_task_with_overrides(generation)
        return task.predict(self._get_inference_fn(None), data, self._converter)[0]["prediction"]

    def evaluate(
        self,
        data: str | Path,
        fields: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        encoding: str | None = None,
    ) -> dict[str, Any]:
        """Returns the metrics that `longseq evaluate` prints.

        `fields` maps field names, e.g. {"text": "body"}, and defaults to the training run's.
        """
        dataset = self.read_dataset(data, fields, encoding)
        self.task.validate_labels(dataset)
        return self.task.evaluate(self._get_inference_fn(batch_size), dataset, self._converter)

    def predict(
        self, data: str | Path, fields: Mapping[str, str] | None = None, encoding: str | None = None
    ) -> list[dict]:
        """Returns the records that `longseq predict` writes."""
        return self.predict_dataset(self.read_dataset(data, fields, encoding, is_prediction=True))

    def read_dataset(
        self,
        data: str | Path,
        fields: Mapping[str, str] | None = None,
        encoding: str | None = None,
        is_prediction: bool = False,
    ) -> Dataset:
        self._require_trained_head()
        read = self.task.read_prediction_dataset if is_prediction else self.task.read_dataset
        source = DataSource(str(data), fields or {}, encoding)
        return self._read_on_all_hosts(lambda source: read(source, self.tokenizer), source)

    def read_texts(
        self, data: str | Path, fields: Mapping[str, str] | None = None, encoding: str | None = None
    ) -> StrippedTexts:
        """Tokenizes the field `text` of each record."""
        source = DataSource(str(data), fields or {}, encoding)
        return self._read_on_all_hosts(lambda x: StrippedTexts.load(x, self.tokenizer), source)

    def _read_on_all_hosts(
        self, read: Callable[[DataSource], _DatasetT], source: DataSource
    ) -> _DatasetT:
        with multihost.synchronize_errors():
            dataset = read(source.with_default_fields(self._fields))
            if jax.process_count() > 1:
                backend = self.config.resolve_backend(self.task.causal).backend
                multihost.require_same_values(
                    {"the data": dataset.digest, "model.backend": backend}
                )
        return dataset

    def predict_dataset(self, dataset: Dataset, batch_size: int | None = None) -> list[dict]:
        return self.task.predict(self._get_inference_fn(batch_size), dataset, self._converter)

    def predict_blocks(
        self, dataset: Dataset, batch_size: int | None = None, start: int = 0
    ) -> Iterator[list[dict]]:
        """Yields the records of consecutive inputs, from the index `start` on."""
        infer = self._get_inference_fn(batch_size)
        return self.task.predict_blocks(infer, dataset, self._converter, start)

    def _predict_single_record(self, dataset: Dataset) -> dict[str, Any]:
        return {
            key: value for key, value in self.predict_dataset(dataset)[0].items() if key != "id"
        }

    def _get_inference_fn(self, batch_size: int | None) -> InferenceFn:
        if batch_size not in self._evaluators:
            self._evaluators[batch_size] = Evaluator(self.task, self.config, self._mesh, batch_size)
        if self._module is not None or batch_size not in self._inference_fns:
            self._inference_fns[batch_size] = self._evaluators[batch_size].bind_variables(
                self.weights
            )
        return self._inference_fns[batch_size]

    def _get_task_with_overrides(self, overrides: Mapping[str, Any]) -> Any:
        return _apply_overrides(self.task, self.config, overrides)

    def _require_task(self, task: str, method: str) -> None:
        if not isinstance(self.task, TASKS[task]):
            raise UserError(f"{method} requires task.name={task}, got {self.task.name}")
        self._require_trained_head()

    def _require_trained_head(self) -> None:
        if self._has_untrained_head:
            raise UserError(
                f"the model's {self.task.name} head is untrained: the source checkpoint had none. "
                "Use `encode`, or fine-tune it with --config.init_from"
            )

    def _tokenize(self, texts: list[str]) -> list[np.ndarray]:
        return self.tokenizer.encode([normalize_text(_validate_text(text)) for text in texts])

    def _require_max_length(self, texts: list[np.ndarray]) -> None:
        converter, max_length = self._converter, self.config.max_length
        if overflow_count := max(map(converter.count_truncated_tokens, texts), default=0):
            raise UserError(
                f"the text has {max_length + overflow_count:,} tokens, "
                f"which exceeds model.max_length={max_length:,}"
            )

    def _compute_hidden_states(self, texts: list[np.ndarray]) -> list[np.ndarray]:
        self._require_max_length(texts)
        converter = self._converter
        if len(texts) > 1:
            converter = converter.with_document_buckets(np.array(list(map(len, texts))))
        outputs = dict(
            self._get_inference_fn(None)(
                enumerate(map(converter.convert_document, texts)), _encode_batch
            )
        )
        return [outputs[n]["states"][outputs[n]["mask"]] for n in range(len(texts))]


def _encode_batch(network: Any, batch: Batch) -> Batch:
    return {
        "states": network.encoder(batch).hidden_states.astype(np.float32),
        "mask": batch["mask"],
    }


def _make_text_row(text: str) -> Text:
    return Text("", normalize_text(_validate_text(text)), "the input")


def _validate_text(text: str) -> str:
    return Record({"text": text}, "the input").get_raw_text("text")


def _apply_overrides(task: Task, config: ModelConfig, overrides: Mapping[str, Any]) -> Task:
    overrides = settings.drop_none(overrides)
    for key in sorted(overrides.keys() & task.shape_settings):
        raise UserError(f"task.{key} determines parameter shapes and cannot be overridden")
    if overrides.get("temperature") == 0:  # Greedy decoding replaces the stored sampling settings.
        overrides = {"top_k": 0, "top_p": 1.0} | overrides
    if overrides.get("abstain") is False:  # It replaces a stored threshold.
        overrides = {"no_answer_threshold": None} | overrides
    task = build_task(settings.to_tagged_dict(task, "name") | overrides)
    task.validate_model(config)
    return task


def load(
    path: str | Path,
    mesh: Mapping[str, Any] | None = None,
    *,
    dtype: str | None = None,
    **task_settings: Any,
) -> Model:
    """Loads the model at `path`, a run directory or a model directory.

    Args:
      mesh: overrides mesh axis sizes, e.g. {"sequence": 4}.
      dtype: "float32" or "bfloat16". Defaults to "bfloat16" on an accelerator.
      task_settings: overrides task fields, e.g. `answer_tokens=100` for qa.
    """
    saved = saved_model.load_model(path)
    config = dataclasses.replace(saved.config, dtype=dtype or saved.config.dtype)
    task = _apply_overrides(saved.task, config, task_settings)
    return Model(dataclasses.replace(saved, task=task, config=config), mesh)
