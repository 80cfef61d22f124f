"""What stands beside a receipt, and `--input`."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest

from samebits.deploy.cli import commands
from samebits.deploy.replay import recomputing
from tests.support.receipt_files import read, replay, saved, write_byte_tokenizer

ALL_MATCH = ["12 matched, 0 differed, 0 unchecked."]
CHOICE = "response", "body", "choices", 0
CALL = *CHOICE, "message", "tool_calls"


def line_of(batch, name):
    return copy.deepcopy(next(line for line in batch.answers if line["custom_id"] == name))


def at(value, *path):
    for step in path:
        value = value[step]
    return value


def changed(batch, name, *path, to):
    line = line_of(batch, name)
    holder = at(line, *path[:-1])
    holder[path[-1]] = to(holder[path[-1]]) if callable(to) else to
    return line


def test_an_untouched_batch_passes_and_says_what_was_not_checked(batch):
    choice = at(line_of(batch, "call"), *CHOICE)
    assert choice["message"]["reasoning"] and choice["finish_reason"] == "tool_calls"
    assert replay(batch.model, batch.answers, "--input", batch.input) == (0, ALL_MATCH, "")
    status, lines, errors = replay(batch.model, [line["response"]["body"] for line in batch.answers])
    assert (status, lines) == (0, ALL_MATCH)
    assert errors.startswith("Not checked in 12 answers: that the prompt and") and errors.count("\n") == 1


def test_each_edit_fails_and_names_its_line_and_field(batch):
    def edit(name, *path, to):
        return changed(batch, name, *path, to=to)

    edits = [
        (edit("plain", *CHOICE, "text", to=" Berlin."), "`text` differs: the file has ' Berlin.', and"),
        (edit("plain", *CHOICE, "text", to=""), "`text` differs"),
        (edit("plain", *CHOICE, "text", to="\x1b[2J\n"), r"the file has '\x1b[2J\n', and"),
        (edit("plain", *CHOICE, "token_ids", 3, to=5), "`token_ids[3]`"),
        (edit("plain", *CHOICE, "logprobs", "token_logprobs", to=[0.0] * 6), "`logprobs.token_logprobs[0]`"),
        (
            edit("plain", *CHOICE, "logprobs", "token_logprobs", 5, to=lambda x: x + 1e-12),
            "token_logprobs[5]`",
        ),
        (edit("plain", *CHOICE, "logprobs", "top_logprobs", 1, to=lambda x: x | {"no": -9}), "[1].no`"),
        (edit("plain", *CHOICE, "logprobs", to=None), "`logprobs` differs"),
        (edit("plain", *CHOICE, "finish_reason", to="stop"), "`finish_reason`"),
        (edit("stop", *CHOICE, "stop_reason", to=None), "`stop_reason`"),
        (edit("scoring", *CHOICE, "text", to="abd"), "`text` differs"),
        (edit("chat", *CHOICE, "message", "content", to="Berlin"), "`message.content`"),
        (edit("chat", *CHOICE, "message", to=lambda x: x | {"reasoning": "Hm"}), "`message.reasoning`"),
        (edit("chat", *CHOICE, "message", to=7), "`message` differs"),
        (edit("chat", *CHOICE, "logprobs", "content", 2, "logprob", to=0), "`logprobs.content[2].logprob`"),
        (edit("chat", "response", "body", "prompt_logprobs", 1, to={}), "`prompt_logprobs[1]"),
        (edit("call", *CHOICE, "message", "reasoning", to="Sure."), "`message.reasoning`"),
        (edit("call", *CALL, 0, "function", "arguments", to='{"city": "Berlin"}'), "function.arguments`"),
        (edit("call", *CALL, 0, "function", "name", to="rm"), "`message."),
        (edit("call", *CALL, 0, "id", to="call_1"), "`message.tool_calls[0].id`"),
        (edit("call", *CALL, to=lambda calls: calls * 2), "`message.tool_calls[1]`"),
        (edit("call", *CALL, to=[]), "`message."),
        (edit("plain", "response", "body", "usage", "completion_tokens", to=60), "`usage.completion_tokens`"),
        (edit("plain", "response", "body", "system_fingerprint", to="fp_1"), "`system_fingerprint`"),
        (edit("plain", "samebits", "seed", to=1), "`samebits.seed`"),
        (edit("plain", *CHOICE, to=lambda x: x | {"text": " Berlin.", "delta": None}), "`text` differs"),
        (edit("plain", "response", "status_code", to=500), "`response.status_code`"),
        (edit("plain", "error", to={"code": "server_error"}), "both an answer and an error"),
        (edit("plain", "custom_id", to="seeded"), "not written for the `custom_id` 'seeded'"),
        (edit("plain", "response", to=line_of(batch, "seeded")["response"]), "not written for"),
    ]
    status, [*said, summary], _ = replay(batch.model, [line for line, _ in edits])
    for number, (line, (_, message)) in enumerate(zip(said, edits, strict=True), 1):
        assert line.startswith(f"line {number}: mismatch. ") and message in line
    assert (status, summary) == (1, f"0 matched, {len(edits)} differed, 0 unchecked.")


def test_choices_that_changed_places_fail(batch):
    line = line_of(batch, "several")
    first, second, *_ = choices = at(line, *CHOICE[:-1])
    choices[:2] = second | {"index": 0}, first | {"index": 1}
    status, [said, _], _ = replay(batch.model, [line])
    assert status == 1 and "line 1" in said and "out of order" in said


def test_a_true_copy_does_not_vouch_for_an_edited_answer(batch):
    true = at(line_of(batch, "plain"), *CHOICE)
    edited = changed(batch, "plain", *CHOICE, "text", to=" Berlin.")
    status, [*said, summary], _ = replay(
        batch.model, [edited | {"choices": [true]}, edited | true["receipt"]]
    )
    assert (status, summary) == (2, "0 matched, 0 differed, 2 unchecked.")
    assert all("more than one of" in line for line in said)


def test_a_file_cannot_excuse_its_blank_texts(batch, tmp_path):
    line = changed(batch, "seeded", *CHOICE, "text", to="")
    line["samebits"]["settings"]["skip_tokenizer_init"] = True
    source = saved([each for each in read(batch.input) if each["custom_id"] == "seeded"], tmp_path / "in")
    assert replay(batch.model, [line]).status == 1
    at(line, *CHOICE, "receipt", "samebits_source")["tokenizer_sha256"] = None
    status, [said, _], _ = replay(batch.model, [line], "--input", source)
    assert status == 2 and "--skip-tokenizer-init" in said


def test_input_finds_answers_that_are_swapped_deleted_repeated_or_for_another_request(batch, tmp_path):
    plain, seeded, stop, special = (line_of(batch, name) for name in ("plain", "seeded", "stop", "special"))
    swapped = [
        {"custom_id": a["custom_id"], "response": b["response"]}
        for a, b in ((plain, seeded), (seeded, plain))
    ]
    del at(special, *CHOICE)["text"]
    fewer = changed(batch, "several", "response", "body", to=lambda body: {"choices": body["choices"][:1]})
    lines = [*swapped, stop, stop, {"custom_id": "new", "response": stop["response"]}, fewer, special]
    lines += [line_of(batch, name) for name in ("chat", "truncated", "scoring")]
    requests = read(batch.input)
    requests[2]["body"]["temperature"], requests[7]["body"]["seed"] = 0.5, 3
    source, report = saved([*requests, {"custom_id": "bad"}], tmp_path / "in.jsonl"), tmp_path / "report.json"
    status, [*said, summary], _ = replay(batch.model, lines, "--input", source, "--json", report)
    expected = [
        f"{source}, line 10: cannot check. It is not a request.",
        f"{source}, line 4: mismatch. The request 'call' has no answer.",
        "line 1: mismatch. It answers another prompt.",
        "line 2: mismatch. It answers another prompt.",
        "line 4: mismatch. The request 'stop' has an answer on line 3 already.",
        f"line 5: mismatch. No request of {source} has the `custom_id` 'new'.",
        "line 6: mismatch. It has 1 choices, and its request asks for 4.",
        "line 7: mismatch. `text` differs: the file has nothing",
        "line 8: mismatch. It answers another request. `sampling.temperature` differs: the receipt has 1.0",
        "line 9: mismatch. It answers another request. `sampling.seed` differs",
    ]
    assert [line[: len(start)] for line, start in zip(said, expected, strict=True)] == expected
    assert (status, summary) == (1, "2 matched, 9 differed, 1 unchecked.")
    assert said[8].endswith("a derived seed follows that hash.")
    written = json.loads(report.read_text())
    assert [written[name] for name in ("matched", "differed", "unchecked", "exit_status")] == [2, 9, 1, 1]
    assert [each["line"] for each in written["findings"]] == [10, 4, 1, 2, 4, 5, 6, 7, 8, 9]
    assert written["findings"][1] == {
        "file": str(source),
        "line": 4,
        "choice": None,
        "custom_id": "call",
        "verdict": "mismatch",
        "reason": "The request 'call' has no answer.",
    }


def test_a_torn_line_of_either_file_is_no_mismatch(batch, tmp_path):
    def torn(lines):
        return "\n".join(map(json.dumps, lines)).encode()[:-3]

    requests, answers = read(batch.input)[:2], batch.answers[:2]
    for given, found in ((torn(requests), answers), (requests, torn(answers))):
        status, lines, _ = replay(batch.model, found, "--input", saved(given, tmp_path / "in.jsonl"))
        assert (status, lines[-1]) == (2, "1 matched, 0 differed, 2 unchecked.")
        assert "unless it is on line 2, which cannot be read" in lines[1]


def test_a_batchs_own_settings_are_not_trusted(run_batch):
    template = "Be brief. {{ messages[0].content }}"
    other = run_batch(["chat"], chat_template=template, seed=4)
    status, [said, _], _ = replay(other.model, other.answers, "--input", other.input)
    assert status == 2 and "For --chat-template, the batch had" in said and "another prompt" in said
    flags = "--input", other.input, "--chat-template", template, "--seed", "4"
    assert replay(other.model, other.answers, *flags).status == 0


def test_another_tokenizer_or_none_is_no_mismatch_but_hides_no_logprob(batch, tmp_path):
    write_byte_tokenizer(tmp_path, ["<other>"])
    status, [said, _], _ = replay(batch.model, [line_of(batch, "special")], "--tokenizer", tmp_path)
    assert status == 2 and "names another tokenizer" in said
    zeroed = changed(batch, "plain", *CHOICE, "logprobs", "token_logprobs", 0, to=0)
    lines = [line_of(batch, name) for name in ("plain", "chat", "call")] + [zeroed]
    _, said, errors = replay(batch.model, lines, "--skip-tokenizer-init")
    assert said[0].startswith("line 4: mismatch. `logprobs.token_logprobs[0]`") and len(said) == 2
    assert "since this replay has no tokenizer" in errors


def test_responses_of_the_first_release_pass_with_a_note(batch):
    bodies = [line_of(batch, name)["response"]["body"] for name in ("call", "plain", "plain")]
    for body in bodies:
        del body["choices"][0]["receipt"]["samebits_source"]
    bodies[2]["choices"][0]["text"] = " Berlin."
    _, said, errors = replay(batch.model, bodies)
    assert said[0].startswith("line 3: mismatch. `text`") and said[1] == "2 matched, 1 differed, 0 unchecked."
    assert "in 1 answer: the message, which needs" in errors and "first release do not name" in errors
    assert (
        "the message"
        not in replay(batch.model, bodies[:1], "--reasoning-parser=qwen3", "--tool-call-parser=hermes")[2]
    )


def test_a_pipe_is_read_and_only_a_few_lines_are_held(batch, monkeypatch):
    held, check = [], recomputing._check_spans
    monkeypatch.setattr(
        recomputing, "_check_spans", lambda *given: held.append(len(given[1])) or check(*given)
    )
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w") as pipe:
        pipe.write((json.dumps(line_of(batch, "seeded")) + "\n") * 5)
        pipe.close()
        result = replay(batch.model, Path(f"/dev/fd/{reader}"), "--max-num-seqs", "2")
    assert (result.lines, held) == (["5 matched, 0 differed, 0 unchecked."], [2, 2, 1])


@pytest.mark.parametrize("report", ["answers.jsonl", "input.jsonl", "missing/report.json"])
def test_a_report_replaces_no_input(batch, tmp_path, monkeypatch, capsys, report):
    monkeypatch.setattr(commands, "_log_to_stderr", lambda: None)
    monkeypatch.chdir(tmp_path)
    answers, source = saved(batch.answers, tmp_path / "answers.jsonl"), shutil.copy(batch.input, tmp_path)
    assert commands.main(["replay", "model", str(answers), "--input", source, "--json", report]) == 2
    assert ("Cannot write" if "/" in report else "would replace") in capsys.readouterr().err
    assert (read(answers), read(tmp_path / "input.jsonl")) == (batch.answers, read(batch.input))


def test_a_report_says_why_a_run_stopped(batch, tmp_path):
    assert replay("/no/such/model", batch.answers, "--json", tmp_path / "report.json").status == 2
    written = json.loads((tmp_path / "report.json").read_text())
    assert "/no/such/model" in written["error"] and (written["matched"], written["exit_status"]) == (0, 2)
