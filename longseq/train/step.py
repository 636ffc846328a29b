"""The train state and the compiled train step."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, PRNGKeyArray

from longseq import hardware, multihost, sharding
from longseq.kernels.pattern import mask_padding
from longseq.models.abstract_model import Variables, flatten_variables
from longseq.models.encoder import CachedEncoder
from longseq.models.lora import merge_adapters
from longseq.tasks.task import Batch, LossSums
from longseq.train.config import RunConfig
from longseq.train.optimizer import compute_learning_rate, create_optimizer

if TYPE_CHECKING:  # It imports the tokenizers, which the step must run without.
    from longseq.checkpoint.saved_model import SavedModel

_INIT_STREAM, _DROPOUT_STREAM, _DISTILLATION_STREAM = 0, 1, 2**16

_merge_adapters = jax.jit(merge_adapters)


class TrainState(NamedTuple):
    """`teacher` holds the constant weights of `train.distill_from`, which no checkpoint stores."""

    step: Array
    weights: Variables
    optimizer: Any
    teacher: Variables | None = None


class Trainer:
    """Use it under `jax.set_mesh(mesh)`.

    Attributes:
      abstract_state: the shape, dtype and sharding of each array in the state.
      trained_params: the names of the parameters that are not frozen.
      step: jitted `(state, batch) -> (state, metrics)`. Donates `state`.
    """

    def __init__(
        self, config: RunConfig, mesh: Mesh | AbstractMesh, teacher: "SavedModel | None" = None
    ) -> None:
        self._config, self._teacher = config, teacher
        self.abstract_model = config.create_abstract_model(
            config.model.resolve_backend(config.task.causal)
        )
        self.trained_params = config.select_trained_params(self.abstract_model)
        self._optimizer = create_optimizer(config.train, self.abstract_model.specs)
        shapes = jax.eval_shape(self._init_state, {})
        self._shardings = sharding.get_param_shardings(mesh, shapes, self.abstract_model.specs)
        if teacher:
            self._teacher_model = teacher.task.create_abstract_model(teacher.config)
            shapes = shapes._replace(teacher=teacher.weights)
            self._shardings = self._shardings._replace(
                teacher=sharding.get_param_shardings(
                    mesh, teacher.weights, self._teacher_model.specs
                )
            )
        self.abstract_state = jax.tree.map(
            lambda x, leaf_sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=leaf_sharding),
            shapes,
            self._shardings,
        )
        self.step = jax.jit(
            self._run_step,
            in_shardings=(self._shardings, sharding.get_batch_sharding(mesh)),
            out_shardings=(self._shardings, sharding.get_replicated_sharding(mesh)),
            donate_argnums=0,
            compiler_options=hardware.get_compiler_options(),
        )

    def create_initial_state(self, pretrained: Variables) -> TrainState:
        """Variables that `pretrained` lacks are initialized randomly."""
        pretrained = multihost.device_put_global(
            pretrained, {name: self._shardings.weights[name] for name in pretrained}
        )
        shardings = self._shardings._replace(teacher=None)
        return jax.jit(self._init_state, out_shardings=shardings)(pretrained)

    def add_teacher(self, state: TrainState) -> TrainState:
        """Returns `state` with the `teacher` weights, if the run has any."""
        if self._teacher is None:
            return state
        weights = multihost.device_put_global(self._teacher.weights, self._shardings.teacher)
        return state._replace(teacher=weights)

    def get_model_weights(self, state: TrainState) -> Variables:
        """Returns the variables of the task's model, with any adapters merged into them."""
        return _merge_adapters(state.weights) if self._config.train.lora_rank else state.weights

    def _make_key(self, stream: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self._config.seed), stream)

    def _select_params(self, variables: Variables) -> Variables:
        return {name: x for name, x in variables.items() if name in self.trained_params}

    def _init_state(self, pretrained: Variables) -> TrainState:
        variables = self.abstract_model.init_variables(self._make_key(_INIT_STREAM)) | pretrained
        return TrainState(
            jnp.int32(0), variables, self._optimizer.init(self._select_params(variables))
        )

    def _run_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, LossSums]:
        params = self._select_params(state.weights)
        non_params = {name: x for name, x in state.weights.items() if name not in params}
        key = jax.random.fold_in(self._make_key(_DROPOUT_STREAM), state.step)
        gradients, (losses, non_params) = self._compute_gradients(
            params, non_params, state.teacher, batch, key
        )
        updates, optimizer_state = self._optimizer.update(gradients, state.optimizer, params)
        network = self.abstract_model.bind(non_params | optax.tree.add(params, updates))
        network.encoder.update_centroids(state.step + 1)
        metrics = losses | {
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": compute_learning_rate(self._config.train, state.step),
            "tokens": batch["mask"].sum(),
        }
        weights = flatten_variables(network)
        return TrainState(state.step + 1, weights, optimizer_state, state.teacher), metrics

    def _compute_loss_sums(
        self, network: Any, teacher: Variables | None, batch: Batch, key: Array
    ) -> LossSums:
        task, encoder = self._config.task, network.encoder
        if teacher is None:
            return task.compute_loss_sums(network, batch, key)
        encoded = encoder(batch, jax.random.fold_in(key, _DISTILLATION_STREAM))
        network.encoder = CachedEncoder(encoder, batch["ids"], encoded)
        loss_sums = task.compute_loss_sums(network, batch, key)
        network.encoder = encoder
        targets = self._teacher_model.bind(teacher).encoder(batch).hidden_states
        errors = mask_padding(encoded.hidden_states.astype(jnp.float32) - targets, batch["mask"])
        return loss_sums | {"distill_loss": jnp.square(errors).mean(-1).sum()}

    def _compute_gradients(
        self,
        params: Variables,
        non_params: Variables,
        teacher: Variables | None,
        batch: Batch,
        key: Array,
    ) -> tuple[Variables, tuple[LossSums, Variables]]:
        """Also returns the mean losses and the updated `non_params`."""
        task, microbatch_count = self._config.task, self._config.train.accumulation
        loss_weights, coefficients = task.compute_loss_weights(batch), task.loss_coefficients
        if teacher is not None:
            distill_weight = self._config.train.distill_weight
            loss_weights |= {"distill_loss": batch["mask"].sum()}
            coefficients = {name: (1 - distill_weight) * x for name, x in coefficients.items()}
            coefficients |= {"distill_loss": distill_weight}

        def compute_loss(
            params: Variables, non_params: Variables, microbatch: Batch, key: Array
        ) -> Any:
            network = self.abstract_model.bind(params | non_params)
            loss_sums = self._compute_loss_sums(network, teacher, microbatch, key)
            mean_losses = {
                name: loss_sums[name] / jnp.maximum(loss_weights[name], 1) for name in coefficients
            }
            total_loss = sum(x * mean_losses[name] for name, x in coefficients.items() if x)
            return total_loss, (
                mean_losses,
                non_params | flatten_variables(network, nnx.Not(nnx.Param)),
            )

        grad_fn = jax.grad(compute_loss, has_aux=True)
        if microbatch_count == 1:
            return grad_fn(params, non_params, batch, key)

        def accumulate_gradients(carry: Any, inputs: tuple[Batch, Array]) -> tuple[Any, None]:
            sums, non_params = carry
            microbatch = sharding.shard_batch(inputs[0])
            gradients, (mean_losses, non_params) = grad_fn(
                params, non_params, microbatch, inputs[1]
            )
            return (optax.tree.add(sums, (gradients, mean_losses)), non_params), None

        # Microbatches take every n-th example, so each example stays on its device.
        microbatches = jax.tree.map(
            lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch
        )
        zeros = optax.tree.zeros_like(params), dict.fromkeys(coefficients, jnp.float32(0))
        inputs = microbatches, jax.random.split(key, microbatch_count)
        (gradients, losses), non_params = jax.lax.scan(
            accumulate_gradients, (zeros, non_params), inputs
        )[0]
        return gradients, (losses, non_params)
