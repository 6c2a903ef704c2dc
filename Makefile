# Every target sets up what it needs in .venv, with the versions of constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Most tests use one core. torch's idle threads would spin on the other worker's.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-ascend test-plugins quick outside lint constraints

demo: $(VENV)/installed
	$(BIN)/python examples/offline_inference.py

test: $(VENV)/installed-dev
	$(PYTEST)
	$(MAKE) --jobs 2 --output-sync test-ascend test-plugins

# These two run side by side, because each leaves a core idle for minutes. The plugins take longer, and go first.
test-ascend: $(VENV)/installed-dev
	nice -n 5 tests/ascend/run.sh $(BIN)/python

test-plugins: $(VENV)/installed-dev
	plugins/run_tests.sh $(BIN)/python

quick: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

# Other people's tools and libraries. They get environments of their own, pinned for Python 3.11.
outside: $(VENV)/installed-dev
	tests/outside_tools/run.sh $(BIN)/python

lint: $(VENV)/installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. The torch is the one that torch-npu fits, and it pins NVIDIA's libraries itself.
constraints:
	echo "torch==2.13.0" | uv pip compile pyproject.toml - --group dev --universal --python-version 3.10 \
		--no-annotate --custom-compile-command "make constraints" --output-file constraints.txt --quiet
	sed -i.old -E '/^(nvidia|cuda)-/d' constraints.txt && rm constraints.txt.old

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) --group dev
	$(PIP) --no-deps --ignore-requires-python trl==1.20.0  # for the chat templates that it holds; only `make outside` imports it
	touch $@
