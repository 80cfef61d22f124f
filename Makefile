# Every target builds .venv first, unless PYTHON names an interpreter that has what it needs.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= .venv/bin/python
INSTALLED = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)

.PHONY: install run docs lint test test-slow test-large test-gpu test-clients test-layouts test-failover soak

install: .venv/installed

# Without an NVIDIA GPU, torch is held at the release that the CPU tests run on.
.venv/installed: pyproject.toml
	test -x .venv/bin/python || python3 -m venv .venv
	nvidia-smi -L >/dev/null 2>&1 || .venv/bin/python -m pip install torch==2.13.0
	.venv/bin/python -m pip install --editable ".[dev]"
	touch $@

run: $(INSTALLED)
	$(PYTHON) -m samebits serve $(MODEL) $(ARGS)

docs: $(INSTALLED)
	$(PYTHON) -m samebits.deploy.cli.reference > docs/reference/options.md
	$(PYTHON) -m samebits.deploy.cli.vllm_reference > docs/reference/vllm.md

lint: $(INSTALLED)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	"$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))')/lint-imports"

# Two at a time, because many tests wait for a server. Spinning threads would hold up the other.
# Reordering would put files of one long test last, where they run alone.
test: lint
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -m "not slow" -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: $(INSTALLED)
	$(PYTHON) -m pytest -m "slow and not large" $(ARGS)

test-large: $(INSTALLED)
	$(PYTHON) -m pytest -m large $(ARGS)

# Without a GPU every one of these would be skipped, and that must not look like a pass.
test-gpu: $(INSTALLED)
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU.")'
	$(PYTHON) -m pytest -m gpu $(ARGS)

# These clients pin libraries of their own, so they get a virtual environment of their own.
# TRL and prime-rl import vLLM but run no model in it, so it comes without its gigabytes of dependencies.
# prime-rl reads an older release, which goes in a folder of its own.
.venv-clients/installed: tests/e2e/clients/requirements.txt
	test -x .venv-clients/bin/python || python3 -m venv .venv-clients
	.venv-clients/bin/python -m pip install torch==2.13.0
	.venv-clients/bin/python -m pip install -r tests/e2e/clients/requirements.txt
	.venv-clients/bin/python -m pip install --no-deps vllm==0.35.0
	.venv-clients/bin/python -m pip install --no-deps --upgrade --target .venv-clients/prime-rl vllm==0.26.0
	touch $@

test-clients: $(INSTALLED) .venv-clients/installed
	SAMEBITS_CLIENTS=.venv-clients $(PYTHON) -m pytest -m clients $(ARGS)

test-layouts: $(INSTALLED)
	$(PYTHON) -m pytest -m slow tests/e2e/layouts $(ARGS)

test-failover: $(INSTALLED)
	$(PYTHON) -m pytest -m slow tests/e2e/failover $(ARGS)

soak: $(INSTALLED)
	$(PYTHON) -m tests.support.soak --minutes 20 $(ARGS)
