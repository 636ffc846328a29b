import math

import jax
import jax.extend
import pytest

from longseq.attention import Dense
from longseq.cli.config_flag import read_run_config
from longseq.hardware import Topology
from longseq.planning.plan import create_abstract_mesh, make_abstract_batch
from longseq.tasks import MaskedLM, Summarization
from longseq.train.step import Trainer
from tests.commands import read_run_metrics, run_cli, run_cli_expect_error
from tests.models.small import make_small_config
from tests.sharding.steps import make_batch, make_run_config

LONG_CONTEXT_SETTINGS = (
    "model.max_length=262144 train.batch_size=64 mesh.sequence=4 mesh.fsdp=16 model.dtype=bfloat16"
)
RECIPES = {
    "bigbird_pretraining:large": "mesh.fsdp=16 mesh.tensor=2",
    "bigbird_summarization:pubmed,pegasus": "mesh.fsdp=16 mesh.sequence=2",
    "cluster_former_qa": "mesh.fsdp=32 mesh.sequence=4 mesh.tensor=2",
    "mlm:bigbird,base": LONG_CONTEXT_SETTINGS,
}
SLOW_RECIPES = {
    "etc_pretraining:large": "mesh.fsdp=16",
    "combiner_wiki40b": "mesh.fsdp=16 mesh.tensor=2",
    "mlm:combiner,base": LONG_CONTEXT_SETTINGS,
    "mlm:cluster_former,base": LONG_CONTEXT_SETTINGS,
}


def make_override_flags(settings):
    return [f"--config.{setting}" for setting in settings.split()]


@pytest.mark.parametrize(
    "name", [*RECIPES, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_RECIPES)]
)
@pytest.mark.pods
def test_recipe_lowers_for_tpu_pod(name):
    config, _ = read_run_config(
        name, make_override_flags((RECIPES | SLOW_RECIPES)[name]), "bfloat16"
    )
    mesh = create_abstract_mesh(config, Topology.from_name("v5p-512"))
    with jax.sharding.use_abstract_mesh(mesh):
        trainer, batch = Trainer(config, mesh), make_abstract_batch(config, mesh)
        program = trainer.step.trace(trainer.abstract_state, batch).lower(
            lowering_platforms=("tpu",)
        )
    assert "mhlo.num_partitions = 256" in program.as_text()


def test_plan_report_for_base_model():
    def run_plan(topology, settings):
        return run_cli(
            "plan",
            "--config=mlm:bigbird,base",
            f"--topology={topology}",
            *make_override_flags(settings),
        )

    pod_report = run_plan("v5p-512", LONG_CONTEXT_SETTINGS)
    params_per_layer = 12 * 768**2 + 13 * 768
    assert pod_report["parameters"] == 12 * params_per_layer + 32768 * 769 + 768**2 + 5 * 768
    assert (pod_report["devices"], pod_report["mesh"]["data"], pod_report["fits"]) == (256, 4, True)
    # The activations need a quarter of a v5p's 95 GB, but over half of a v4's 32 GB.
    assert (pod_report["remat"], run_plan("v4-512", LONG_CONTEXT_SETTINGS)["remat"]) == (
        False,
        True,
    )
    assert pod_report["memory_per_device"]["optimizer"] == pytest.approx(
        8 * pod_report["parameters"] / 16, rel=0.02
    )
    single_device_report = run_plan("v5e-1", "model.max_length=262144 train.batch_size=1")
    assert (
        single_device_report["fits"],
        single_device_report["bytes_sent_per_device"]["total"],
    ) == (False, 0)


@pytest.mark.parametrize(
    ("name", "message"), [("v9-8", "must be one of v4"), ("v4-7", "multiple of 2")]
)
def test_plan_rejects_invalid_topology(name, message):
    assert message in run_cli_expect_error("plan", "--config=mlm", f"--topology={name}")


def count_matmul_flops(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            contracted_sizes = (
                equation.invars[0].aval.shape[x] for x in equation.params["dimension_numbers"][0][0]
            )
            total += 2 * equation.outvars[0].aval.size * math.prod(contracted_sizes)
        for inner_jaxpr in jax.extend.core.jaxprs_in_params(equation.params):
            total += equation.params.get("length", 1) * count_matmul_flops(inner_jaxpr)
    return total


@pytest.mark.parametrize("task", [MaskedLM(), Summarization(max_tokens=8)], ids=lambda x: x.name)
def test_flops_estimate_matches_traced_matmuls(task):
    model = make_small_config(attention=Dense(), backend="reference", width=64, vocab_size=300)
    abstract_model, batch = (
        task.create_abstract_model(model),
        make_batch(make_run_config(task, model)),
    )
    trace_forward = jax.make_jaxpr(
        lambda x: task.compute_loss_sums(abstract_model.bind(x), batch, jax.random.key(0))
    )
    traced_flops = count_matmul_flops(trace_forward(abstract_model.shapes).jaxpr)
    assert task.estimate_training_flops(model, batch) == pytest.approx(3 * traced_flops, rel=0.02)


def test_train_logs_mfu(trained):
    assert all(0 < record["mfu"] < 1 for record in read_run_metrics(trained))
