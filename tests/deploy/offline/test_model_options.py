"""`tokenizer` and `hf_overrides`."""

import json
import shutil

import pytest

from samebits import LLM, RequestError, SamplingParams, StartupError, StructuredOutputsParams
from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM2, edit_config, tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.receipt_files import replay
from tests.support.versions import PROMPTS, checkpoint, fresh_state, later_tensors, state, tiny_llm

OVERRIDES = {"rms_norm_eps": 0.01}


def test_overrides_are_an_edited_config_also_for_updates_and_replay(tmp_path):
    first, later = tiny_checkpoint(DENSE), checkpoint(DENSE, tmp_path / "later", later_tensors(DENSE))
    edit_config(edited := shutil.copytree(later, tmp_path / "edited"), **OVERRIDES)
    expected = fresh_state(edited)
    assert fresh_state(later, hf_overrides=OVERRIDES) == expected
    assert fresh_state(later)[1] != expected[1]
    with tiny_llm(first, hf_overrides=json.dumps(OVERRIDES)) as llm:
        llm.update_weights(later)
        assert state(llm) == expected
        [result] = llm.generate(PROMPTS[1], SamplingParams(return_receipt=True))
        edit_config(edited, vocab_size=64)
        with pytest.raises(RequestError, match="another model"):
            llm.update_weights(edited)
    receipts, flags = [result.outputs[0].receipt], ["--weights", str(later)]
    assert replay(first, receipts, *flags, "--hf-overrides", json.dumps(OVERRIDES)).status == 0
    assert replay(first, receipts, *flags).status == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": lambda config: config}, "--hf-overrides must be a JSON object"),
        ({"hf_overrides": {"a": {1}}}, "only what config.json can"),
        ({"hf_overrides": {"hidden_size": "wide"}}, "hidden_size"),
        ({"tokenizer": "/no/such/tokenizer"}, "/no/such/tokenizer is neither a folder"),
        ({"tokenizer_revision": "v2"}, "--tokenizer-revision is for the Hub"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(StartupError, match=message):
        tiny_llm(tiny_checkpoint(DENSE), **options)


def test_another_tokenizer_serves_text_chat_and_grammars(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(SMOLLM2, weights=False) / name, tmp_path / name)
    model, small = tiny_checkpoint("llama"), {"vocab_size": 49152, "hidden_size": 32, "num_hidden_layers": 1}
    options = {"device": "cpu", "load_format": "dummy", "hf_overrides": small}
    with pytest.raises(StartupError, match="tokenizer"):
        LLM(model, **options)
    params = SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    results = []
    for tokenizer in (tmp_path, SMOLLM2):
        with LLM(model, tokenizer=tokenizer, **options) as llm:
            results += llm.chat([{"role": "user", "content": "Well?"}], params)
    assert results[0] == results[1]
    assert results[0].prompt.endswith("<|im_start|>assistant\n") and results[0].outputs[0].text in (
        "yes",
        "no",
    )
