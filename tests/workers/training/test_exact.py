"""A transformers model after `make_exact`, against an engine."""

import copy
from functools import cache

import pytest
import torch
import transformers

from samebits import RequestError, StartupError, make_exact, served_weights, token_logprobs
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import UNQUANTISED, quick_or_slow, tiny_checkpoint
from tests.support.engine import DENSE, LATENT
from tests.support.exact import answer_logprobs, exact_model, multimodal_model, padded, stock_model, with_lora
from tests.support.rollouts import TEMPERATURES, roll_out, serve, tiny_model

IDS = torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]])


@cache
def served(family):
    with serve(tiny_checkpoint(family)) as engine:
        return roll_out(engine)


def served_with(family, weights, device="cpu"):
    with serve(tiny_checkpoint(family), device=device, enforce_eager=True) as engine:
        engine.stage_weights({name: tensor.cpu() for name, tensor in weights})
        engine.commit_weights()
        return roll_out(engine)


def gradients(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in trained])


@pytest.mark.parametrize("family", quick_or_slow(UNQUANTISED))
def test_no_gap_before_a_step_or_after_it_from_the_saved_folder(family, tmp_path):
    model = stock_model(family)
    kind, parameters = type(model), list(model.parameters())
    with torch.no_grad():
        assert not same_bits(answer_logprobs(model, served(family)), served(family).logprobs)  # the control
    assert make_exact(model) is model and type(model) is kind
    assert all(ours is its for ours, its in zip(model.parameters(), parameters, strict=True))
    logprobs = answer_logprobs(model, served(family), "left")
    assert_same_bits(logprobs.detach(), served(family).logprobs)

    logprobs.mean().backward()
    assert all(parameter.grad.any() for parameter in parameters)
    torch.optim.SGD(parameters, lr=0.01).step()
    model.save_pretrained(tmp_path)
    with serve(tmp_path) as engine, torch.no_grad():
        after = roll_out(engine)
        assert not same_bits(after.prompt_logprobs, served(family).prompt_logprobs)
        assert_same_bits(answer_logprobs(model, after), after.logprobs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sequences_packed_by_position_ids_under_autocast(dtype):
    rollouts, model = served(LATENT), exact_model(LATENT, dtype)
    ids = torch.tensor([[token for prompt in rollouts.prompts for token in prompt]])
    positions = torch.cat([torch.arange(len(prompt)) for prompt in rollouts.prompts])[None]

    def scores(**given):
        with torch.inference_mode(), torch.autocast("cpu"):
            return token_logprobs(model(ids, **given).logits[0, :-1], ids[0, 1:])[positions[0, 1:] > 0]

    assert_same_bits(scores(position_ids=positions), rollouts.prompt_logprobs)
    assert not same_bits(scores(), rollouts.prompt_logprobs)


def test_labels_logits_to_keep_and_the_other_outputs_are_as_in_transformers():
    stock, model = stock_model("mixtral"), exact_model("mixtral")
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
    asked = {"labels": IDS.where(mask == 1, -100), "output_router_logits": True, "output_hidden_states": True}
    ours, theirs = model(IDS, mask, **asked), stock(IDS, mask, **asked)
    for name in ("loss", "aux_loss"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=0.02, atol=0)
    for name in ("hidden_states", "router_logits"):
        assert [(x.shape, x.dtype) for x in ours[name]] == [(x.shape, x.dtype) for x in theirs[name]]
    logits = ours.logits.detach()
    with torch.no_grad():
        for kept, expected in [
            (2, logits[:, 2:]),
            (torch.tensor([2, 0]), logits[:, [2, 0]]),
            (torch.tensor([[1], [2]]), logits[[0, 1], [1, 2]][:, None]),
            (mask == 1, logits[mask == 1]),
        ]:
            assert_same_bits(model(IDS, mask, logits_to_keep=kept).logits, expected)
        embedded = model.get_input_embeddings()(IDS)
        assert_same_bits(model(inputs_embeds=embedded, attention_mask=mask, return_dict=False)[0], logits)


def test_a_multimodal_model_adds_its_routers_loss():
    model = make_exact(multimodal_model("qwen3_5_moe_text"))
    plain, balanced = (model(IDS, labels=IDS, output_router_logits=on) for on in (False, True))
    added = model.config.text_config.router_aux_loss_coef * balanced.aux_loss
    assert balanced.loss == plain.loss + added != plain.loss


def test_a_multimodal_model_generates_with_its_positions_of_several_axes():
    model, mask = make_exact(multimodal_model("qwen3_5_text")), torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
    ids = model.generate(IDS, attention_mask=mask, max_new_tokens=2, use_cache=False)
    logits = model(ids, torch.nn.functional.pad(mask, (0, 2), value=1)).logits
    assert ids[:, -2:].equal(logits[:, -3:-1].argmax(-1))


def test_scoring_labels_gives_the_same_logprobs_with_the_entropy_and_its_gradient():
    model, (inputs, labels) = exact_model("granitemoe"), padded(served("granitemoe"), "left")
    scored = labels[:, 1:] != -100
    found = model(**inputs, labels=labels, logprobs_temperature=0.7)
    logits = model(**inputs).logits[:, :-1]
    logprobs = token_logprobs(logits, inputs["input_ids"][:, 1:], 0.7).where(scored, 0)
    entropy = torch.distributions.Categorical(logits=logits / 0.7).entropy().where(scored, 0)
    assert_same_bits(found.logprobs.detach(), logprobs.detach())
    torch.testing.assert_close(found.entropy, entropy)
    ours = gradients(model, (found.logprobs + 3 * found.entropy).sum())
    expected = gradients(model, (logprobs + 3 * entropy).sum())
    assert (ours - expected).norm() < 0.02 * expected.norm()

    nothing = model(**inputs, labels=torch.full_like(labels, -100), logprobs_temperature=0.7)
    assert not gradients(model, nothing.logprobs.sum()).any()


def test_gradients_are_those_of_the_trainable_model():
    family = "llama"
    model, twin = exact_model(family), tiny_model(family)
    answer_logprobs(model, served(family)).sum().backward()
    twin(served(family).batch_for(twin)).sum().backward()
    for name, parameter in twin.named_parameters():
        # They round the residual's gradient at different places.
        assert (model.get_parameter(name).grad - parameter.grad).norm() < 0.03 * parameter.grad.norm(), name


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", [LATENT, pytest.param("gemma4_text", marks=pytest.mark.slow)])
def test_gradient_checkpointing_of_a_copy_recomputes_each_layer_with_the_same_bits(
    family, reentrant, monkeypatch
):
    model, rollouts = exact_model(family).train(), served(family)
    twin, runs = copy.deepcopy(model), []
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    read = twin.exact_binding.layer_reader
    monkeypatch.setattr(twin.exact_binding, "layer_reader", lambda *at: runs.append(at[1]) or read(*at))
    logprobs = answer_logprobs(twin, rollouts)
    assert_same_bits(logprobs.detach(), rollouts.logprobs)
    assert_same_bits(
        gradients(twin, logprobs.sum()), gradients(model, answer_logprobs(model, rollouts).sum())
    )
    layers = list(range(model.config.num_hidden_layers))
    assert runs == layers + layers[::-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        (DENSE, True),
        ("granitemoe", False),
        (LATENT, False),
        ("gpt_oss", False),
        ("gemma4_text", False),
        ("qwen3_5_text", False),
    ],
)
def test_inductor_keeps_the_bits_in_one_graph(family, lora):
    model = with_lora(exact_model(family)) if lora else exact_model(family)
    model.train()
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        found = answer_logprobs(torch.compile(model, fullgraph=True), served(family), "left")
        fused = gradients(model, found.sum())
    expected = answer_logprobs(model, served(family))
    assert_same_bits(found.detach(), expected.detach())
    eager = gradients(model, expected.sum())
    assert (fused - eager).norm() <= 0.02 * eager.norm()
    sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    for ours, its in zip(fused.split(sizes), eager.split(sizes), strict=True):
        assert (ours - its).norm() <= 0.2 * its.norm()  # a small parameter's fault hides in the whole


