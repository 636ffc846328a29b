import dataclasses

import pytest

from longseq.sharding.mesh import create_device_mesh
from tests.commands import make_train_command, run_cli_expect_error


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"mesh.data": 3},
            "mesh.data is 3, but must divide the 8 device(s). Valid values: 1, 2, 4, 8",
        ),
        (
            {"mesh.fsdp": 8, "mesh.tensor": 2},
            "the 4 of 8 device(s) remaining after later axes. Valid values: 1, 2, 4",
        ),
        ({"mesh.tensor": 4}, "and the 2 head(s). Valid values: 1, 2"),
        ({"mesh.tensor": 2, "mesh.sequence": 2}, "the 1 head(s) per mesh.tensor shard"),
        ({"mesh.sequence": 2, "model.max_length": 63}, "model.max_length, 63. Valid values: 1"),
        ({"mesh.data": 4, "train.batch_size": 6}, "4 x 1 x 1. Nearest valid values: 4, 8"),
    ],
)
def test_indivisible_mesh_error_lists_valid_sizes(corpus, tmp_path, overrides, message):
    assert message in run_cli_expect_error(*make_train_command(corpus, tmp_path / "run", overrides))
    assert not (tmp_path / "run").exists()


@dataclasses.dataclass(frozen=True)
class FakeDevice:
    id: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "a GPU"


@pytest.mark.parametrize(
    ("shape", "devices_per_slice"), [((4, 2, 2, 1), 4), ((2, 4, 1, 2), 4), ((1, 1, 8, 2), 4)]
)
def test_only_leading_axes_span_slices(shape, devices_per_slice):
    devices = [FakeDevice(index, index % 4) for index in range(16)]
    device_mesh = create_device_mesh(shape, devices)
    assert (device_mesh.shape, set(device_mesh.flat)) == (shape, set(devices))
    assert [
        len({x.slice_index for x in row}) for row in device_mesh.reshape(-1, devices_per_slice)
    ] == [1] * 4
