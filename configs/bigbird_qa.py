"""BigBird's base QA runs (Zaheer et al., 2020): --config=bigbird_qa:DATA_SET[,etc].

The paper starts from its own pretraining, and trains for 3 to 10 epochs: set init_from and
train.steps. The learning rates are among those of its large runs.
"""

from ml_collections import ConfigDict

from longseq.config import task_config
from longseq.errors import require_choice

# Batch size, ETC's global tokens, and the maximum answer length (the paper's words x 1.5).
_DATA_SETS = {
    "hotpotqa": (32, 256, 45),
    "natural_questions": (128, 230, 57),
    "triviaqa": (32, 320, 24),
    "wikihop": (64, 430, None),
}


def get_config(options: str = "hotpotqa") -> ConfigDict:
    data_set, _, variant = options.partition(",")
    require_choice("the data set", data_set, _DATA_SETS)
    require_choice("the variant", variant or "itc", ("itc", "etc"))
    batch_size, global_tokens, answer_tokens = _DATA_SETS[data_set]
    config = task_config("qa", "etc,base" if variant == "etc" else "bigbird,base")
    config.model.update(max_length=4096, source_length=0)
    if variant == "etc":
        config.model.attention.global_tokens = global_tokens
    config.task.answer_tokens = answer_tokens
    if data_set == "natural_questions":
        config.task.overlap = 2048
    config.train.update(
        batch_size=batch_size, learning_rate=5e-5 if data_set == "natural_questions" else 3e-5
    )
    config.data.pack_documents = False
    return config
