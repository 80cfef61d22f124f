"""One of two ranks that train against a server: RANK FAMILY URL FOLDER MODE... It writes what it saw."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from samebits import ExactGRPOTrainer, make_exact, served_weights
from tests.support.exact import stock_model, with_lora
from tests.support.grpo import GAP, grpo, logged


def shard(model, param_dtype, *, ends):
    """With `ends`, as accelerate does on GPUs: the embedding, the final norm and the head are units too."""
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(param_dtype)}
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    units, embedding, tail = list(base.model.layers), base.model.embed_tokens, [base.model.norm, base.lm_head]
    if ends:
        units += [[tail[0], embedding, tail[1]]] if base.config.tie_word_embeddings else [embedding, tail]
    for module in [*units, model]:
        fully_shard(module, **options)


def train(family, mode, url, folder):
    model = with_lora(stock_model(family)) if "lora" in mode else stock_model(family)
    if "ends" in mode:  # otherwise the trainer does it, after the sharding
        make_exact(model)
    if "fsdp" in mode:
        shard(model, torch.bfloat16 if "bf16" in mode else None, ends="ends" in mode)
    trainer = grpo(ExactGRPOTrainer, model, folder, {"ddp_backend": "gloo"}, server_url=url)
    if "fsdp" in mode:  # on CPUs accelerate would put DDP around it
        trainer.accelerator.prepare_model = lambda model, **_: model
    before = dict(served_weights(model))
    trainer.train()
    after = dict(served_weights(model))
    return {
        "gaps": logged(trainer, GAP),
        "first_norm": logged(trainer, "grad_norm")[0],
        "wrapper": type(trainer.model_wrapped).__name__,
        "sharded": all(
            isinstance(each, DTensor) and each.to_local().numel() < each.numel()
            for each in model.parameters()
        ),
        "changed": sum(not tensor.equal(before[name]) for name, tensor in after.items()),
        "sum": sum(tensor.double().sum().item() for tensor in after.values()),
    }


if __name__ == "__main__":
    rank, family, url, folder, *modes = sys.argv[1:]
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
    found = {mode: train(family, mode, url, Path(folder, mode)) for mode in modes}
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
