"""`run-batch` on files of every kind, with a stand-in for the model."""

import asyncio
import gzip
import json
import os
import subprocess
import sys
import threading

import pytest

from samebits import SamebitsError
from samebits.cluster.options.combined import from_keywords
from samebits.deploy.batch import json_lines, requests
from samebits.deploy.batch.command import settings_of
from samebits.deploy.batch.job import open_job
from samebits.deploy.cli.commands import main
from tests.support.server import REPOSITORY

PROMPTS = ["Zoë", "水 👩‍🎨", "one\u2028line\x85", "slow"]


def entry(custom_id, prompt="x", **fields):
    body = {"prompt": prompt, **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def lines_of(*entries):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in entries)


ENTRIES = [entry(f"id-{prompt}", prompt) for prompt in reversed(PROMPTS)]
TEXT = lines_of(*ENTRIES)


class Batch:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"

    def run(self, content=None, fingerprint="fp", settings=None, at_once=3):
        if content is not None:
            self.source.write_bytes(content if isinstance(content, bytes) else content.encode())
        self.asked = []
        with open_job(self.source, self.target, settings or {}) as job:
            asyncio.run(job.run(self.respond, fingerprint, at_once))
            job.finish()
        return [json.loads(line) for line in self.target.read_text("utf-8").splitlines()]

    async def respond(self, url, body):
        self.asked.append(body["prompt"])
        await asyncio.sleep(0.002 * (body["prompt"] == "slow"))
        if status := body.get("status"):
            return status, {"error": {"message": "No.", "type": "invalid_request_error", "code": None}}
        return 200, body

    def refuses(self, cause, *arguments, **keywords):
        before = self.target.read_bytes() if self.target.exists() else None
        with pytest.raises(SamebitsError, match=cause):
            self.run(*arguments, **keywords)
        assert (self.target.read_bytes() if self.target.exists() else None) == before


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


SAVED = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "cr": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n" + TEXT.replace("\n", " \n\t\n") + "\x1a").encode(),
    "no last newline": TEXT.rstrip("\n").encode(),
    "joined files": b"".join(lines_of(each).encode("utf-8-sig") for each in ENTRIES),
    "escaped and sorted": "\n".join(json.dumps(each, sort_keys=True) for each in ENTRIES).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(batch, form):
    records = batch.run(SAVED[form])
    assert [(each["custom_id"], each["response"]["body"]["prompt"]) for each in records] == [
        (each["custom_id"], each["body"]["prompt"]) for each in ENTRIES
    ]
    assert "水 👩‍🎨".encode() in batch.target.read_bytes()
    assert batch.run(TEXT) == records and not batch.asked


