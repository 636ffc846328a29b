"""The ConfigDict that every config file starts from."""

from collections.abc import Iterable, Mapping

from ml_collections import ConfigDict, config_dict

from longseq import settings
from longseq.attention import SCHEMES
from longseq.errors import UserError
from longseq.models.config import SIZES, ModelConfig
from longseq.plugins import load_entry_points
from longseq.sharding import MeshConfig
from longseq.tasks import TASKS
from longseq.train.config import DataConfig, TrainConfig


def _create_placeholders(classes: Iterable[type], **fixed_values: object) -> ConfigDict:
    field_types = {
        key: field_type
        for cls in classes
        for key, field_type in settings.get_field_types(cls).items()
    }
    return ConfigDict(
        {key: config_dict.placeholder(field_type) for key, field_type in field_types.items()}
        | fixed_values
    )


def task_config(task: str, options: str = "") -> ConfigDict:
    """Returns a config with every key unset, so that defaults are derived after all overrides.

    Args:
      options: a scheme, a size, or both, as in "bigbird,tiny".
    """
    load_entry_points()
    placeholder = config_dict.placeholder
    attention = _create_placeholders(SCHEMES.values(), scheme=placeholder(str))
    model = _create_placeholders([ModelConfig], size=placeholder(str), attention=attention)
    for option in filter(None, map(str.strip, options.split(","))):
        if option in SCHEMES and attention.scheme is None:
            attention.scheme = option
        elif option in SIZES and model.size is None:
            model.size = option
        else:
            raise UserError(
                f"cannot use {option!r} in --config={task}:{options}. It takes one scheme "
                f"({', '.join(SCHEMES)}) and one size ({', '.join(SIZES)})"
            )
    return _create_placeholders(
        [],
        seed=placeholder(int),
        init_from=placeholder(str),
        task=_create_placeholders(TASKS.values(), name=task),
        model=model,
        data=_create_placeholders([DataConfig]),
        train=_create_placeholders([TrainConfig]),
        mesh=_create_placeholders([MeshConfig]),
    ).lock()


def update_config(config: ConfigDict, flat_values: Mapping[str, object]) -> None:
    """Sets dotted keys. Lists, as JSON stores them, become the tuples that the template expects."""
    config.update_from_flattened_dict(
        {key: tuple(x) if isinstance(x, list) else x for key, x in flat_values.items()}
    )
