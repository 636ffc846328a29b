import pytest

from longseq.attention import SCHEMES
from longseq.cli.config_flag import apply_overrides, split_overrides
from longseq.config.files import list_builtin_configs, read_config
from longseq.config.resolve import resolve
from longseq.errors import UserError
from longseq.models.config import SIZES


def resolve_config(reference, *flags):
    overrides, other_args = split_overrides(["--config.data.train=data", *flags])
    assert not other_args
    return resolve(apply_overrides(read_config(reference), overrides))


@pytest.mark.parametrize("name", list_builtin_configs())
def test_builtin_config_builds_model(name):
    is_classification = read_config(name).task.name == "classification"
    config = resolve_config(name, *["--config.task.labels=('a', 'b')"] * is_classification)
    assert config.task.create_abstract_model(config.model).trainable


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_config_accepts_scheme_and_size(scheme, size):
    model = resolve_config(f"mlm:{scheme},{size}").model
    assert (model.attention.name, model.width) == (scheme, SIZES[size]["width"])


def test_derived_defaults_follow_overrides():
    flags = "--config.train.steps", "200", "--config.model.width=256", "--config.model.remat=false"
    config = resolve_config("mlm:tiny", *flags)
    assert (config.train.warmup_steps, config.train.learning_rate) == (20, 0.001)
    assert config.model.remat is False


def test_config_file_accepts_partial_config(tmp_path):
    (tmp_path / "custom.py").write_text(
        "from ml_collections import ConfigDict\n"
        "def get_config(steps):\n"
        "    return ConfigDict({'model': {'size': 'tiny'}, 'train': {'steps': int(steps)}})\n"
    )
    config = resolve_config(f"{tmp_path / 'custom.py'}:7", "--config.seed=3")
    assert (config.train.steps, config.seed, config.model.width) == (7, 3, 128)


def test_config_file_error_reports_line_number(tmp_path):
    (tmp_path / "custom.py").write_text(
        "from longseq.config import task_config\n"
        "def get_config():\n"
        "    task_config('mlm').train.stpes = 3\n"
    )
    with pytest.raises(UserError, match=r"custom\.py:3: .*stpes"):
        resolve_config(str(tmp_path / "custom.py"))


def test_resolve_unsets_none_and_makes_globs_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").touch()
    config = resolve_config(
        "bigbird_pretraining", "--config.model.norm=None", "--config.data.eval=*.txt"
    )
    assert (config.model.norm, config.data.eval) == ("pre", f"{tmp_path}/*.txt")
