"""Times pushes of a model's weights over NCCL, from this process to a server that it starts.

Both are on one GPU, so NCCL carries the bytes through loopback sockets. They are packed as TRL packs them.
"""

import argparse
import asyncio
import base64
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.deploy.bench.command import PRESETS, count
from samebits.deploy.bench.machine import device_name, versions
from samebits.deploy.bench.report import check_path, save
from samebits.deploy.smoke.endpoint import Endpoint, Json
from samebits.errors import SamebitsError, StartupError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.pushes.nccl import Nccl
from samebits.workers.pushes.protocol import CHUNK_BYTES, broadcasts

LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_IB_DISABLE": "1"}
OWN_HOST = {"NCCL_HOSTID": "trainer"}  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts

# It answers nothing, so it needs neither graphs nor a cache to speak of.
_SERVER_FLAGS = (
    "--port 0 --enable-weight-updates --weight-push-timeout 60 --load-format dummy --skip-tokenizer-init "
    "--enforce-eager --max-model-len 64 --num-gpu-blocks-override 16 --log-level info"
)
_PATIENCE = 600  # seconds


@contextmanager
def _server(folder: Path) -> Iterator[str]:
    """Gives its URL, which it reads in the log. The log goes on to stderr."""
    command = [sys.executable, "-m", "samebits", "serve", str(folder), *_SERVER_FLAGS.split()]
    environment = os.environ | {"RAY_ADDRESS": "", "NCCL_HOSTID": "server"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        copier = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if serving := re.search(r"Serving .* at (http://\S+)/v1$", line):
                    break
            else:
                raise StartupError("The server did not start. Its log is above.")
            copier.start()
            yield serving[1]
        finally:
            process.terminate()
            if copier.is_alive():
                copier.join()


def _parameters(folder: Path, device: str, *, random: bool) -> dict[str, Tensor]:
    auto: Any = AutoModelForCausalLM
    if random:
        with torch.device(device):
            model = auto.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    else:
        model = auto.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    return {name: parameter.data for name, parameter in model.named_parameters()}


def _send(nccl: Nccl, tensors: Sequence[Tensor], chunk_bytes: int) -> None:
    contents = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    for pieces in broadcasts(map(len, contents), chunk_bytes):
        buffer = contents[0].new_empty(pieces[-1].offset + pieces[-1].length)
        for tensor, start, offset, length in pieces:
            buffer[offset : offset + length] = contents[tensor][start : start + length]
        nccl.broadcast(buffer, 0)


async def _post(
    server: Endpoint, route: str, body: Json, meanwhile: Callable[[], None] | None = None
) -> Json:
    """If the server refuses, `meanwhile` never leaves NCCL. So it has a thread that no exit waits for."""
    thread = threading.Thread(target=meanwhile, daemon=True)
    thread.start()
    async with server.open(route, body) as response:
        reply: Json = await response.json()
    thread.join()
    return reply


async def _pushes(
    url: str, nccl: Nccl, tensors: Mapping[str, Tensor], args: argparse.Namespace, report: Json
) -> None:
    unique_id = nccl.new_unique_id()
    group = {"nccl_unique_id_b64": base64.b64encode(unique_id).decode(), "rank_offset": 1, "world_size": 2}
    group |= {"packed": True, "packed_buffer_size_bytes": args.chunk_bytes}
    announced = {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }
    send = partial(_send, nccl, list(tensors.values()), args.chunk_bytes)
    async with Endpoint(url, os.environ.get("VLLM_API_KEY"), _PATIENCE) as server:
        join = partial(nccl.join, unique_id, 0, 2)
        joined = await _post(server, "/init_weight_transfer_engine", {"init_info": group}, join)
        report["fingerprint_before"] = joined["system_fingerprint"]
        print("transfer s  update s  total s  fingerprint")
        for _ in range(args.runs):
            start = time.perf_counter()
            await _post(server, "/start_weight_update", {})
            await _post(server, "/update_weights", {"update_info": announced}, send)
            sent = time.perf_counter()
            fingerprint = (await _post(server, "/finish_weight_update", {}))["system_fingerprint"]
            transfer, update = sent - start, time.perf_counter() - sent
            print(f"{transfer:>10.2f}  {update:>8.2f}  {transfer + update:>7.2f}  {fingerprint}", flush=True)
            run = {"transfer_seconds": transfer, "update_seconds": update, "fingerprint": fingerprint}
            report["runs"].append(run)
            save(report, args.json)


def _measure(args: argparse.Namespace) -> None:
    check_path(args.json)
    os.environ.update(LOOPBACK | OWN_HOST)
    nccl, device = Nccl(), "cuda" if torch.cuda.is_available() else "cpu"
    folder = PRESETS.get(args.model) or locate(args.model, weights=True)
    with _server(folder) as url:
        tensors = _parameters(folder, device, random=args.model in PRESETS)
        size, name = sum(tensor.nbytes for tensor in tensors.values()), device_name(device)
        print(f"{args.model}, {size / 2**30:.2f} GiB in bf16, on {name}\n")
        report = {"model": args.model, "bytes": size, "device": name, "versions": versions(), "runs": []}
        asyncio.run(_pushes(url, nccl, tensors, args, report))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="qwen3-8b", help="a preset, name or folder (default: %(default)s)")
    add("--runs", type=count, default=2, metavar="N", help="pushes to time (default: 2)")
    add("--chunk-bytes", type=count, default=CHUNK_BYTES, metavar="N", help="in a broadcast (default: 1 GiB)")
    add("--json", type=Path, metavar="FILE", help="also write the figures, the device and the versions")
    try:
        _measure(parser.parse_args(argv))
    except (SamebitsError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
