"""BigBird-ETC's pretraining (Zaheer et al., 2020): --config=etc_pretraining[:large]."""

from ml_collections import ConfigDict

from longseq.config import task_config


def get_config(size: str = "base") -> ConfigDict:
    config = task_config("mlm", f"etc,{size}")
    config.task.cpc_weight = 0.2
    config.model.update(norm="post", positions="none", max_length=4096, dropout=0.1)
    radius, max_distance, batch_size = (169, 24, 2048) if size == "large" else (84, 12, 256)
    config.model.attention.update(global_tokens=256, radius=radius, max_distance=max_distance)
    config.train.update(steps=100_000, batch_size=batch_size, learning_rate=1e-4, beta2=0.999)
    config.data.update(pack_documents=False, join_documents=True)
    return config
