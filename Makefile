PYTHON ?= python3
VENV ?= .venv

# CUDA 13's wheels need driver 580 and a Turing GPU or newer; other NVIDIA set-ups get CUDA 12's.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')

.PHONY: demo test lint docs

demo: $(VENV)/.installed
	$(VENV)/bin/atom-jax generate HuggingFaceTB/SmolLM2-135M-Instruct \
		"The capital of France is" --max-tokens 40 --temperature 0

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal -q

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed-docs
	$(VENV)/bin/python docs/site/gather.py build/manual
	cd build/manual && $(abspath $(VENV))/bin/zensical build --clean --strict
	@echo "Open build/manual/html/index.html"

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "atom_jax needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(VENV)/bin/pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/.installed-docs: $(VENV)/.installed
	$(VENV)/bin/pip install --quiet --editable ".[docs]"
	touch $@
