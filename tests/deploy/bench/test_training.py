import json

import pytest

from samebits.deploy.bench import training
from tests.support.checkpoints import tiny_checkpoint


def test_both_sides_compute_one_loss_by_their_own_arithmetic(tmp_path, capsys):
    flags = ["--sequences", "2", "--length", "4", "--runs", "1", "--device", "cpu"]
    assert training.main([str(tiny_checkpoint("qwen3")), *flags, "--json", str(tmp_path / "out.json")]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    ours, theirs = report["samebits"], report["transformers"]
    assert theirs["loss"] != ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
    assert ours["tokens_per_second"] == 8 / ours["seconds"][0]
    ratio = ours["tokens_per_second"] / theirs["tokens_per_second"]
    assert capsys.readouterr().out.splitlines()[-1].split() == ["ratio", f"{ratio:.2f}", "-"]
