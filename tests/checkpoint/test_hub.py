"""Checkpoint distinguishes missing files from Hub errors. The Hub is a loopback mock."""

import functools
import http.server
import threading

import huggingface_hub
import pytest

from longseq.checkpoint.hf.files import Checkpoint
from longseq.errors import UserError

ENTRY_NOT_FOUND = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40}


@pytest.fixture
def requested_paths():
    return []


@pytest.fixture
def read_generation_config(monkeypatch, tmp_path, requested_paths):
    """Reads generation_config.json from a mock Hub that returns `status` and `headers`."""
    response = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_response(response[0])
            for header in response[1].items():
                self.send_header(*header)
            self.end_headers()

    def read_json(status, headers, name="owner/model"):
        response[:] = status, headers
        return Checkpoint(name).read_json("generation_config.json")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client's retries back off.
        yield read_json
        server.shutdown()


@pytest.mark.parametrize("status", [403, 503])
def test_hub_error_is_not_treated_as_missing_file(read_generation_config, status):
    with pytest.raises(UserError, match=str(status)):
        read_generation_config(status, {})


def test_server_error_is_retried(read_generation_config, requested_paths):
    with pytest.raises(UserError, match="cannot download"):
        read_generation_config(503, {})
    assert len(requested_paths) > 2


def test_local_directory_does_not_shadow_hub_owner(
    read_generation_config, requested_paths, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    read_generation_config(*ENTRY_NOT_FOUND, "owner/model@v2")
    with pytest.raises(UserError, match="is not a directory"):
        read_generation_config(*ENTRY_NOT_FOUND, "./owner/model")
    assert requested_paths == ["/owner/model/resolve/v2/generation_config.json"]


def test_404_without_error_code_means_missing_file(read_generation_config):
    assert read_generation_config(404, {}) == {}


def test_offline_missing_file_requires_cached_404(read_generation_config, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match="offline"):
            read_generation_config(*ENTRY_NOT_FOUND)
    assert read_generation_config(*ENTRY_NOT_FOUND) == {}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert read_generation_config(*ENTRY_NOT_FOUND) == {}
