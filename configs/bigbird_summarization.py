"""BigBird on arXiv, PubMed and BigPatent (Zaheer et al., 2020).

--config=bigbird_summarization:DATA_SET[,pegasus]. Set init_from to a masked-LM encoder, whose
weights the decoder shares, or with `pegasus` to a Pegasus checkpoint. The number of steps
is not from the paper.
"""

from ml_collections import ConfigDict

from longseq.config import task_config
from longseq.errors import require_choice


def get_config(options: str = "arxiv") -> ConfigDict:
    data_set, _, variant = options.partition(",")
    require_choice("the data set", data_set, ("arxiv", "pubmed", "bigpatent"))
    require_choice("the variant", variant or "roberta", ("roberta", "pegasus"))
    config = task_config(
        "summarization", "bigbird,large" if variant == "pegasus" else "bigbird,base"
    )
    config.model.update(max_length=3072, source_length=0)
    config.task.update(beams=5, length_penalty=0.8, length_offset=5, max_tokens=256)
    config.task.update(early_stop="never", rouge="official")
    config.train.update(steps=300_000, batch_size=128, warmup_steps=10_000, schedule="inverse_sqrt")
    if variant == "pegasus":
        config.train.update(optimizer="adafactor", learning_rate=1e-4, parameter_scaling=True)
        config.train.update(weight_decay=0.0, frozen_params=("*/positions/embedding",))
    else:
        config.task.shared_decoder = True
        config.train.update(learning_rate=1e-5, bias_correction=False)
    config.data.pack_documents = False
    return config