def test_the_input_may_be_a_pipe(batch):
    os.mkfifo(batch.source)
    threading.Thread(target=batch.source.write_bytes, args=[SAVED["powershell"]]).start()
    assert len(batch.run()) == len(ENTRIES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(ENTRIES, indent=2), "JSON array"),
        (json.dumps(ENTRIES), "JSON array"),
        ("[" + ",\n".join(map(json.dumps, ENTRIES)) + "]", "JSON array"),
        (json.dumps(ENTRIES[0], indent=2), "pretty-printed"),
        (gzip.compress(TEXT.encode(), mtime=0), "gzip"),
        (TEXT.encode("utf-16")[:-1], "damaged"),
        ("\n\n", "no request"),
        (None, "Cannot read"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_of_another_kind_is_refused_whole(batch, content, cause):
    batch.refuses(cause, content)


BAD_LINES = {
    "not JSON": b'{"custom_id": "cut',
    "not a JSON object": b"[1, 2]",
    "not UTF-8": lines_of(entry("latin", "Zoë")).strip().encode("cp1252"),
    "`custom_id` must": json.dumps(entry(7)).encode(),
    "not 'GET'": json.dumps(entry("get") | {"method": "GET"}).encode(),
    "`url` must": json.dumps(entry("url") | {"url": None}).encode(),
    "`body` must": json.dumps(entry("body") | {"body": "text"}).encode(),
    "given twice": b'{"custom_id": "a", "custom_id": "b"}',
    "'temperature' is NaN": b'{"custom_id": "nan", "body": {"temperature": NaN}}',
    "cannot be read": b'{"a":' + b"[" * 20_000,
    "over 30,000": json.dumps(entry("long", "x" * 70_000)).encode(),
    "already used on line 1": json.dumps(entry("first", "other")).encode(),
    "KeyError": json.dumps(entry("bug") | {"body": {}}).encode(),
    "No.": json.dumps(entry("refused", status=400)).encode(),
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_gets_one_error_line(batch, monkeypatch, cause):
    monkeypatch.setattr(json_lines, "LONGEST_LINE", 30_000)
    content = b"%b\n%b\n%b" % (lines_of(entry("first")).encode(), BAD_LINES[cause], TEXT.encode())
    first, bad, *rest = records = batch.run(content)
    assert bad["error"]["line"] == 3 and bad["error"]["message"].startswith("Line 3: ")
    assert cause in bad["error"]["message"] and bad["custom_id"] != "first"
    assert [each["error"] for each in (first, *rest)] == [None] * 5
    assert batch.run() == records


def test_a_lone_surrogate_stays_valid_json(batch):
    [record] = batch.run(json.dumps(entry("\ud83d", "\udc00")))
    assert (record["custom_id"], record["response"]["body"]["prompt"]) == ("\ud83d", "\udc00")


def test_a_run_that_is_cut_anywhere_resumes_to_the_same_file(batch):
    batch.run(TEXT)
    whole = batch.target.read_bytes()
    second = whole.index(b"\n") + 1
    for cut in {*range(30), *range(second - 3, second + 30), *range(0, len(whole), 41), len(whole) - 1}:
        for zeros in (b"", b"\0" * 9) if cut and whole[cut] != ord("\n") else (b"",):
            batch.target.write_bytes(whole[:cut] + zeros)
            batch.run()
            assert batch.target.read_bytes() == whole, cut
            assert len(batch.asked) == len(ENTRIES) - whole[: cut + 1].count(b"\n"), cut


def test_losing_the_model_keeps_the_answers_and_blames_no_line(batch):
    with pytest.raises(SamebitsError, match="again"):
        batch.run(lines_of(entry("a"), entry("b", status=503)), at_once=1)
    assert [json.loads(line)["custom_id"] for line in batch.target.read_bytes().splitlines()] == ["a"]


def test_fixed_new_and_deleted_lines_are_all_that_runs_again(batch):
    batch.run(lines_of(entry("a", "a"), entry("b", status=400), entry("c", "c")))
    _, error, c = batch.target.read_bytes().splitlines()
    batch.target.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([c, error, c]))  # as an editor might save it
    records = batch.run(lines_of(*(entry(name, name) for name in "dcba")))
    assert batch.asked == ["d", "b", "a"]
    assert [(each["custom_id"], each["error"]) for each in records] == [(name, None) for name in "dcba"]


def test_seeds_are_given_or_follow_from_the_line(batch):
    records = batch.run(lines_of(entry("a"), entry("b"), entry("c", seed=0)))
    seeds = [each["response"]["body"]["seed"] for each in records]
    assert seeds[0] != seeds[1] and seeds[2] == 0
    assert seeds == [each["samebits"]["seed"] for each in records]
    batch.target.unlink()
    reseeded = [each["samebits"]["seed"] for each in batch.run(settings={"seed": 0})]
    assert set(reseeded) & set(seeds) == {0}


def test_only_a_change_that_can_matter_changes_a_request():
    def digest(**body):
        return requests.BatchRequest(1, "a", "/v1/chat/completions", body).digest

    assert digest(n=1, messages=[{"role": "user", "content": "x"}]) == digest(
        messages=[{"content": "x", "role": "user"}], n=1.0
    )
    assert digest(response_format={"a": 1, "b": 2}) != digest(response_format={"b": 2, "a": 1})


def test_answers_of_another_batch_are_never_mixed_in(batch):
    batch.run(TEXT)
    batch.target.write_bytes(batch.target.read_bytes()[:-20])  # not even the torn line is touched
    batch.refuses("fingerprint fp, and this model has other", fingerprint="other")
    batch.refuses("settings", settings={"logprobs_mode": "processed_logprobs"})
    batch.refuses("line 1 .* has changed", TEXT.replace('"slow"', '"fast"'))
    batch.refuses("no valid line", lines_of(*ENTRIES[1:]))


def test_settings_tell_apart_what_the_fingerprint_cannot(tmp_path):
    def settings(model="a", **keywords):
        return settings_of(from_keywords(model, **keywords))

    assert settings() == settings("b", tensor_parallel_size=2, api_key="secret") == {}
    assert settings(logprobs_mode="processed_logprobs") == {"logprobs_mode": "processed_logprobs"}
    assert settings(invariant=False) != settings("b", invariant=False)
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages }}" * 50)
    before = settings(chat_template=str(template))
    template.write_text("{{ messages }}" * 51)
    assert settings(chat_template=str(template)) != before


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"\0\0\0",
        TEXT.encode(),
        b'{"id":"batch_req_1","custom_id":"id-slow","response":{},"error":null}',
    ],
)
def test_a_file_that_is_not_its_own_is_left_alone(batch, content):
    batch.target.write_bytes(content)
    batch.refuses("Line 1 of .* not written by run-batch", TEXT)


