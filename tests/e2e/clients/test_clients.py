"""lm-eval and guidellm, as they are published, against a live server. `make test-clients` installs them."""

import json

import pytest

from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM2
from tests.support.clients import MARKS, run
from tests.support.server import Server

pytestmark = MARKS

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Egypt": "Cairo",
    "the Russian Federation": "Moscow",
    "Peru": "Lima",
    "the United Kingdom": "London",
    "Kenya": "Nairobi",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 4},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def folder():
    return locate(SMOLLM2, weights=True)


@pytest.fixture(scope="module")
def server(folder):
    with Server(SMOLLM2, "--max-model-len", "512") as started:
        yield started.ready()


def evaluate(server, scratch, batch_size):
    """For each task, what the model said of each sample; and the scores."""
    cities = list(CAPITALS.values())
    samples = [
        {"country": country, "choices": (cities * 2)[index : index + 4], "answer": 0}
        for index, country in enumerate(CAPITALS)
    ]
    (scratch / "capitals.jsonl").write_text("\n".join(map(json.dumps, samples)))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}}}
        shared = {"task": name, "test_split": "test", "doc_to_text": "The capital of {{country}} is"}
        (scratch / f"{name}.yaml").write_text(json.dumps(source | shared | task))
    model = f"model={SMOLLM2},base_url={server.url}/v1/completions,tokenizer_backend=remote,max_retries=1"
    output = scratch / f"{server.process.pid}-{batch_size}"
    flags = f"--model local-completions --tasks choose,write --batch_size {batch_size} --log_samples".split()
    run(scratch, "lm_eval", *flags, "--model_args", model, "--include_path", scratch, "--output_path", output)

    def responses(name):
        [path] = output.rglob(f"samples_{name}_*.jsonl")
        return {
            sample["doc_id"]: sample["resps"] for sample in map(json.loads, path.read_text().splitlines())
        }

    [results] = output.rglob("results_*.json")
    return {name: responses(name) for name in TASKS}, json.loads(results.read_text())["results"]


def test_lm_eval_gets_the_same_logprobs_at_batch_sizes_1_and_16(server, tmp_path):
    (alone, scores), (batched, _) = (evaluate(server, tmp_path, size) for size in (1, 16))
    assert alone == batched
    assert len({logprob for sample in alone["choose"].values() for [[logprob, _]] in sample}) == 32
    assert scores["choose"]["acc,none"] > 0.5
    assert "Paris" in alone["write"][0][0][0]


def test_without_invariance_it_does_not(folder, tmp_path):
    with Server(SMOLLM2, "--no-invariant", "--max-model-len", "512") as control:
        (alone, _), (batched, _) = (evaluate(control.ready(), tmp_path, size) for size in (1, 16))
    assert alone["choose"] != batched["choose"]


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_completes_every_request(server, folder, tmp_path, route):
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": "kind=max_requests,count=8",
        "--tokenizer": f"kind=hf_auto,model={folder}",
        "--data": "kind=synthetic_text,prompt_tokens=16,output_tokens=8",
        "--output": "kind=json,path=report.json",
    }
    run(
        tmp_path,
        "guidellm",
        "run",
        "--disable-progress",
        *(word for pair in options.items() for word in pair),
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (8, [], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 8
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
