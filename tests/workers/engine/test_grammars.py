"""A tiny model with a byte-level tokenizer: ids 3 to 258 are the bytes, and 2 is the end token."""

import json
import os
import re
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from samebits.workers import grammars
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.grammars import Grammars, GrammarState
from samebits.workers.messages import Checkpoint, Request, Sampling
from samebits.workers.models.description import describe_model
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE, SMALL, Answer, run, run_singly, tiny_engine
from tests.support.rank_pool import RankPool

END = 2
PROMPT = [30, 10, 40, 10, 50]
PLAIN = Sampling(max_tokens=60, temperature=1.0, stop_token_ids=(END,), logprobs=2)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{3,8}$"}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
SLOW_ORDERS = {("GrammarSlow", None), ("MaskReady", True), ("MaskReady", False)}
AMBIGUOUS = 'start: e\ne: e e | e " " e | /[a-z]/'


@pytest.fixture(scope="module")
def tokenizer():
    tokens = ["<pad>", "<think>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    return tokenizer


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint(DENSE), tmp_path_factory.mktemp("grammars") / "model")
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="module")
def engine(folder):
    return tiny_engine(DENSE, model=folder)


def guided(index, grammar=JSON, **changes):
    return Request(index, PROMPT, replace(PLAIN, seed=index, grammar=grammar, **changes))


def test_answers_match_their_schema_and_then_stop(engine, tokenizer):
    answers = run(engine, [guided(index, stop_token_ids=(END,)[: index % 2]) for index in range(6)])
    for answer in answers:
        assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", END)
        name, ok = json.loads(tokenizer.decode(answer.token_ids)).values()
        assert re.fullmatch("[a-z]{3,8}", name) and isinstance(ok, bool)
    assert len({tuple(answer.token_ids) for answer in answers}) == len(answers)


def test_logprobs_stay_raw(engine):
    [answer] = run(engine, [guided(0)])
    [scored] = run(engine, [Request(0, PROMPT + answer.token_ids, Sampling(max_tokens=0, prompt_logprobs=2))])
    assert scored.prompt_logprobs[len(PROMPT) - 1 :] == answer.logprobs


def test_batching_preemption_and_speculation_change_nothing(engine, folder):
    requests = [
        guided(index, None if index % 3 == 2 else JSON, frequency_penalty=-2 * (index % 2), max_tokens=40)
        for index in range(9)
    ]
    crowded = tiny_engine(
        DENSE,
        model=folder,
        block_size=4,
        max_model_len=48,
        num_gpu_blocks_override=20,
        max_num_batched_tokens=9,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1},
    )
    assert run(crowded, requests) == run_singly(engine, requests)
    assert crowded.stats.preemptions and crowded.stats.accepted_tokens
    crowded.reset_prefix_cache()
    with slow_now_and_then() as orders:
        answers = run(crowded, requests)
    assert answers == run_singly(engine, requests)
    assert orders(crowded).keys() >= SLOW_ORDERS


def test_an_answer_goes_on_from_any_token(engine):
    request = guided(0, presence_penalty=1.0)
    [whole] = run(engine, [request])
    cuts = range(len(whole.token_ids))
    rests = run(engine, [replace(request, id=cut, answered=tuple(whole.token_ids[:cut])) for cut in cuts])
    assert [(rest.token_ids, rest.logprobs) for rest in rests] == [
        (whole.token_ids[cut:], whole.logprobs[cut:]) for cut in cuts
    ]


def test_a_special_token_can_be_named(engine, tokenizer):
    [answer] = run(engine, [guided(0, 'start: <think> "a" <[0]>')])
    assert tokenizer.decode(answer.token_ids, skip_special_tokens=False) == "<think>a<pad><end>"


def test_min_tokens_holds_until_the_grammar_allows_nothing_else(engine):
    eager = {"grammar": "start: /a{0,6}/", "logit_bias": ((END, 100),)}
    answers = run(engine, [guided(n, min_tokens=n, **eager) for n in (0, 4, 20)])
    assert [len(answer.token_ids) - 1 for answer in answers] == [0, 4, 6]


@pytest.mark.parametrize(
    ("failing", "tokens"),
    [
        (guided(1, "start: (("), 0),
        (guided(1, ""), 0),
        (guided(1, "start: \ud800"), 0),
        (replace(guided(1), answered=(5, 5)), 0),
        # Too many items for the parser, but only after two tokens.
        (guided(1, 'start: "a" /[bc]/ wide\nwide: ' + " | ".join(f'"x" "{i}"' for i in range(2500))), None),
    ],
    ids=["syntax", "empty", "surrogate", "foreign answer", "limit"],
)
def test_a_failed_grammar_fails_its_request_alone(engine, failing, tokens):
    others = [guided(0), guided(2, None)]
    failed, *answers = run(engine, [failing, *others])
    assert (failed.finish_reason, failed.error[:11]) == ("error", "The grammar")
    assert len(failed.token_ids) == tokens if tokens is not None else failed.token_ids
    assert answers == run_singly(engine, others)
    assert [failed] == run(engine, [failing])


