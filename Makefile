# ONNX Runtime and Ray have no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
HOST_PYTHON ?= python3
BIN := .venv/bin
LINT := build/lint
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-fast lint bench consumers gpu-test gpu-bench

run: .venv/.installed
	$(BIN)/stillhouse run

# The tests start hundreds of interpreters, which may not be allowed to cache bytecode.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q stillhouse flows tasks
	$(PYTEST)

# Everything that needs no Prefect server, Ray cluster, pretrained model or whole pipeline.
test-fast: .venv/.installed-dev
	$(PYTEST) -m "not slow"

# mypy and import-linter read the package as the wheel lays it out, with flows/ and tasks/ inside.
lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	rm -rf $(LINT)/stillhouse && mkdir -p $(LINT)
	cp -R stillhouse $(LINT) && cp -R flows tasks $(LINT)/stillhouse
	cd $(LINT) && ../../$(BIN)/mypy --config-file ../../pyproject.toml stillhouse
	cd $(LINT) && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

# It uses the default run's data and models. ONLY="labelling latency" selects benchmarks.
# PHOTOS=WORKSPACE adds the photo benchmarks, on a workspace whose pipeline has run.
bench: run .venv-baselines/.installed
	$(BIN)/python -m benchmarks $(ONLY)
	$(if $(PHOTOS),$(BIN)/python -m benchmarks.photos $(PHOTOS))

# Checks that other libraries read every pixel and label of the exported formats.
consumers: .venv/.installed .venv-baselines/.installed .venv-numpy1/.installed
	$(BIN)/python -m benchmarks.interoperability .venv-baselines/bin/python .venv-numpy1/bin/python

# These two need no installation: only Python 3.12, torch, numpy, scipy, safetensors, Pillow and
# timm. MNIST is a directory with the four .gz files.
gpu-test:
	PYTHONPATH=.:tests $(HOST_PYTHON) -m unittest discover -v -s tests/gpu

gpu-bench:
	$(HOST_PYTHON) -m benchmarks.gpu $(MNIST) $(ONLY)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -e ".[dev,ray]"
	touch $@

.venv-baselines/.installed: benchmarks/baselines/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@

# An old reader of the exports. numpy 1 has no build for Python after 3.12.
.venv-numpy1/.installed:
	PYENV_VERSION=3.12 python3.12 -m venv $(@D)
	$(@D)/bin/pip install -q "numpy<2"
	touch $@
