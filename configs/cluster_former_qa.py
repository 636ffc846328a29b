"""Cluster-Former on Quasar-T, SearchQA or Natural Questions (Wang et al., 2021).

The paper trains all three with these settings, from RoBERTa-large and with no gates:
--config=cluster_former_qa --config.init_from=FacebookAI/roberta-large
"""

from ml_collections import ConfigDict

from longseq.config import task_config


def get_config() -> ConfigDict:
    config = task_config("qa", "cluster_former,large")
    config.model.update(max_length=5000, source_length=0, dropout=0.1)
    config.model.attention.update(window=256, stride=224, clusters=512, bank_size=100_000)
    config.train.update(steps=22_200, warmup_steps=2_220, batch_size=160, learning_rate=5e-5)
    config.data.pack_documents = False
    return config
