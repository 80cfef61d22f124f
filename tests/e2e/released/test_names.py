"""The Python names that the docs show, and how programs call them."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch

import samebits
from samebits import LLM, RequestError, SamebitsError, StartupError, TrainableModel
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.messages import Request, Sampling
from tests.support.checkpoints import tiny_checkpoint

RELEASED = json.loads((Path(__file__).with_name("data") / "names.json").read_text())


def described(function):
    """Each parameter as `name` or `name=default`, by how it is passed."""
    found = {}
    for each in inspect.signature(function).parameters.values():
        text = each.name if each.default is each.empty else f"{each.name}={each.default!r}"
        found.setdefault(each.kind.name.lower(), []).append(text)
    return found


def test_every_name_is_still_exported():
    assert set(RELEASED["all"]) <= set(samebits.__all__)
    assert [name for name in RELEASED["all"] if not inspect.isclass(getattr(samebits, name))] == []


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_a_released_call_still_means_the_same(path):
    then, now = RELEASED["signatures"][path], described(pkgutil.resolve_name(path))
    placed, keywords = then.get("positional_or_keyword", []), then.get("keyword_only", [])
    by_name = {*now.get("positional_or_keyword", []), *now.get("keyword_only", [])}
    assert now.get("positional_or_keyword", [])[: len(placed)] == placed
    assert set(keywords) <= by_name
    assert "var_keyword" in now or "var_keyword" not in then
    added = by_name - {*placed, *keywords}
    assert [name for name in added if "=" not in name] == [], "a new parameter needs a default"


def test_the_classes_keep_their_bases():
    assert issubclass(SamebitsError, Exception)
    assert issubclass(StartupError, SamebitsError)
    assert issubclass(RequestError, SamebitsError) and issubclass(RequestError, ValueError)
    assert issubclass(TrainableModel, torch.nn.Module)


@pytest.mark.parametrize("keyword", RELEASED["llm_keywords"])
def test_llm_takes_a_released_keyword(keyword, no_model, dead_address):
    value = dead_address if keyword == "ray_address" else RELEASED["llm_keywords"][keyword]
    with pytest.raises(StartupError, match=r"no-model has no config\.json"):
        LLM(no_model, **{"tool_call_parser": "hermes", keyword: value})


def test_control_llm_refuses_an_unknown_keyword_first(no_model):
    with pytest.raises(StartupError, match="never_released"):
        LLM(no_model, never_released=1)


def test_the_engine_runs_as_its_page_shows():
    engine = Engine(EngineConfig(model=str(tiny_checkpoint("llama")), device="cpu", max_model_len=64))
    engine.add(
        Request(id=0, prompt=[304, 75, 282], sampling=Sampling(max_tokens=8, temperature=0.6, seed=42))
    )
    updates = []
    while engine.busy:
        updates += engine.step()
    assert [token for update in updates for token in update.token_ids] == RELEASED["engine_answer"]
    assert updates[-1].finish_reason == "length"
    for kind, value in {"update": updates[0], "stats": engine.stats, "info": engine.info}.items():
        assert set(RELEASED["attributes"][kind]) <= set(dir(value))
    engine.close()


def test_a_trainable_model_packs_as_it_did():
    model = TrainableModel(tiny_checkpoint("llama"), device="cpu")
    batch = model.pack([[5, 6], [7]], [[8], [9, 10]])
    assert isinstance(batch, samebits.PackedBatch) and model.device == torch.device("cpu")
    assert (batch.targets.tolist(), batch.answer_lengths) == ([8, 9, 10], (1, 2))
    assert [each.tolist() for each in batch.split(batch.spread([1.0, 2.0]))] == [[1.0], [2.0, 2.0]]
