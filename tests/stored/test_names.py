"""Names that version 1 files depend on, as listed by commit 23b3fad. Never edit the lists."""

import jax

from longseq import settings
from longseq.cli.config_flag import read_run_config
from longseq.config import task_config
from longseq.train.step import Trainer
from tests.stored.test_formats import STORED

CONFIG_KEYS = """
    data.answers_field data.context_field data.document_field data.eval data.id_field
    data.label_field data.query_field data.question_field data.references_field data.summary_field
    data.text_field data.tokenizer data.train init_from mesh.data mesh.fsdp mesh.sequence
    mesh.tensor model.activation model.attention.bank_size model.attention.block_size
    model.attention.cluster_layers model.attention.clusters model.attention.global_blocks
    model.attention.global_tokens model.attention.hard_mask model.attention.max_distance
    model.attention.pattern model.attention.plan model.attention.plan_length model.attention.radius
    model.attention.random_blocks model.attention.refresh_every model.attention.routing
    model.attention.scheme model.attention.seed model.attention.span model.attention.stride
    model.attention.summaries model.attention.window model.attention.window_blocks model.backend
    model.dropout model.dtype model.max_length model.mlp_width model.norm model.norm_epsilon
    model.num_heads model.num_layers model.positions model.remat model.scale_embeddings
    model.scan_layers model.segments model.size model.source_length model.vocab_size model.width
    seed task.answer_tokens task.answerless_passages task.beams task.cpc_weight task.decoder_layers
    task.decoder_length task.early_stop task.first_id task.force_end task.head_activation
    task.head_mlp task.label_smoothing task.labels task.length_offset task.length_penalty
    task.mask_rate task.max_tokens task.min_tokens task.multi_label task.name
    task.no_answer_threshold task.no_repeat_ngram task.overlap task.question_tokens task.rouge
    task.sampling_seed task.shared_decoder task.start_id task.temperature task.top_k task.top_p
    train.accumulation train.batch_size train.beta1 train.beta2 train.checkpoint_every
    train.clip_norm train.epsilon train.eval_every train.keep_checkpoints train.learning_rate
    train.log_every train.optimizer train.schedule train.steps train.warmup_steps train.weight_decay
"""
SUMMARIZATION_PARAM_NAMES = """
    decoder/cross_layers/key/bias decoder/cross_layers/key/kernel decoder/cross_layers/norm/bias
    decoder/cross_layers/norm/scale decoder/cross_layers/output/bias
    decoder/cross_layers/output/kernel decoder/cross_layers/query/bias
    decoder/cross_layers/query/kernel decoder/cross_layers/value/bias
    decoder/cross_layers/value/kernel encoder/embeddings/tokens/embedding
    encoder/layers/attention/key/bias encoder/layers/attention/key/kernel
    encoder/layers/attention/output/bias encoder/layers/attention/output/kernel
    encoder/layers/attention/query/bias encoder/layers/attention/query/kernel
    encoder/layers/attention/value/bias encoder/layers/attention/value/kernel
    encoder/layers/attention_norm/bias encoder/layers/attention_norm/scale
    encoder/layers/contract/bias encoder/layers/contract/kernel encoder/layers/expand/bias
    encoder/layers/expand/kernel encoder/layers/mlp_norm/bias encoder/layers/mlp_norm/scale
    encoder/norm/bias encoder/norm/scale token_head/bias token_head/norm/bias token_head/norm/scale
    token_head/transform/bias token_head/transform/kernel
"""


def format_leaf_path(path):
    """Omits the indices into `optax.chain`, which do not affect the stored leaf list."""
    entries = [entry for entry in path if not isinstance(entry, jax.tree_util.SequenceKey)]
    return jax.tree_util.keystr(entries, simple=True, separator="/")


def test_version_1_config_keys_exist():
    keys = settings.flatten_dict(task_config("mlm").to_dict())
    assert set(CONFIG_KEYS.split()) <= set(keys)


def test_optimizer_leaf_order_matches_version_1():
    """Checkpoints store these leaves by position, so a reordering can swap moments silently."""
    config, _ = read_run_config(str(STORED / "summarization_run/config.json"), [])
    mesh = config.build_mesh()
    with jax.set_mesh(mesh):
        optimizer_state = Trainer(config, mesh).abstract_state.optimizer
    leaf_names = [format_leaf_path(path) for path, _ in jax.tree.leaves_with_path(optimizer_state)]
    param_names = SUMMARIZATION_PARAM_NAMES.split()
    moment_names = [f"{moment}/{name}" for moment in ("mu", "nu") for name in param_names]
    assert leaf_names == ["count", *moment_names, "count"]
