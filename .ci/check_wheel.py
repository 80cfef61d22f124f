"""Checks that an installed wheel is whole and generates, with nothing taken from the editable checkout."""

import subprocess
import sys
from pathlib import Path

from samebits import LLM, SamplingParams

checkout, site = (Path(argument).resolve() for argument in sys.argv[1:])

listing = ["git", "ls-files", "cluster", "deploy", "kernels", "workers"]
sources = subprocess.check_output(listing, cwd=checkout, text=True).splitlines()
missing = [
    name
    for name in sources
    if not name.startswith("deploy/Dockerfile") and not (site / "samebits" / name).exists()
]
assert sources and not missing, f"The wheel lacks {missing}."

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256) as llm:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [answer] = llm.chat(question, SamplingParams(temperature=0))
assert "Paris" in answer.outputs[0].text, answer

files = [
    getattr(module, "__file__", None) for name, module in sys.modules.items() if name.startswith("samebits")
]
strays = [file for file in files if file and not Path(file).resolve().is_relative_to(site)]
assert not strays, f"These were not imported from the wheel: {strays}"
print(f"The wheel answers: {answer.outputs[0].text}")
