"""The calls of prime-rl's orchestrator, under a checkpoint, a later one, and an adapter on that."""

import asyncio
import json
import sys
from pathlib import Path

import verifiers.v1 as vf
from prime_rl.configs.orchestrator import TrainSamplingConfig
from prime_rl.configs.shared import ClientConfig
from prime_rl.utils.client import InferencePool
from renderers import Qwen3RendererConfig
from verifiers.v1.clients import resolve_client
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.graph import prepare_turn

given = json.loads(sys.argv[1])


async def rollout(pool, client, step):
    """Two turns, of which the second goes on from the first one's token ids."""
    # All but the seed are what the orchestrator adds.
    extra = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": str(step), "seed": 1}
    config = TrainSamplingConfig(temperature=0.8, max_completion_tokens=6, extra_body=extra)
    sampling = vf.SamplingConfig(**config.to_sampling_args())
    trace, messages, turns = vf.Trace.model_construct(), [], []
    for text in ("Hello", "Go on"):
        messages.append(vf.UserMessage(content=text))
        turn = prepare_turn(trace, list(messages))
        response = await client.get_response(ChatDialect(), {"model": pool.model_name}, sampling, "a", turn)
        turn.commit(response)
        messages.append(response.message)
        tokens = response.tokens
        scores = await pool.score(tokens.prompt_ids + tokens.completion_ids)
        turns.append(tokens.model_dump() | {"scores": scores})
    info = await pool.admin_clients[0].get("/server_info")
    return {"turns": turns, "fingerprint": info.json()["system_fingerprint"]}


async def main():
    config = ClientConfig(base_url=f"{given['url']}/v1")
    renderer = Qwen3RendererConfig(thinking_retention="all")  # or a new question renders every turn anew
    pool = InferencePool(config, given["first"], "renderer", renderer_config=renderer)
    await pool.wait_for_ready(pool.model_name)
    client = resolve_client(pool.train_client)
    result = {"first": await rollout(pool, client, 0)}
    await pool.update_weights(Path(given["second"]), step=1)
    result["second"] = await rollout(pool, client, 1)
    await pool.update_weights(Path(given["adapter"]), lora_name="trained", step=2)
    pool.update_model_name("trained")
    result["adapter"] = await rollout(pool, client, 2)
    await client.close()
    await pool.stop()
    Path("result.json").write_text(json.dumps(result))


asyncio.run(main())
