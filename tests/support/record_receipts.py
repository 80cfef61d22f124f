"""Record receipts on a GPU, for tests/golden to replay on any machine. They are never recorded again.

python -m tests.support.record_receipts tests/golden/receipts [NAMES...]

The name `sampler` records receipts that depend on each rule of the sampler. A CPU may record those.
"""

import argparse
import json
import platform
import random
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from samebits import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import FAMILIES, SMOLLM2, tiny_checkpoint
from tests.support.receipt_files import write_byte_tokenizer

SAMPLER = "sampler"
NAMES = ["smollm2", *FAMILIES, SAMPLER]
PROCESSED = "qwen2"  # the one that is recorded with processed logprobs
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "population": {"type": "integer"}},
    "required": ["city", "population"],
    "additionalProperties": False,
}


def model_of(name):
    return SMOLLM2 if name == "smollm2" else str(tiny_checkpoint("llama" if name == SAMPLER else name))


def params(**given):
    return SamplingParams(**{"max_tokens": 16, "return_receipt": True} | given)


def real_answers(llm):
    cases = [
        ("Once upon a time", params(seed=42, max_tokens=24)),  # the tests change this one
        ("The capital of France is", params(temperature=0, logprobs=5)),
        ("def fibonacci(n):", params(temperature=0.6, top_k=20, top_p=0.9, seed=2**63 - 1, n=2)),
        ("Mon café préféré est", params(temperature=1.2, min_p=0.05, seed=-7, **PENALTIES)),
        ("One, two, three,", params(temperature=0, stop=["six"])),
        ("Yes or no?", params(seed=3, logit_bias={2: 30, 198: -2.5}, min_tokens=5)),
        ("Water boils at 100 degrees.", params(max_tokens=0, prompt_logprobs=2)),
        ("My favourite animal is", params(temperature=0.8)),
    ]
    if find_spec("llguidance"):
        schema = StructuredOutputsParams(json=CITY)
        cases.append(("A city, as JSON:", params(seed=5, max_tokens=32, structured_outputs=schema)))
    else:
        print("llguidance is not installed, so no answer has a grammar.", flush=True)
    question = [{"role": "user", "content": "What is 2 + 2?"}]
    results = llm.generate(*map(list, zip(*cases, strict=True)), use_tqdm=False)
    return results + llm.chat(question, params(temperature=0.3, seed=1, max_tokens=24), use_tqdm=False)


def tiny_answers(llm):
    text = random.Random(0).choices(range(llm.info.vocab_size), k=520)
    cases = [
        (text[:5], params(seed=42, ignore_eos=True)),  # the tests change this one
        (text[10:40], params(temperature=0, logprobs=3, prompt_logprobs=1)),
        (text[50:51], params(temperature=0.7, top_k=40, top_p=0.9, seed=-(2**63), n=2, logprobs=2)),
        (text[60:80], params(min_p=0.02, seed=9, logit_bias={2: 9, 7: -1.5}, min_tokens=6, **PENALTIES)),
        (text[:505], params(seed=1, ignore_eos=True)),  # across the edge of a chunk of keys
    ]
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in cases]
    return llm.generate(prompts, [each for _, each in cases], use_tqdm=False)


