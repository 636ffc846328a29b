"""Imports and exports Transformers checkpoints.

To add a model family, subclass `HFArchitecture` in a new module and register it here.
Export selects the first architecture that can represent a model.
"""

from longseq.checkpoint.hf import bart, bert, distilbert, gpt2, llama, longformer, modernbert
from longseq.checkpoint.hf.architecture import HFArchitecture

ARCHITECTURES: dict[str, HFArchitecture] = {
    architecture.model_type: architecture
    for architecture in (
        distilbert.DistilBert(),
        bert.Bert(),
        bert.Roberta(),
        bert.XLMRoberta(),
        bert.BigBird(),
        bart.Bart(),
        bart.Pegasus(),
        bart.BigBirdPegasus(),
        modernbert.ModernBert(),
        longformer.Longformer(),
        longformer.LED(),
        llama.Llama(),
        llama.Qwen2(),
        llama.Qwen3(),
        gpt2.GPT2(),
    )
}
