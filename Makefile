PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
RUNNABLE := .venv/runnable

DEVICE ?= cuda
SHAPE ?= 7b

.PHONY: install demo figures gpu-check test test-all test-bridge test-floors lint lock

install: $(INSTALLED)

PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mechprobe needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Everything, for development.
$(INSTALLED): requirements.lock pyproject.toml | $(BIN)/python
	$(PIP) -r requirements.lock
	$(PIP) --no-deps --no-build-isolation -e .
	touch $(RUNNABLE) $@

# Only what the package needs, at the locked versions.
$(RUNNABLE): requirements.lock pyproject.toml | $(BIN)/python
	$(PIP) --constraint requirements.lock -e .
	touch $@

demo: $(RUNNABLE)
	$(BIN)/mechprobe demo

# Each script keeps its finished runs in runs/figures, so this goes on where it was stopped. OPTIONS
# go to the layer-wise paper's scripts, as in: make figures OPTIONS="--preset paper --gpus 2"
figures: $(INSTALLED) $(patsubst experiments/%.py,figures/%.csv,$(wildcard experiments/toy*.py))
	for script in experiments/table*.py experiments/fig*.py; do \
		$(BIN)/python $$script $(OPTIONS) || exit; \
	done

figures/toy%.csv: | $(INSTALLED)
	$(BIN)/python experiments/toy$*.py

# One thread per worker: the tests' models are too small to gain from more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

# TransformerLens 4 needs nothing that 3.9 doesn't, so it lies in a folder that shadows .venv's.
.venv/%/installed: requirements-%.lock $(INSTALLED)
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) -r $<
	PYTHONPATH=$(@D) $(BIN)/python -c 'from transformer_lens import __file__ as f; assert "$(@D)" in f'
	touch $@

# Beside tests/models, the tests that hook or run a model. The others only use its results.
HOOKING := $(addprefix tests/,analyses devices edits engine prompts toy)

test-bridge: .venv/bridge/installed .venv/bridge-oldest/installed
	PYTHONPATH="$(CURDIR)/.venv/bridge" $(PYTEST) tests/models
	PYTHONPATH="$(CURDIR)/.venv/bridge" $(PYTEST) -m "not slow" $(HOOKING)
	PYTHONPATH="$(CURDIR)/.venv/bridge-oldest" $(PYTEST) tests/models

# The oldest release of each dependency that pyproject.toml allows, but for torch, which is too large.
# They lie in an environment that falls back on .venv, so pip replaces only what doesn't fit them.
PACKAGES := -c 'import site; print(site.getsitepackages()[0])'

.venv/floors/installed: pyproject.toml $(INSTALLED)
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python $(PACKAGES) > "$$($(@D)/bin/python $(PACKAGES))/locked.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
		$$(sed -nE '/^dependencies/,/^]/ s/^ *"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' $< | grep -v ^torch=)
	touch $@

test-floors: .venv/floors/installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/floors/bin/python -m pytest tests/test_floors.py

gpu-check: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/gpu_check.py --device $(DEVICE) --shape $(SHAPE)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Records what is in .venv. A build tag such as +cpu would tie the lock to one kind of machine.
lock:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//' > requirements.lock
