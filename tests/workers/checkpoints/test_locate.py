"""The real Hub client, against a small stand-in for the Hub on loopback."""

import hashlib
import json
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants

from samebits.errors import StartupError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.config import EngineConfig
from samebits.workers.models import description
from samebits.workers.progress import progress
from tests.support.checkpoints import tiny_checkpoint

COMMIT, TAGGED = "c" * 40, "d" * 40
REVISIONS = {"main": COMMIT, "v1": TAGGED, COMMIT: COMMIT, TAGGED: TAGGED}
SMALL = {
    "config.json": b"{}",
    "adapter_config.json": b"a",
    "added_tokens.json": b"b",
    "additional_chat_templates/tool_use.jinja": b"c",
    "merges.txt": b"d",
    "vocab.json": b"e",
    "tokenizer.json": b"{ }",
    "model.safetensors.index.json": b'{"weight_map": {"a": "model-1.safetensors"}}',
}
FILES = {**SMALL, "model-1.safetensors": b"1", "consolidated.safetensors": b"2", "pytorch_model.bin": b"3"}


class Hub(BaseHTTPRequestHandler):
    listed = None  # a commit that it names in place of the one that it has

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
        revision, _, name = re.split("/(?:revision|tree|resolve)/", path)[1].partition("/")
        if (commit := REVISIONS.get(revision)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if "/revision/" in path:
            siblings = [{"rfilename": name} for name in FILES]
            model = {"id": "owner/open", "sha": self.listed or commit, "siblings": siblings}
            return 200, {}, json.dumps(model).encode()
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in FILES.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if "/gated/" in path:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if (data := FILES.get(unquote(name))) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data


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
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_the_files_that_are_needed_are_fetched():
    assert names(locate("owner/open", weights=False)) == set(SMALL)
    assert names(locate("owner/open", weights=True)) == {*SMALL, "model-1.safetensors"}


def test_a_mirror_that_lists_a_newer_commit_gives_the_one_that_it_has(monkeypatch):
    monkeypatch.setattr(Hub, "listed", "e" * 40)
    assert locate("owner/open", weights=True).name == COMMIT


def test_an_adapter_needs_no_config(monkeypatch):
    monkeypatch.delitem(FILES, "config.json")
    monkeypatch.setitem(FILES, "adapter_model.safetensors", b"4")
    assert "adapter_model.safetensors" in names(locate("owner/open", weights=False))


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


def test_a_download_counts_as_progress_without_a_bar():
    locate("owner/open", weights=False)
    before = progress.advances
    locate("owner/open", weights=True)
    assert progress.stage == "Downloading the weights." and progress.advances > before + 2


def test_a_revision_and_a_download_dir_are_followed_also_offline(tmp_path, monkeypatch):
    where = {"revision": "v1", "download_dir": str(tmp_path / "models")}
    folder = locate("owner/open", weights=True, **where)
    assert (folder.name, folder.is_relative_to(tmp_path / "models")) == (TAGGED, True)
    assert locate("owner/open", weights=False).name == COMMIT
    with pytest.raises(StartupError, match="no branch, tag or commit 'v2'"):
        locate("owner/open", weights=False, revision="v2")
    with pytest.raises(StartupError, match="is a folder, and --revision"):
        locate(str(folder), weights=False, revision="v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder / "tokenizer.json").unlink()
    assert locate("owner/open", weights=True, **where) == folder


@pytest.mark.parametrize("has_config", [True, False])
def test_a_node_without_the_weights_downloads_the_fronts_commit(tmp_path, monkeypatch, has_config):
    monkeypatch.setattr(description, "read_spec", lambda *_: None)
    monkeypatch.delitem(FILES, "adapter_config.json")
    monkeypatch.chdir(tmp_path)
    described = description.describe_model(EngineConfig(model="owner/open", download_dir="models"))
    monkeypatch.setitem(REVISIONS, "main", TAGGED)  # the branch moves on
    monkeypatch.chdir(tmp_path.parent)
    if not has_config:
        shutil.rmtree(tmp_path / "models")
    folder = described.locate_weights()
    assert (folder, folder.name) == (described.folder, COMMIT)
    assert "model-1.safetensors" in names(folder)


def test_a_node_without_an_adapter_downloads_the_fronts_commit(tmp_path, monkeypatch):
    base = tiny_checkpoint("qwen3")
    for name in list(FILES):
        monkeypatch.delitem(FILES, name)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base)}
    monkeypatch.setitem(FILES, "adapter_config.json", json.dumps(config).encode())
    monkeypatch.setitem(FILES, "adapter_model.safetensors", b"4")
    described = description.describe_model(EngineConfig(model="owner/open"))
    assert (described.folder, described.commit) == (base, COMMIT)
    monkeypatch.setitem(REVISIONS, "main", TAGGED)
    shutil.rmtree(tmp_path / "cache")
    folder = described.adapter.with_adapter()
    assert (folder.name, (folder / "adapter_model.safetensors").read_bytes()) == (COMMIT, b"4")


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
