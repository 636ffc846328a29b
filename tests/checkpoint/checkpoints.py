"""Small random Transformers checkpoints, and their logits in Transformers and longseq."""

import jax
import numpy as np
import tokenizers
import torch
import transformers

from longseq.tasks import MaskedLM

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
HEADS = "ForMaskedLM", "ForQuestionAnswering", "ForSequenceClassification"


def save_random_checkpoint(directory, family, head, **overrides):
    """Returns the PyTorch model, in train mode, in which BigBird uses its random blocks."""
    special_tokens = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
    if "Roberta" in family:
        special_tokens = ["<s>", "<pad>", "</s>", "<mask>", "<unk>"]
    vocabulary = {
        token: i for i, token in enumerate([*special_tokens, *"abcdefghijklmnopqrstuvwxyz"])
    }
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [], unk_token=special_tokens[-1])
    )
    tokenizer.add_special_tokens(special_tokens)
    if "Roberta" in family:
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    hf_config = SIZES | NO_DROPOUT | {"vocab_size": 70, "max_position_embeddings": 66} | overrides
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(
        getattr(transformers, f"{family}Config")(**hf_config)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    return model.train()


def compute_hf_logits(model, ids, segments):
    # BigBird's QA class would mask the question's logits and derive token types from it.
    extra_inputs = (
        {"question_lengths": torch.zeros(1, 1)} if "BigBirdForQuestion" in str(type(model)) else {}
    )
    with torch.no_grad():
        outputs = model(
            torch.tensor(ids)[None], token_type_ids=torch.tensor(segments)[None], **extra_inputs
        )
    if hasattr(outputs, "start_logits"):
        return np.stack([outputs.start_logits[0], outputs.end_logits[0]])
    return outputs.logits[0].numpy()


def compute_longseq_logits(model, ids, segments):
    """`model` has a task, a config and weights. Pads the input, to test the mask too."""
    arrays = {"ids": ids, "segments": segments, "mask": np.ones(len(ids), bool), "unit": 0 * ids}
    padding = min(3, model.config.max_length - len(ids))
    batch = {name: np.pad(x, (0, padding))[None] for name, x in arrays.items()}

    @jax.jit
    def compute_logits(weights):
        module = model.task.create_abstract_model(model.config).bind(weights)
        if isinstance(model.task, MaskedLM):
            return module.compute_logits(module.encoder(batch).hidden_states[0, : len(ids)])
        outputs = module(batch, None)
        if isinstance(outputs, dict):
            return jax.numpy.stack([outputs["start"][0], outputs["end"][0]])[:, : len(ids)]
        return outputs[0]

    return np.asarray(compute_logits(model.weights))
