"""BigBird-ITC's pretraining (Zaheer et al., 2020): --config=bigbird_pretraining[:large].

The paper starts from RoBERTa. The number of steps is not from the paper.
"""

from ml_collections import ConfigDict

from longseq.config import task_config


def get_config(size: str = "base") -> ConfigDict:
    config = task_config("mlm", f"bigbird,{size}")
    config.model.update(
        norm="post", positions="learned", max_length=4096, source_length=0, dropout=0.1
    )
    config.model.dropout_before_norm = True
    config.task.first_random_id = 101  # BigBird's vocabulary reserves the ids below.
    config.model.attention.pattern = "official"
    config.train.update(
        steps=100_000,
        batch_size=2048 if size == "large" else 256,
        learning_rate=1e-4,
        warmup_steps=10_000,
        beta2=0.999,
        bias_correction=False,
    )
    config.data.update(pack_documents=False, join_documents=True)
    return config