def test_tensor_parallel_ranks_take_up_a_grammar_at_the_same_step(engine, folder):
    requests = [guided(0), guided(1, None), guided(2, "start: (("), guided(3, frequency_penalty=1.0)]
    rank_pool = RankPool()
    with rank_pool.serving(DENSE, tp=2, model=folder, around=slow_now_and_then) as front:
        [answers] = front.run([(2 * request.id, request) for request in requests])
    rank_pool.dismiss()
    assert answers == run_singly(engine, requests)
    assert front.stats[0] == front.stats[1]
    leaders, followers = front.findings
    assert all(leaders[kind] == followers[kind] > 0 for kind in SLOW_ORDERS)


def test_a_described_model_depends_on_no_file_but_its_latest_weights(engine, folder, tmp_path):
    first = shutil.copytree(folder, tmp_path / "first")
    config = EngineConfig(model=str(first), device="cpu", max_model_len=256, **SMALL)
    description, [expected] = describe_model(config), run(engine, [guided(0)])
    started = Engine(config)

    (first / "generation_config.json").write_text(json.dumps({"eos_token_id": expected.token_ids[3]}))
    reread = Engine(config)
    assert reread.info.fingerprint == engine.info.fingerprint and run(reread, [guided(0)]) != [expected]
    assert run(Engine(config, description=description), [guided(0)]) == [expected]

    shutil.rmtree(first)
    restarted = Engine(config, None, [Checkpoint(str(tiny_checkpoint(DENSE)))], description)
    assert run(started, [guided(0)]) == run(restarted, [guided(0)]) == [expected]


@pytest.mark.parametrize("merged", [False, True])
def test_a_tokenizer_may_be_longer_than_the_embedding(engine, tokenizer, folder, tmp_path, merged):
    saved, size = json.loads(tokenizer.to_str()), engine.info.vocab_size
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"unused{token}": token for token in range(len(vocabulary), size)}
    if merged:
        vocabulary["no"], saved["model"]["merges"] = size, [["n", "o"]]
    else:
        saved["added_tokens"].append(saved["added_tokens"][0] | {"id": size, "content": "[PAD]"})
    longer = shutil.copytree(folder, tmp_path / "longer")
    (longer / "tokenizer.json").write_text(json.dumps(saved))
    requests = [guided(index, 'start: "yes" | "no"') for index in range(4)]
    answers = run(tiny_engine(DENSE, model=str(longer)), requests)
    assert {tokenizer.decode(answer.token_ids) for answer in answers} <= {"yes", "no"}
    assert answers == run(engine, requests)


def test_a_model_without_a_tokenizer_says_so():
    [answer] = run(tiny_engine(DENSE), [guided(0)])
    assert "tokenizer.json" in answer.error


def test_others_go_on_while_a_slow_grammar_computes_a_mask(engine, monkeypatch):
    requests = [guided(0, AMBIGUOUS, min_tokens=20, max_tokens=20), guided(1, None, min_tokens=60)]
    expected, answers = run_singly(engine, requests), [Answer(), Answer()]
    may_finish, timed_mask = threading.Event(), Grammars._timed_mask

    def held_up(*arguments):
        assert not threading.current_thread().name.startswith("slow") or may_finish.wait(120)
        return timed_mask(*arguments)

    monkeypatch.setattr(grammars, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(Grammars, "_timed_mask", held_up)
    engine.add(requests[0])
    while engine.busy:
        was_slow = bool(engine.scheduler.slow)
        for update in engine.step():
            answers[update.id].take(update)
        if engine.scheduler.slow and not was_slow:
            engine.add(requests[1])
        if answers[1].finish_reason and not may_finish.is_set():
            assert 1 <= len(answers[0].token_ids) <= 2
            may_finish.set()
    assert may_finish.is_set() and answers == expected


@contextmanager
def slow_now_and_then():
    """Each rank has its own idea of which masks are slow. What comes back counts the leader's orders."""
    orders = Counter()
    took, execute = GrammarState.took, Engine.execute

    def counted(engine, order):
        orders[type(order).__name__, getattr(order, "still_slow", None)] += 1
        return execute(engine, order)

    with (
        patch.multiple(grammars, _SLOW_SECONDS=0, _MASKS_REMEMBERED=1),
        patch.object(
            GrammarState, "took", lambda state, _: took(state, (state.masked + os.getpid()) % 5 < 3)
        ),
        patch.object(Engine, "execute", counted),
    ):
        yield lambda engine: orders


def test_others_go_on_while_a_grammar_compiles(engine, monkeypatch):
    expected = run_singly(engine, [guided(0), guided(1, None)])
    may_finish, compile_grammar = threading.Event(), Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda *args: may_finish.wait(120) and compile_grammar(*args))
    answers = [Answer(), Answer()]
    for request in (guided(0), guided(1, None), guided(2)):
        engine.add(request)
    engine.abort(2)
    while engine.busy:
        for update in engine.step():
            answers[update.id].take(update)
        if answers[1].finish_reason and not may_finish.is_set():
            assert (answers[0].token_ids, engine.stats.waiting) == ([], 1)
            may_finish.set()
    assert answers == expected
