"""Combiner's language model (Ren et al., 2021): --config=combiner_wiki40b[:PLAN]."""

from ml_collections import ConfigDict

from longseq.config import task_config


def get_config(plan: str = "axial_rowmajor") -> ConfigDict:
    config = task_config("lm", "combiner,base")
    config.data.update(train="tfds:wiki40b/en:train", eval="tfds:wiki40b/en:validation[:1%]")
    config.model.update(max_length=2048, positions="learned", dropout=0.0, dtype="bfloat16")
    config.model.attention.update(plan=plan, span=128)
    config.train.update(
        steps=125_000, batch_size=128, learning_rate=3e-4, schedule="cosine", weight_decay=0.0
    )
    config.data.update(pack_documents=False, join_documents=True)
    return config