@pytest.mark.parametrize(
    ("family", "settings", "device"),
    [
        ("llama", {"target_modules": ["k_proj", "up_proj", "lm_head"], "modules_to_save": ["norm"]}, "cpu"),
        (LATENT, {"use_rslora": True}, "cpu"),
        *(pytest.param(name, {}, "cpu", marks=pytest.mark.slow) for name in ("qwen3_5_text", "gemma4_text")),
        pytest.param(LATENT, {}, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_lora_is_merged_as_it_is_served(family, settings, device):
    model = with_lora(exact_model(family), **settings).to(device)
    rollouts = served_with(family, served_weights(model), device)
    assert not same_bits(rollouts.prompt_logprobs, served(family).prompt_logprobs)
    logprobs = answer_logprobs(model, rollouts, device=device)
    assert_same_bits(logprobs.detach(), rollouts.logprobs)
    assert gradients(model, logprobs.sum()).isfinite().all()
    with model.disable_adapter(), torch.no_grad():
        assert_same_bits(answer_logprobs(model, served(family), device=device), served(family).logprobs)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_the_merge_and_its_gradients_agree_with_peft_for_matrices_and_stacked_experts(family, settings):
    model = make_exact(
        with_lora(stock_model(family), lora_alpha=50, **settings)
    )  # far above the rounding of W
    binding, base = model.exact_binding, model.get_base_model()
    layer = base.model.layers[0]
    for name, wrapper in [
        ("self_attn.q_proj.weight", layer.self_attn.q_proj),
        (f"mlp.experts.{layer.mlp.experts.parameter_name}", layer.mlp.experts),
        (f"mlp.experts.{layer.mlp.experts.base_layer.parameter_name}", layer.mlp.experts.base_layer),
    ]:
        ours = binding.tensor(base, f"model.layers.0.{name}").float()
        update = wrapper.get_delta_weight("default")
        theirs = getattr(wrapper.get_base_layer(), name.rpartition(".")[2]) + update
        assert (ours - theirs).norm() < 0.02 * update.norm()
        factors, grad = [wrapper.lora_A.default.weight, wrapper.lora_B.default.weight], torch.randn_like(ours)
        pairs = zip(*(torch.autograd.grad(x, factors, grad) for x in (ours, theirs)), strict=True)
        assert all((found - expected).norm() < 0.01 * expected.norm() for found, expected in pairs)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"lora_dropout": 0.1}, "lora_dropout"),
        ("llama", {"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
        ("llama", {"target_modules": ["embed_tokens"]}, "Embedding on model.embed_tokens"),
        ("qwen2", {"modules_to_save": ["lm_head"]}, "tied embed_tokens or lm_head"),
    ],
)
def test_an_adapter_that_cannot_be_exact_is_refused_in_either_order(family, settings, named):
    with pytest.raises(StartupError, match=named):
        make_exact(with_lora(stock_model(family), **settings))
    later = with_lora(exact_model(family), **settings)
    with pytest.raises(StartupError, match=named):
        later(IDS)
    with pytest.raises(StartupError, match=named):
        dict(served_weights(later))


def test_a_learned_prompt_is_not_left_out_of_the_served_weights():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(StartupError, match="PROMPT_TUNING"):
        served_weights(peft.get_peft_model(exact_model(DENSE), config))


def test_a_model_that_cannot_be_exact_is_refused_by_name():
    surplus = stock_model(DENSE)
    surplus.model.layers[0].extra = torch.nn.Linear(1, 1)
    for model, named in [
        (stock_model(DENSE, attention_dropout=0.1), "attention_dropout"),
        (stock_model("mixtral", router_jitter_noise=0.1), "router_jitter_noise"),
        (stock_model(DENSE, hidden_act="gelu"), "^The model's config sets hidden_act"),
        (stock_model(DENSE, torch.float16), "float16"),
        (surplus, "model.layers.0.extra.weight"),
        (transformers.AutoModel.from_pretrained(tiny_checkpoint("llama")), "not a LlamaModel"),
    ]:
        with pytest.raises(StartupError, match=named):
            make_exact(model)

    resized = exact_model(DENSE)
    resized.resize_token_embeddings(400, mean_resizing=False)
    with pytest.raises(StartupError, match="after you have resized"):
        resized(IDS)
    assert make_exact(resized)(IDS).logits.shape == (2, 4, 400)


def test_bad_input_is_refused_by_name():
    model, logits = exact_model(DENSE), torch.zeros(2, 4, 384)
    for call, named in [
        (lambda: model(IDS, torch.ones(2, 1, 4, 4)), "attention_mask must"),
        (lambda: model(IDS, torch.zeros(2, 4)), "no token"),
        (lambda: model(IDS, position_ids=torch.tensor([[0, 1, 3, 4]])), "position_ids must"),
        (lambda: model(IDS, position_ids=torch.arange(3)[None]), "position_ids must have the shape"),
        (lambda: model(IDS, position_ids=torch.arange(12).view(3, 1, 4)), "axes of position_ids"),
        (lambda: model(torch.ones(1, 2049, dtype=torch.long)), "2048 positions"),
        (lambda: model(IDS, logprobs_temperature=1), "needs labels"),
        (lambda: model.generate(IDS, max_new_tokens=1), "no KV cache"),
        (lambda: token_logprobs(logits.bfloat16(), IDS), "fp32"),
        (lambda: token_logprobs(logits, IDS[:, 1:]), "for each row"),
        (lambda: token_logprobs(logits, IDS - 105), "one is -100"),
        (lambda: token_logprobs(logits, IDS, TEMPERATURES), "4 values for 2"),
    ]:
        with pytest.raises(RequestError, match=named):
            call()
    greedy = model.generate(IDS, max_new_tokens=1, use_cache=False)[:, -1]
    assert greedy.equal(model(IDS).logits[:, -1].argmax(-1))
