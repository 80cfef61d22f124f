"""Record answers on a GPU, for tests/golden to recompute on any machine.

python -m tests.support.record_answers tests/golden/answers [NAMES...]
python -m tests.support.record_answers tests/golden/groups [NAMES...] --groups
"""

import argparse
import json
import platform
import random
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Tokenizer

from samebits.kernels.cuda import prefixes
from samebits.workers.checkpoints.locate import locate
from samebits.workers.models.spec_reader import read_spec
from tests.support.checkpoints import FAMILIES
from tests.support.recording import REAL_MODELS, compute, model_of

PROSE = Path(__file__).parents[2] / "docs" / "internals" / "arithmetic.md"
LONGEST_PROMPT = 1100


def text_for(name):
    """Token ids to cut prompts from. Real weights get real text, which gives them their usual activations."""
    folder = locate(model_of(name), weights=False)
    if (path := folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(path)).encode(PROSE.read_text(encoding="utf-8")).ids[:LONGEST_PROMPT]
    return random.Random(0).choices(range(read_spec(folder).vocab_size), k=LONGEST_PROMPT)


def waves_from(text):
    def request(prompt, **sampling):
        return {"prompt": prompt, "sampling": {"max_tokens": 12, "logprobs": 5} | sampling}

    together = [
        request(text),
        request(text[40:41], temperature=1.0, seed=1),
        request(text[100:124], temperature=0.6, seed=42, top_k=20, prompt_logprobs=2),
        request(text[200:209], temperature=1.3, seed=-5, choice=1, top_p=0.9),
        request(text[300:317], temperature=0.8, seed=7, top_k=50, top_p=0.95, min_p=0.02),
    ]
    # These decode across the edges of 512-key chunks. Their prompts are cached by now, which spares a CPU.
    across_chunks = [request(text[:506], temperature=1.0, seed=3, min_p=0.05), request(text[:1018])]
    return [together, across_chunks]


def groups_from(text):
    """Samples whose prompts end within a block and with a chunk. The second prompt begins as the first."""
    sampling = {"max_tokens": 8, "temperature": 1.0, "seed": 5, "logprobs": 1}
    return [
        [{"prompt": text[:length], "sampling": sampling | {"choice": choice}} for choice in range(8)]
        for length in (700, 1024)
    ]


def record(name, device, groups=False):
    waves = (groups_from if groups else waves_from)(text_for(name))
    with patch.object(prefixes, "prefix_jobs", wraps=prefixes.prefix_jobs) as planned:
        fingerprint, answers, stats = compute(name, waves, device=device)
    return {
        "model": name,
        "graph_replays": stats.graph_replays,
        "steps_with_shared_prefixes": planned.call_count,
        "fingerprint": fingerprint,
        "waves": waves,
        "answers": answers,
    }


def main(arguments=None):
    known = [*REAL_MODELS, *FAMILIES]
    parser = argparse.ArgumentParser(description="Record answers on a GPU.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; by default all but granite-3.1")
    parser.add_argument("--groups", action="store_true", help="several samples of each prompt")
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"there is no model {unknown[0]}. Choose from {', '.join(known)}.")
    if not torch.cuda.is_available():
        parser.error("recording needs a GPU: a CPU's answers would only be checked against themselves.")
    versions = {name: import_module(name).__version__ for name in ("torch", "triton", "transformers")}
    versions |= {"cuda": torch.version.cuda, "python": platform.python_version()}
    origin = {"device": torch.cuda.get_device_name(), "versions": versions}
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or [name for name in known if name != "granite-3.1"]:
        path = args.folder / f"{name}.json"
        path.write_text(json.dumps(origin | record(name, "cuda", args.groups), separators=(",", ":")) + "\n")
        print(f"Recorded {path}", flush=True)


if __name__ == "__main__":
    main()
