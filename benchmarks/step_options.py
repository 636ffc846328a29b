"""Times a base model's MLM step with LoRA, and with packed documents, beside the plain step.

python -m benchmarks.step_options [--length=4096 --layers=12 --batch_size=1]
"""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from absl import app, flags

from benchmarks import timing
from benchmarks.steps import MODELS, compile_step, make_mlm_config
from longseq.attention import Dense
from longseq.data.batches import Example, stack_padded
from longseq.data.corpus import Corpus
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.models.config import SIZES, ModelConfig
from longseq.tasks.features import FeatureConverter
from longseq.train.config import RunConfig
from longseq.train.memory import get_compiled_memory
from longseq.train.sampling import create_sampler

_MODELS: dict[str, dict[str, Any]] = {"dense": {"attention": Dense()}, **MODELS}
_MODEL_NAMES = flags.DEFINE_list("models", ["bigbird"], f"Any of {', '.join(_MODELS)}.")
_OPTIONS = flags.DEFINE_list("options", ["lora", "long", "short"], "The steps to compare.")
_LENGTH = flags.DEFINE_integer("length", 4096, "The sequence length.")
_LAYERS = flags.DEFINE_integer("layers", 12, "The number of layers.")
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 1, "Sequences in a batch.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed steps of each kind.")

_LORA_RANK = 8
# The median document length of each packed corpus.
_DOCUMENT_LENGTHS = {"long": 1000, "short": 160}


def make_batch(config: RunConfig, document_length: int) -> Example:
    """Draws from random documents whose lengths are log-normal."""
    rng, tokenizer = np.random.default_rng(0), ByteTokenizer()
    offsets = np.r_[0, rng.lognormal(np.log(document_length), 0.5, 2000).astype(int).cumsum()]
    corpus = Corpus(rng.choice(tokenizer.non_special_ids, offsets[-1]), offsets, 0, "")
    sampler = create_sampler(config, [corpus], FeatureConverter(tokenizer, config.model), 0)
    return stack_padded(list(map(sampler.create_stream(), range(config.train.batch_size))))


def compare_steps(name: str) -> list[dict[str, str]]:
    sizes: dict[str, Any] = SIZES["base"] | {
        "max_length": _LENGTH.value,
        "num_layers": _LAYERS.value,
    }
    model = ModelConfig(**sizes | _MODELS[name])
    joined, packed = (make_mlm_config(model, _BATCH_SIZE.value, x) for x in (False, True))
    lora_train = dataclasses.replace(joined.train, lora_rank=_LORA_RANK)
    configs = {
        "plain": joined,
        "lora": dataclasses.replace(joined, train=lora_train, init_from="-"),
    }
    jobs, memory = {}, {}
    for option in "plain", *_OPTIONS.value:
        config = configs.get(option, packed)
        batch = make_batch(config, _DOCUMENT_LENGTHS.get(option, _DOCUMENT_LENGTHS["long"]))
        jobs[option], compiled = compile_step(config, batch)
        memory[option] = get_compiled_memory(compiled)["total"]
    measure = (
        timing.measure_min_seconds
        if jax.default_backend() == "cpu"
        else timing.measure_queued_seconds
    )
    seconds = measure(jobs, _ROUNDS.value)
    return [
        {
            "Model": name,
            "Step": option,
            "Seconds": f"{seconds[option]:.3g}",
            "Relative": f"{seconds[option] / seconds['plain']:.2f}",
            "GB": f"{memory[option] / 1e9:.2f}",
        }
        for option in jobs
    ]


def main(_: list[str]) -> None:
    print(timing.describe_machine())
    rows = itertools.chain.from_iterable(map(compare_steps, _MODEL_NAMES.value))
    print(timing.format_markdown_table(list(rows)))


if __name__ == "__main__":
    app.run(main)
