"""Text embeddings for retrieval: --config=embedding:SCHEME,SIZE."""

from ml_collections import ConfigDict

from longseq.config import task_config


def get_config(options: str = "") -> ConfigDict:
    return task_config("embedding", options)
