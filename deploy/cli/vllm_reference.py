"""Prints docs/reference/vllm.md, from the table of vLLM's flags."""

from itertools import groupby

from samebits.cluster.options.combined import VLLM_FLAGS
from samebits.cluster.options.vllm import harmless_values
from samebits.cluster.options.vllm_table import SHORT_FLAGS, Flag
from samebits.deploy.cli.reference import table

_INTRODUCTION = """\
<!-- `make docs` writes this page. Edit cluster/options/vllm_table.py instead. -->

# Coming from vLLM

Write `samebits serve` in the place of `vllm serve`, or import `LLM` from `samebits`. A flag of vLLM 0.35 is
then treated in one of four ways, and so is the keyword of `LLM` or the Ray Serve argument of that name.

| the flag | what happens |
|---|---|
| is one of samebits' [options](options.md) | it works |
| asks for nothing new | it is accepted in silence |
| only tunes vLLM's insides | it is ignored, and one log line names all such flags |
| asks for what is not implemented | the start fails, and one message names all such flags |

A switch that is off, a keyword that is `None`, an empty value such as `{}`, and a value in brackets below ask
for nothing new. A flag that is on neither page is an error.

## Spellings

- The model is the first argument, or `--model MODEL`.
- `--config FILE.yaml` takes flags from a file, with a line such as `max-model-len: 8192` for each. The file
  may name the `model`. A flag on the command line wins over the file.
- `--max-model-len` takes `32k` (32,000), `32K` (32,768) and `auto`, which is the default.
- A JSON value may be given key by key, as in `--speculative-config.method ngram`.
- `--load-format safetensors` and `hf` mean `auto`. So do `fastsafetensors`, `instanttensor` and
  `runai_streamer`, which the log line names.
- `--hf-overrides` takes a JSON object, and no function. Its keys replace those at the top of config.json.
  A `text_config` in it is merged into the text model's, key by key.
- Flags cannot be abbreviated."""
_COLUMNS = {"accepted": "why", "ignored": "what they tune, or why", "refused": "why, or what to do instead"}


def page() -> str:
    parts = [_INTRODUCTION]
    for outcome, flags in groupby(VLLM_FLAGS.values(), lambda flag: flag.outcome):
        rows = [
            (", ".join(map(_entry, alike)), note) for note, alike in groupby(flags, lambda flag: flag.note)
        ]
        parts += [f"## {outcome.capitalize()}", table(("flags", _COLUMNS[outcome]), rows)]
    return "\n\n".join(parts)


def _entry(flag: Flag) -> str:
    names = " or ".join(f"`{name}`" for name in (flag.flag, SHORT_FLAGS.get(flag.name)) if name)
    values = ["on"] if flag.takes == "nothing" and "true" in flag.harmless else harmless_values(flag)
    return f"{names} [{', '.join(values)}]" if values else names


if __name__ == "__main__":
    print(page())
