"""A model's structure without its variables, which are passed as one flat dict of named arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx, traverse_util
from jaxtyping import PRNGKeyArray

from longseq.sharding import ParamSpec

Variables = dict[str, Any]


class Buffer(nnx.Variable):
    """Updated without gradients and saved with the model, such as centroids."""


class TrainOnlyState(nnx.Variable):
    """Updated without gradients, and stored in checkpoints but not in the saved model."""


def flatten_variables(module: nnx.Module, variable_filter: Any = ...) -> Variables:
    return traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(module, variable_filter)), sep="/")


class AbstractModel:
    """Traces `create_module` without allocating.

    Attributes:
      shapes: each variable's shape and dtype, by name.
      specs: what each variable declares in its NNX metadata, by name.
      trainable: the names of the parameters.
      saved: the names that inference needs.
    """

    def __init__(self, create_module: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._create_module = create_module
        module = nnx.eval_shape(lambda: create_module(nnx.Rngs(0)))
        self._graph, self._state = nnx.split(module)
        self.shapes = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype)
            for name, x in flatten_variables(module).items()
        }
        self.specs = {
            "/".join(map(str, path)): _read_spec(variable)
            for path, variable in nnx.to_flat_state(self._state)
        }
        self.trainable = frozenset(flatten_variables(module, nnx.Param))
        self.saved = frozenset(flatten_variables(module, nnx.Not(TrainOnlyState)))

    def init_variables(self, key: PRNGKeyArray) -> Variables:
        return flatten_variables(self._create_module(nnx.Rngs(key)))

    def bind(self, variables: Mapping[str, Any]) -> Any:
        """Returns the NNX module with these variables."""
        state = jax.tree.map(lambda x: x, self._state)
        nnx.replace_by_pure_dict(state, traverse_util.unflatten_dict(dict(variables), sep="/"))
        return nnx.merge(self._graph, state)


def _read_spec(variable: nnx.Variable) -> ParamSpec:
    metadata = variable.get_metadata()
    return ParamSpec(**{key: metadata[key] for key in ParamSpec._fields if key in metadata})
