"""Train and predict steps compile for GPUs that are not attached: `make test-compile`."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from benchmarks import roofline
from longseq import sharding
from longseq.attention import ETC, BigBird, ClusterFormer, Combiner, Dense, SlidingWindow
from longseq.attention.combiner import PLANS
from longseq.data.tokenizers.base import ByteTokenizer
from longseq.hardware import Topology
from longseq.inference import Evaluator
from longseq.kernels import Pattern, dense
from longseq.models.config import ModelConfig
from longseq.planning import compile_only, plan
from longseq.tasks import TASKS, CausalLM, Classification, Embedding, MaskedLM, Summarization
from longseq.tasks.generating import GenerateFn, GeneratingTask
from longseq.train.config import DataConfig
from tests.commands import start_cli
from tests.kernels.checks import add_gradient_outputs
from tests.sharding.steps import make_run_config

pytestmark = pytest.mark.compile

SCHEMES = {
    "dense": {"attention": Dense()},
    "bigbird": {"attention": BigBird()},
    "combiner": {"attention": Combiner()},
    "cluster_former": {"attention": ClusterFormer(cluster_layers=(1,))},
    "etc": {"attention": ETC(), "positions": "none"},
    "lengthened": {"source_length": 257, "norm": "post", "positions": "learned"},
}
ALL_TASKS = [
    MaskedLM(),
    CausalLM(max_tokens=5),
    TASKS["qa"](),
    Summarization(max_tokens=33),
    Classification(labels=("a", "b")),
    Embedding(),
]


def make_config(task, settings, length, batch_size=4, **axes):
    model = ModelConfig(2, 256, 4, 512, length, dropout=0.1, dtype="bfloat16", **settings)
    return make_run_config(task, model, batch_size, **axes)


def compile_prediction(config):
    mesh = plan.create_compile_only_mesh(config, Topology.from_name("h100-1"))
    config = dataclasses.replace(config, data=DataConfig(pack_documents=False))
    task, batch, compute = config.task, plan.make_abstract_batch(config, mesh), None
    if isinstance(task, GeneratingTask):
        compute, per_example = GenerateFn(task, ByteTokenizer().sep_id), batch["ids"].shape[:1]
        batch["start_id"] = batch["ids"].update(shape=per_example)
        batch["seed"] = batch["start_id"].update(dtype=np.dtype(np.uint32))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        predict = Evaluator(task, config.model, mesh)._jitted_predict
        abstract_model = task.create_abstract_model(config.model)
    shapes = abstract_model.shapes
    shardings = sharding.get_param_shardings(mesh, shapes, abstract_model.specs)
    variables = {name: x.update(sharding=shardings[name]) for name, x in shapes.items()}
    return plan.compile_for_mesh(predict, mesh, variables, batch, compute)


def assert_uses_fused_attention(compiled):
    assert re.search("attention_Forward|__cudnn.fmha", compiled.as_text())


def test_task_list_matches_registry():
    assert {task.name for task in ALL_TASKS} == set(TASKS)


@pytest.mark.parametrize("length", [1023, pytest.param(1024, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("task", "scheme"),
    [
        pytest.param(
            task,
            scheme,
            id=f"{task.name}-{scheme}",
            # Its encoder is classification's.
            marks=[pytest.mark.slow] * (task.name == "embedding" and scheme != "lengthened"),
        )
        for task in ALL_TASKS
        for scheme in SCHEMES
        if not (task.causal and scheme == "etc")
    ],
)
def test_train_and_predict_steps_compile_for_one_h100(task, scheme, length):
    config = make_config(task, SCHEMES[scheme], length)
    assert_uses_fused_attention(plan.compile_step(config, Topology.from_name("h100-1")))
    assert_uses_fused_attention(compile_prediction(config))


@pytest.mark.parametrize(
    "axes", [{"fsdp": 8}, {"fsdp": 2, "sequence": 2, "tensor": 2}], ids=["fsdp", "all axes"]
)
@pytest.mark.parametrize(
    ("task", "scheme"),
    [
        pytest.param(
            task,
            scheme,
            id=f"{task.name}-{scheme}",
            marks=[] if task.name == "mlm" or scheme == "bigbird" else pytest.mark.slow,
        )
        for task in ALL_TASKS
        for scheme in SCHEMES
        if not (task.causal and scheme == "etc")
    ],
)
def test_train_step_compiles_for_eight_h100s(task, scheme, axes):
    config = make_config(task, SCHEMES[scheme], 1024, 8, **axes)
    compiled = plan.compile_step(config, Topology.from_name("h100-8"))
    assert_uses_fused_attention(compiled)
    assert "normalize_backward" in compiled.as_text()


LLAMA = {
    "num_kv_heads": 2,
    "gated_mlp": True,
    "norm_type": "rms",
    "activation": "silu",
    "biases": (),
}
POST_NORM = {"norm": "post", "positions": "learned"}
LONGFORMER = POST_NORM | {"attention": SlidingWindow(global_projections=True)}
DECODER_TASK = CausalLM(max_tokens=5, head_transform=False)
FAMILIES = {
    "modernbert": (
        Classification(labels=("a", "b"), head_norm=True, pooling="mean"),
        {"layer_attention": (None, SlidingWindow(64)), "embedding_norm": True, "gated_mlp": True},
    ),
    "distilbert": (MaskedLM(), POST_NORM),
    "longformer": (TASKS["qa"](), LONGFORMER),
    "led": (Summarization(max_tokens=33), LONGFORMER),
    "gpt2": (DECODER_TASK, {"positions": "learned", "activation": "gelu_tanh"}),
    "llama": (DECODER_TASK, LLAMA),
    "qwen2": (DECODER_TASK, LLAMA | {"layer_attention": (None, SlidingWindow(255))}),
    "qwen3": (DECODER_TASK, LLAMA | {"head_width": 128, "qk_norm": True, "tie_embeddings": False}),
}


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *((family, None) for family in ("modernbert", "longformer")),
        ("modernbert", BigBird(16, 4, 9, 0, trailing_blocks=1, content_blocks=46)),
        ("qwen3", BigBird(content_blocks=2)),
        *(
            pytest.param(family, None, marks=pytest.mark.slow)
            for family in ("distilbert", "led", "gpt2", "llama", "qwen2")
        ),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_imported_families_compile_for_one_h100(family, scheme):
    task, settings = FAMILIES[family]
    settings = {"attention": Dense()} | settings | ({"attention": scheme} if scheme else {})
    config = make_config(task, settings, 1024)
    compiled = plan.compile_step(config, Topology.from_name("h100-1"))
    assert_uses_fused_attention(compiled)
    assert "normalize_backward" in compiled.as_text()
    assert_uses_fused_attention(compile_prediction(config))


@pytest.mark.slow
@pytest.mark.parametrize("task", ALL_TASKS[:2], ids=lambda task: task.name)
@pytest.mark.parametrize("name", list(PLANS)[1:])
def test_every_combiner_plan_compiles(task, name):
    config = make_config(task, {"attention": Combiner(name)}, 1023)
    assert plan.compile_step(config, Topology.from_name("h100-1")).as_text()


@pytest.mark.parametrize(("query_count", "key_count"), [(257, 257), (33, 1024), (32, 1023)])
def test_cudnn_backward_lowers_at_odd_lengths(query_count, key_count):
    mesh = Mesh(compile_only.create_devices(Topology.from_name("h100-2")), "data")
    q, k = (
        jax.ShapeDtypeStruct(
            (2, n, 4, 64), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P("data"))
        )
        for n in (query_count, key_count)
    )

    def attend(q, k, v):
        return dense.attend_dense(dense.attend_cudnn, q, k, v, Pattern())

    sharded = jax.shard_map(attend, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert "Backward" in jax.jit(add_gradient_outputs(sharded)).lower(q, k, k, q).as_text()


def test_remat_policies_save_memory_in_order():
    config = make_config(MaskedLM(), {}, 4096)

    def get_temp_bytes(policy):
        model = dataclasses.replace(config.model, num_layers=6, remat_policy=policy)
        compiled = plan.compile_step(
            dataclasses.replace(config, model=model), Topology.from_name("h100")
        )
        return compiled.memory_analysis().temp_size_in_bytes

    none, mlp, full = map(get_temp_bytes, (None, "mlp", "full"))
    assert full < 0.8 * mlp < 0.64 * none


# Mosaic targets the first architecture that a process compiles for, so use one process per case.
@pytest.mark.parametrize("scheme", ["bigbird", "etc"])
@pytest.mark.parametrize(
    ("device_name", "target"), [("h100", "90a"), ("a100", "80"), ("b200", "100a")]
)
def test_plan_compiles_default_settings_without_register_spills(
    device_name, target, scheme, tmp_path
):
    arguments = (
        f"--config=mlm:{scheme},base",
        "--config.model.num_layers=1",
        f"--topology={device_name}",
    )
    process = start_cli(
        *("plan", *arguments, "--compile", f"--hlo_output={tmp_path / 'step.hlo'}"),
        MOSAIC_GPU_DUMP_PTXAS="1",
    )
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    report = json.loads(next(x for x in stdout.splitlines() if x.startswith("{")))
    assert (report["dtype"], report["backend"], report["fits"]) == ("bfloat16", "gpu", True)
    # The arguments are the parameters and Adam's two moments in float32, and the batch.
    argument_bytes = report["compiled_memory_per_device"]["arguments"]
    assert argument_bytes == pytest.approx(12 * report["parameters"], rel=0.01)
    assert set(re.findall(r"for 'sm_(\w+)'", stdout + stderr)) == {target}
    assert set(re.findall(r"(\d+) bytes spill", stdout + stderr)) == {"0"}

    # All but attention's FLOPs are in cuBLAS matmuls, which the roofline runs at 700 TFLOP/s.
    kernels = roofline.estimate_kernels(roofline.parse_module((tmp_path / "step.hlo").read_text()))
    matmul_seconds = sum(x.seconds for x in kernels if x.category == "matmul")
    assert matmul_seconds == pytest.approx(report["flops_per_step"] / 700e12, rel=0.2)
