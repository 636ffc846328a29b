import errno

import pytest

from longseq.errors import UserError
from longseq.outputs import create_output_directory, create_output_file


def test_output_file_rejects_concurrent_writer(tmp_path):
    output = tmp_path / "predictions.jsonl"
    with create_output_file(str(output)) as temp_path:
        temp_path.write_text("first")
        with (
            pytest.raises(UserError, match="another process is writing"),
            create_output_file(str(output)),
        ):
            pass
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {output: "first"}


def test_output_file_preserves_concurrently_created_file(tmp_path):
    output = tmp_path / "predictions.jsonl"
    with (
        pytest.raises(UserError, match="exists already"),
        create_output_file(str(output)) as temp_path,
    ):
        temp_path.write_text("predictions")
        output.write_text("external content")
    assert output.read_text() == "external content"


@pytest.mark.parametrize("create_output", [create_output_file, create_output_directory])
def test_full_disk_reports_path_and_removes_partial_output(tmp_path, create_output):
    message = f"cannot write {tmp_path / 'out'}: No space left"
    with pytest.raises(UserError, match=message), create_output(str(tmp_path / "out")) as path:
        (path / "part" if path.is_dir() else path).write_text("incomplete")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not list(tmp_path.iterdir())
