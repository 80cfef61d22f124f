"""The real Hub client, against a small stand-in for the Hub on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from samebits.errors import StartupError
from samebits.workers.checkpoints.locate import locate

COMMIT = "c" * 40
SMALL = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "model.safetensors.index.json": b'{"weight_map": {"a": "model-1.safetensors"}}',
}
FILES = {**SMALL, "model-1.safetensors": b"1", "consolidated.safetensors": b"2", "pytorch_model.bin": b"3"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _answer(self, path):
        if "/owner/open/" not in path and "/owner/gated/" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if "/revision/" in path:
            model = {"id": "owner/open", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            return 200, {}, json.dumps(model).encode()
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in FILES.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if "/gated/" in path:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        data = FILES[path.rpartition("/")[2]]
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}, data


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield
        server.shutdown()


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_only_the_files_that_are_needed_are_fetched():
    assert names(locate("owner/open", weights=False)) == set(SMALL)
    assert names(locate("owner/open", weights=True)) == {*SMALL, "model-1.safetensors"}


def test_only_a_download_of_weights_shows_progress(monkeypatch):
    shown, fetch = [], huggingface_hub.snapshot_download

    def watched(*args, **kwargs):
        shown.append(not huggingface_hub.utils.are_progress_bars_disabled())
        return fetch(*args, **kwargs)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", watched)
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "HF_HUB_DISABLE_PROGRESS_BARS", None)
    locate("owner/open", weights=True)
    assert shown == [False, True]
    locate("owner/open", weights=True)
    assert shown == [False, True, False]


def test_offline_a_cached_copy_is_used(monkeypatch):
    folder = locate("owner/open", weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("owner/open", weights=True) == folder
    (folder / "tokenizer.json").unlink()
    assert locate("owner/open", weights=True) == folder
    with pytest.raises(StartupError, match=r"owner/other .* could not be downloaded .*HF_HUB_OFFLINE"):
        locate("owner/other", weights=False)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/typo", "Check the spelling"),
        ("owner/gated", "is gated. Ask for access"),
        ("/no/such/folder", "Check the path"),
        ("./nowhere", "Check the path"),
        pytest.param("x" * 300, "Check the path", id="too long"),
    ],
)
def test_a_wrong_name_is_refused(model, message):
    with pytest.raises(StartupError, match=f"{model}.*{message}"):
        locate(model, weights=True)


def test_a_folder_must_hold_a_config(tmp_path):
    with pytest.raises(StartupError, match=r"has no config\.json"):
        locate(str(tmp_path), weights=True)
    (tmp_path / "config.json").write_text("{}")
    assert locate(str(tmp_path), weights=True) == tmp_path
    with pytest.raises(StartupError, match="is a file"):
        locate(str(tmp_path / "config.json"), weights=True)
