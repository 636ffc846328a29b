"""BigBird on Hyperpartisan news (Zaheer et al., 2020). Set init_from to a masked-LM encoder."""

from ml_collections import ConfigDict

from longseq.config import task_config

_TRAINING_ARTICLES, _EPOCHS, _BATCH_SIZE = 516, 15, 32


def get_config() -> ConfigDict:
    config = task_config("classification", "bigbird,base")
    config.model.update(max_length=4096, source_length=0)
    steps_per_epoch = -(-_TRAINING_ARTICLES // _BATCH_SIZE)
    config.train.update(
        batch_size=_BATCH_SIZE,
        learning_rate=5e-6,
        steps=_EPOCHS * steps_per_epoch,
        eval_every=steps_per_epoch,
    )
    config.data.pack_documents = False
    return config