def sampler_answers(llm):
    a, b, c = llm.get_tokenizer().encode("abc")
    prompt = "".join(random.Random(0).choices([chr(code) for code in range(32, 127)], k=60)) + "a"
    long = {"max_tokens": 80, "seed": 1, "ignore_eos": True}
    letters = StructuredOutputsParams(regex="[a-z]+")
    few = {"allowed_token_ids": list(range(3, 15))}  # so that tokens repeat, and some logits are negative

    # Large biases round the first token's two best logits to one number.
    [probe] = llm.generate(prompt, params(max_tokens=1, temperature=0, logprobs=2), use_tqdm=False)
    (best, first), (next_best, second) = probe.outputs[0].logprobs[0].items()
    tie = {
        "logit_bias": {best: 90, next_best: 90 + first.logprob - second.logprob},
        "max_tokens": 1,
        "seed": 1,
    }

    cases = [
        params(**long, temperature=0.5, n=2),
        params(**long, top_k=5),
        params(**long, top_p=0.3),
        params(**long, min_p=0.3),
        params(**long, temperature=1.5, min_p=0.05, top_k=30, top_p=0.7, **PENALTIES),
        params(**long, **few, repetition_penalty=3, logit_bias={3: 2, 4: -1, 5: 4}),
        params(**long, temperature=0.2, repetition_penalty=3),
        params(**long, **few, frequency_penalty=0.5),
        params(**long, temperature=0.3, presence_penalty=2),
        params(**long, allowed_token_ids=[a, b, c], bad_words=["c", "aba"], temperature=5),
        params(seed=1, logit_bias={b: 50}, bad_words=["ab"]),
        params(seed=1, logit_bias={2: 50}, min_tokens=70, max_tokens=80),
        params(**long, structured_outputs=StructuredOutputsParams(regex="[a-z]{70}"), min_tokens=75),
        params(**tie, temperature=0),
        params(**tie, top_k=1),
        params(**tie, temperature=0.99e-5, n=4),
        params(**tie, temperature=1e-5, n=4),
        params(seed=1, structured_outputs=letters, logit_bias={2: 50}, min_tokens=9),
        params(seed=1, structured_outputs=letters, allowed_token_ids=[a, b, c], bad_words=["c"]),
        params(seed=1, stop=["a"], logit_bias={a: 50}, min_tokens=5),
        params(**long, stop=["ab"], allowed_token_ids=[a, b, 2], bad_words=["ab"], temperature=5),
    ]
    return llm.generate([prompt] * len(cases), cases, use_tqdm=False)


def processed_sampler_answers(llm):
    """The order of the penalties changes only a rounding, which shows in these logprobs and in no token."""
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.03, "presence_penalty": 0.7}
    case = params(max_tokens=80, seed=1, allowed_token_ids=list(range(3, 15)), top_k=9, **penalties)
    return llm.generate("abc", case, use_tqdm=False)


def answers(name, device, cases, *, processed, tokenizer=None):
    with LLM(
        model_of(name),
        device=device,
        max_model_len=1280,
        max_num_seqs=8,
        num_gpu_blocks_override=256,
        tokenizer=tokenizer,
        skip_tokenizer_init=name not in ("smollm2", SAMPLER),
        logprobs_mode="processed_logprobs" if processed else "raw_logprobs",
    ) as llm:
        return cases(llm)


def record(name, device, origin, path):
    if name == SAMPLER:
        with tempfile.TemporaryDirectory() as folder:
            write_byte_tokenizer(Path(folder))
            results = answers(name, device, sampler_answers, processed=False, tokenizer=folder)
            results += answers(name, device, processed_sampler_answers, processed=True, tokenizer=folder)
    else:
        cases = real_answers if name == "smollm2" else tiny_answers
        results = answers(name, device, cases, processed=name == PROCESSED)
    receipts = [choice.receipt | {"recorded_on": origin} for result in results for choice in result.outputs]
    with path.open("x") as file:
        file.writelines(json.dumps(receipt, separators=(",", ":")) + "\n" for receipt in receipts)


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Record receipts on a GPU.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}; by default all")
    args = parser.parse_args(arguments)
    paths = {name: args.folder / f"{name}.jsonl" for name in args.names or NAMES}
    for name, path in paths.items():
        if name not in NAMES:
            parser.error(f"there is no model {name}. Choose from {', '.join(NAMES)}.")
        if path.exists():
            parser.error(f"{path} exists, and receipts are never recorded again. Name another folder.")
    gpu = torch.cuda.is_available()
    if not gpu and list(paths) != [SAMPLER]:
        parser.error("recording needs a GPU: a CPU's receipts would only be checked against themselves.")
    libraries = "torch", "triton" if gpu else "numba", "transformers"
    origin = {name: str(import_module(name).__version__) for name in libraries}
    origin |= {"cuda": torch.version.cuda, "python": platform.python_version()}
    origin["device"] = torch.cuda.get_device_name() if gpu else f"CPU ({platform.machine()})"
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        record(name, "cuda" if gpu else "cpu", origin, path)
        print(f"Recorded {path}", flush=True)


if __name__ == "__main__":
    main()
