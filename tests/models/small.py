"""Small models, with random variables large enough to expose errors."""

import numpy as np

from longseq.attention import BigBird
from longseq.models.abstract_model import AbstractModel
from longseq.models.config import ModelConfig
from longseq.models.language_model import LanguageModel


def make_small_config(**overrides):
    defaults = {"num_layers": 2, "width": 16, "num_heads": 2, "vocab_size": 50, "max_length": 64}
    return ModelConfig(**defaults | {"attention": BigBird(4, 1, 3, 1)} | overrides)


def make_abstract_model(config, causal=False):
    return AbstractModel(lambda rngs: LanguageModel(config, rngs, causal))


def make_random_variables(abstract_model, seed=0):
    """An array depends on its name and shape alone, so that models agree on shared variables."""

    def sample_array(name, struct):
        noise = np.random.default_rng([seed, *name.encode()]).normal(0, 0.3, struct.shape)
        return (noise + name.endswith("scale")).astype(struct.dtype)

    return {name: sample_array(name, struct) for name, struct in abstract_model.shapes.items()}


def make_random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(5, 50, shape, np.int32)