# What the first release wrote. Never edit this: every later one must resume it.
FORMAT_1 = (
    '{"samebits":{"format":1,"request":"5148b45f2fa55c9a470196d2c7d51e06","seed":2084408936110287,"fingerprint":"fp",'
    '"settings":{}},"id":"batch_req_1","custom_id":"a","response":{"status_code":200,"request_id":"1",'
    '"body":{"kept":true}},"error":null}\n'
)


def test_format_1_still_opens_and_a_later_one_is_refused(batch):
    [fresh] = batch.run(lines_of(entry("a", "Zoë", temperature=1.0)))
    assert fresh["samebits"] == json.loads(FORMAT_1)["samebits"]
    batch.target.write_text(FORMAT_1)
    assert batch.run() == [json.loads(FORMAT_1)]
    batch.target.write_text(FORMAT_1.replace('"format":1', '"format":2').strip())
    batch.refuses("later release")


def test_two_runs_cannot_share_an_output(batch):
    batch.run(TEXT)
    with open_job(batch.source, batch.target, {}):
        batch.refuses("Another run")


def test_the_output_keeps_its_link_and_its_mode(batch, tmp_path):
    real = tmp_path / "real"
    real.touch(mode=0o640)
    batch.target.symlink_to(real)
    batch.run(TEXT)
    assert batch.target.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl", "real"]


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("in.jsonl", "same file"),
        ("link", "same file"),
        ("loop", "Cannot write"),
        ("absent/out", "Cannot write"),
        ("in.jsonl/out", "Cannot write"),
        (".", "regular file"),
    ],
)
def test_a_wrong_output_is_found_before_the_model_is(batch, tmp_path, capsys, quiet_cli, output, cause):
    batch.source.write_bytes(TEXT.encode())
    (tmp_path / "link").hardlink_to(batch.source)
    (tmp_path / "loop").symlink_to("loop")
    assert (
        main(["run-batch", str(tmp_path / "no-model"), "-i", str(batch.source), "-o", str(tmp_path / output)])
        == 1
    )
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and batch.source.read_bytes() == TEXT.encode()


def test_a_file_of_bad_lines_needs_no_model(batch, tmp_path, quiet_cli):
    batch.source.write_text("id,prompt\n1,hello\n")
    assert (
        main(["run-batch", str(tmp_path / "no-model"), "-i", str(batch.source), "-o", str(batch.target)]) == 1
    )
    assert [json.loads(line)["error"]["line"] for line in batch.target.read_bytes().splitlines()] == [1, 2]


MEASURE = """
import asyncio, pathlib, sys
from samebits.deploy.batch.job import open_job

async def respond(url, body):
    return 200, body

for _ in ("fresh", "resumed"):
    with open_job(*map(pathlib.Path, sys.argv[1:]), {}) as job:
        asyncio.run(job.run(respond, "fp", 64))
        job.finish()
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.parametrize(
    ("lines", "size"), [(4000, 10_000), pytest.param(400_000, 100, marks=pytest.mark.slow)]
)
def test_memory_does_not_grow_with_the_file(batch, lines, size):
    def peak_megabytes(count):
        batch.target.unlink(missing_ok=True)
        with batch.source.open("w") as file:
            file.writelines(lines_of(entry(str(number), "x" * size)) for number in range(count))
        command = [sys.executable, "-c", MEASURE, batch.source, batch.target]
        return int(subprocess.check_output(command, cwd=REPOSITORY)) / 1024

    assert peak_megabytes(lines) - peak_megabytes(100) < 10  # the file has over 40
