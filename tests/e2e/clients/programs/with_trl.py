"""Generates and scores with TRL's VLLMClient, before and after the server takes other weights."""

import json
import sys
from pathlib import Path

import requests
from trl.generation.vllm_client import VLLMClient

given = json.loads(sys.argv[1])
client, prompts, asked = VLLMClient(given["url"]), given["prompts"], given["asked"]


def calls():
    answers = client.generate(prompts, **asked)
    starts = [prompt for prompt in prompts for _ in range(asked["n"])]
    sequences = [start + ids for start, ids in zip(starts, answers["completion_ids"], strict=True)]
    return {
        "ids": answers,
        "tokens_route": client.generate(prompts, features=[None] * len(prompts), **asked),
        "text": client.generate([given["text"]], **asked),
        "chat": client.chat([[{"role": "user", "content": given["text"]}]], **asked),
        "regex": client.generate([given["text"]], structured_outputs_regex="[0-9]{9}", **asked),
        "scores": client.get_sequence_logprobs(sequences, list(map(len, starts)), chunk_size=3),
    }


result = {"config": client.get_server_info(), "world_size": client.get_world_size(), "first": calls()}
# The client's own update needs a GPU.
requests.post(f"{given['url']}/update_weights", json={"weight_dir": given["second"]}).raise_for_status()
client.reset_prefix_cache()
Path("result.json").write_text(json.dumps(result | {"second": calls()}))
