import signal

import numpy as np
import pytest

from samebits import LLM, RequestError, SamebitsError, SamplingParams, StartupError
from samebits.deploy.offline.llm import TokensPrompt
from samebits.workers.engine import Engine
from tests.support.answers import PROMPTS, fp32_bits, output_bits
from tests.support.checkpoints import SMOLLM2, tiny_checkpoint

SEEDED = SamplingParams(temperature=0.6, seed=42, max_tokens=4, logprobs=5)


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOLLM2, device="cpu", max_model_len=256) as opened:
        yield opened


def test_results_have_vllms_shapes(llm):
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=0, n=2)
    [result] = llm.generate("One, two, three,", params)
    assert result.prompt == "One, two, three,"
    assert [output.index for output in result.outputs] == [0, 1]
    output = result.outputs[0]
    assert (output.text, output.finish_reason) == (" four, five", "length")
    own = [table[token] for token, table in zip(output.token_ids, output.logprobs, strict=True)]
    assert [(entry.rank, entry.decoded_token) for entry in own] == [(1, " four"), (1, ","), (1, " five")]
    assert output.cumulative_logprob == sum(entry.logprob for entry in own)
    assert [table and list(table) for table in result.prompt_logprobs] == [
        None,
        *([token] for token in result.prompt_token_ids[1:]),
    ]


@pytest.mark.parametrize(
    ("key", "value"), [("multi_modal_data", {"image": 1}), ("prompt_embeds", np.ones(2))]
)
def test_a_prompt_with_more_than_text_is_refused(llm, key, value):
    with pytest.raises(RequestError, match=key):
        llm.generate({"prompt": "Hi", key: value}, SEEDED)
    [empty], [plain] = llm.generate({"prompt": "Hi", key: None}, SEEDED), llm.generate("Hi", SEEDED)
    assert empty.outputs[0].token_ids == plain.outputs[0].token_ids


def test_only_prompts_with_one_salt_share_the_cache(llm):
    prompts = [TokensPrompt(prompt_token_ids=list(range(100, 140)), cache_salt=salt) for salt in "aba"]
    cached = [llm.generate(prompt, SamplingParams(max_tokens=1))[0].num_cached_tokens for prompt in prompts]
    assert cached[:2] == [0, 0] and cached[2] > 0


def test_chat_takes_one_conversation_or_several(llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    greedy = SamplingParams(temperature=0, stop="Paris", include_stop_str_in_output=True)
    [alone] = llm.chat(question, greedy)
    assert alone.outputs[0].text.endswith("Paris")
    several = llm.chat([question] * 2, greedy)
    assert [result.outputs[0].text for result in several] == [alone.outputs[0].text] * 2


def test_the_tokenizer_makes_the_prompts_that_chat_does_and_is_the_callers_own(llm):
    tokenizer, question = llm.get_tokenizer(), [{"role": "user", "content": "What is 12345 + 1?"}]
    token_ids = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=2)  # these settings stay in it
    [chatted], [generated] = (
        llm.chat(question, SEEDED),
        llm.generate(TokensPrompt(prompt_token_ids=token_ids), SEEDED),
    )
    assert chatted.prompt_token_ids == token_ids
    assert output_bits(chatted.outputs[0]) == output_bits(generated.outputs[0])


def test_a_drawn_seed_gives_the_answer_again_and_scoring_gives_its_logprobs(llm):
    [drawn] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=4, logprobs=0))
    [output] = drawn.outputs
    as_ids = {"prompt_token_ids": np.array(drawn.prompt_token_ids)}
    whole = {"prompt_token_ids": drawn.prompt_token_ids + output.token_ids}
    again, scored = llm.generate(
        [as_ids, whole],
        [
            SamplingParams(max_tokens=4, logprobs=0, seed=output.seed),
            SamplingParams(max_tokens=0, prompt_logprobs=0),
        ],
    )
    assert output_bits(again.outputs[0]) == output_bits(output)
    tables = scored.prompt_logprobs[len(drawn.prompt_token_ids) :]
    assert [fp32_bits(entry.logprob) for table in tables for entry in table.values()] == output_bits(output)[
        1
    ]


def test_a_bad_prompt_or_ctrl_c_leaves_it_usable(llm, monkeypatch):
    [before] = llm.generate(PROMPTS[0], SEEDED)
    with pytest.raises(RequestError, match="index 1"):
        llm.generate([PROMPTS[1], {"prompt_token_ids": [-1]}], SEEDED)

    step, steps = Engine.step, []

    def interrupted_step(engine):
        signal.raise_signal(signal.SIGINT)
        steps.append(engine)
        return step(engine)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", interrupted_step)
        llm.generate(PROMPTS[:3], SEEDED)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    [engine] = steps  # the step was not cut short, and no other began
    assert engine.stats.running == engine.stats.waiting == 0
    [after] = llm.generate(PROMPTS[0], SEEDED)
    assert output_bits(after.outputs[0]) == output_bits(before.outputs[0])


def test_without_a_tokenizer_and_after_closing():
    with LLM(tiny_checkpoint("llama"), skip_tokenizer_init=True, device="cpu") as bare:
        [result] = bare.generate({"prompt_token_ids": [5, 6]}, SamplingParams(ignore_eos=True))
        assert (result.outputs[0].text, len(result.outputs[0].token_ids)) == ("", 16)
        with pytest.raises(RequestError, match="token ids"):
            bare.generate("text")
        with pytest.raises(RequestError, match="A prompt must be"):
            bare.generate(None)
        with pytest.raises(RequestError, match="must be a SamplingParams"):
            bare.generate({"prompt_token_ids": [5]}, {"max_tokens": 1})
    with pytest.raises(SamebitsError, match="closed"):
        bare.generate({"prompt_token_ids": [5]})


def test_an_unknown_option_is_named():
    with pytest.raises(StartupError, match="no option `colour`"):
        LLM(SMOLLM2, colour="red")
    with pytest.raises(StartupError, match="--quantization is not implemented"):
        LLM(SMOLLM2, quantization="awq")
