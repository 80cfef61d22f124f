"""The release's batch, under the checks that were added since."""

from pathlib import Path

from tests.support.checkpoints import SMOLLM2

DATA = Path(__file__).with_name("data")


def test_its_batch_passes_with_a_note_unless_a_text_is_edited(main, text_model, tmp_path, capsys):
    whole, edited = DATA / "batch_whole.jsonl", tmp_path / "edited.jsonl"
    edited.write_bytes(whole.read_bytes().replace(b'"text":" arthritis', b'"text":" Berlin.'))
    command = ["replay", str(text_model(SMOLLM2)), "--load-format", "dummy", "--device", "cpu"]
    assert main([*command, str(whole), "--input", str(DATA / "batch_input.jsonl")]) == 0
    out, errors = capsys.readouterr()
    assert out == "6 matched, 0 differed, 0 unchecked.\n"
    assert "Not checked in 6 answers: the tokenizer and the chat template" in errors
    assert main([*command, str(edited)]) == 1
    assert "line 1: mismatch. `text` differs" in capsys.readouterr().out
    assert [main(["diff", str(whole), str(each)]) for each in (whole, edited)] == [0, 1]
