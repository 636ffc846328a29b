"""Compares imported hub models with Transformers, in one process and in float32.

python -m benchmarks.pretrained --part=outputs --part=encode --part=generate --part=context
"""

import dataclasses
import functools
import time
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import torch
import transformers
from absl import app, flags

from benchmarks import timing
from longseq.api import Model
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model
from longseq.cli.runtime import tune_malloc
from longseq.data.texts import Prompts, Text
from longseq.generation.beam_search import BeamState, LogitsFn
from longseq.tasks import CausalLM

MODERNBERT, SMOLLM = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M"
# The length at which each model's outputs are compared.
_OUTPUT_LENGTHS = {
    MODERNBERT: 8192,
    SMOLLM: 2048,
    "openai-community/gpt2": 1024,
    "distilbert/distilbert-base-uncased": 512,
}
_ALL_PARTS = ["outputs", "encode", "generate", "context"]
_PARTS = flags.DEFINE_multi_enum("part", _ALL_PARTS, _ALL_PARTS, "Repeat the flag for several.")
_MODELS = flags.DEFINE_list("models", list(_OUTPUT_LENGTHS), "The models of outputs.")
_ENCODE_LENGTHS = flags.DEFINE_list("encode_lengths", "128,1024,8192", "Tokens to encode.")
_PROMPT_LENGTHS = flags.DEFINE_list("prompt_lengths", "100,4000", "Prompt tokens, for generate.")
_CONTEXT_LENGTHS = flags.DEFINE_list("context_lengths", "4000,32000", "The same, for context.")
_SCHEMES = flags.DEFINE_list("schemes", "bigbird", "The schemes of context.")
_NEW_TOKENS = flags.DEFINE_integer("new_tokens", 64, "Tokens to generate.")
_ROUNDS = flags.DEFINE_integer("rounds", 2, "Timed calls after the first.")

_step_times: list[float] = []


def import_model(name: str, scheme: str | None = None, max_length: int | None = None) -> Model:
    overrides = {"attention": {"scheme": scheme}, "max_length": max_length, "dtype": "float32"}
    return Model(convert_model(open_source(name), overrides)[0])


def load_baseline(model_class: Any, name: str) -> tuple[Any, Any]:
    model = model_class.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def make_text(model: Model, token_count: int) -> str:
    """Returns English text of at most `token_count` tokens."""
    text = " ".join("\n".join(topics[name] for name in sorted(topics)).split())[: 8 * token_count]
    (tokens,) = model.tokenizer.encode_with_offsets([text])
    return text[: tokens.offsets[token_count - 1, 1]]


def compare_outputs(name: str, length: int) -> dict[str, str]:
    """Compares a batch of one full and one padded text, and any greedy continuation."""
    model = import_model(name)
    is_causal = model.task.causal
    auto_class = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    )
    baseline, tokenizer = load_baseline(auto_class, name)
    texts = [make_text(model, length - 2), make_text(model, length // 3)]
    tokenizer.pad_token_id = model.tokenizer.pad_id
    inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    batch = {"ids": inputs["input_ids"].numpy(), "mask": inputs["attention_mask"].numpy() > 0}
    bind = model.task.create_abstract_model(model.config).bind

    @jax.jit
    def compute_outputs(weights: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        states = bind(weights).encoder(batch).hidden_states
        return states, bind(weights).compute_logits(states)

    actual = jax.device_get(compute_outputs(model.weights, batch))
    outputs = baseline(**inputs, output_hidden_states=True)
    row = {"model": name, "tokens": f"{batch['ids'].shape[1]:,}"}
    for column, x, y in zip(
        ("states", "logits"), actual, (outputs.hidden_states[-1], outputs.logits), strict=True
    ):
        expected = y.numpy()[batch["mask"]]
        row[column] = f"{np.abs(x[batch['mask']] - expected).max() / np.abs(expected).max():.1e}"
    if is_causal:
        prompts = [make_text(model, 300), "The capital of France is", "def fibonacci(n):\n"]
        same_count = sum(
            model.generate(prompt, max_tokens=_NEW_TOKENS.value)
            == generate_baseline(baseline, tokenizer, prompt)
            for prompt in prompts
        )
        row["same greedy text"] = f"{same_count} of {len(prompts)}"
    return row


def generate_baseline(baseline: Any, tokenizer: Any, prompt: str, **options: Any) -> str:
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = baseline.generate(**inputs, max_new_tokens=_NEW_TOKENS.value, do_sample=False, **options)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def time_encoding() -> list[dict[str, str]]:
    baseline, tokenizer = load_baseline(transformers.AutoModel, MODERNBERT)
    models = {
        "as imported": import_model(MODERNBERT),
        "BigBird": import_model(MODERNBERT, "bigbird"),
    }

    def time_length(length: int) -> dict[str, str]:
        text = make_text(models["BigBird"], length - 2)
        jobs: dict[str, timing.BenchmarkFn] = {
            name: functools.partial(model.encode, text) for name, model in models.items()
        }
        jobs["Transformers"] = lambda: baseline(**tokenizer(text, return_tensors="pt"))
        seconds = timing.measure_min_seconds(jobs, _ROUNDS.value)
        row = {"tokens": f"{length:,}", "Transformers, s": f"{seconds['Transformers']:.2f}"}
        return row | {
            f"{name}, s": f"{seconds[name]:.2f} ({seconds['Transformers'] / seconds[name]:.2f}x)"
            for name in models
        }

    return [time_length(int(length)) for length in _ENCODE_LENGTHS.value]


@dataclasses.dataclass(frozen=True)
class _TimedCausalLM(CausalLM):
    """Appends the time of each step to `_step_times`."""

    def create_logits_fn(self, network: Any, batch: Any) -> tuple[LogitsFn, Any]:
        logits_fn, cache = super().create_logits_fn(network, batch)

        def compute_timed_logits(beams: BeamState, cache: Any) -> tuple[jax.Array, Any]:
            logits, cache = logits_fn(beams, cache)
            jax.debug.callback(_record_step, logits[0, 0, 0])
            return logits, cache

        return compute_timed_logits, cache


def _record_step(*arguments: Any) -> Any:
    """Also works as a logits processor of Transformers."""
    _step_times.append(time.perf_counter())
    return arguments[-1]


def create_generation_job(model: Model, prompt: str) -> timing.BenchmarkFn:
    lengths: dict[str, Any] = dict.fromkeys(["max_tokens", "min_tokens"], _NEW_TOKENS.value)
    model.task = _TimedCausalLM(**vars(model.task) | lengths)
    return functools.partial(
        model.predict_dataset, Prompts.from_rows([Text("", prompt, "")], model.tokenizer)
    )


def time_generation(jobs: dict[str, timing.BenchmarkFn], rounds: int) -> dict[str, np.ndarray]:
    """Returns each job's minimum seconds per token after the first, and per call."""

    def time_call(job: timing.BenchmarkFn) -> tuple[float, float]:
        _step_times.clear()
        started = time.perf_counter()
        job()
        assert len(_step_times) == _NEW_TOKENS.value
        return np.diff(_step_times).mean(), time.perf_counter() - started

    samples = [[time_call(job) for job in jobs.values()] for _ in range(1 + rounds)]
    return dict(zip(jobs, np.min(samples, 0), strict=True))


def compare_generation() -> list[dict[str, str]]:
    baseline, tokenizer = load_baseline(transformers.AutoModelForCausalLM, SMOLLM)
    model, rows = import_model(SMOLLM), []
    options = {"min_new_tokens": _NEW_TOKENS.value, "logits_processor": [_record_step]}
    for length in map(int, _PROMPT_LENGTHS.value):
        prompt = make_text(model, length)
        jobs: dict[str, timing.BenchmarkFn] = {
            "Transformers": functools.partial(
                generate_baseline, baseline, tokenizer, prompt, **options
            ),
            "longseq": create_generation_job(model, prompt),
        }
        expected, actual = time_generation(jobs, _ROUNDS.value).values()
        rows.append(
            {
                "prompt tokens": f"{length:,}",
                "Transformers, tokens/s": f"{1 / expected[0]:.1f}",
                "longseq, tokens/s": f"{1 / actual[0]:.1f} ({expected[0] / actual[0]:.2f}x)",
                "Transformers, s per call": f"{expected[1]:.1f}",
                "longseq, s per call": f"{actual[1]:.1f} ({expected[1] / actual[1]:.2f}x)",
            }
        )
    return rows


def time_contexts(scheme: str) -> dict[str, str]:
    lengths = list(map(int, _CONTEXT_LENGTHS.value))
    model = import_model(SMOLLM, scheme, 2 ** (max(lengths) + _NEW_TOKENS.value).bit_length())
    jobs = {f"{x:,}": create_generation_job(model, make_text(model, x)) for x in lengths}
    seconds = time_generation(jobs, _ROUNDS.value)
    return {"scheme": scheme} | {
        f"ms per token at {k}": f"{x[0] * 1e3:.1f}" for k, x in seconds.items()
    }


def main(_: list[str]) -> None:
    tune_malloc()
    print(timing.describe_machine("torch", "transformers"))
    parts = {
        "outputs": lambda: [compare_outputs(x, _OUTPUT_LENGTHS[x]) for x in _MODELS.value],
        "encode": time_encoding,
        "generate": compare_generation,
        "context": lambda: list(map(time_contexts, _SCHEMES.value)),
    }
    for part in _PARTS.value:
        print(f"\n{timing.format_markdown_table(parts[part]())}", flush=True)


if __name__ == "__main__":
    app.run(main)
