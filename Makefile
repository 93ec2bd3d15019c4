PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo test lint fuzz bench clean

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/enforcer demo

test: $(READY)
	$(BIN)/python -m pytest -q -n auto

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

# The differential tests at length. ROUNDS multiplies their size, and SEED picks other cases.
ROUNDS ?= 50
SEED ?= 0
fuzz: $(READY)
	DIFFERENTIAL_ROUNDS=$(ROUNDS) DIFFERENTIAL_SEED=$(SEED) $(BIN)/python -m pytest -q -n auto tests/differential

bench: $(READY)
	$(BIN)/python -m tests.benchmarks $(ONLY)

clean:
	rm -rf .venv build *.egg-info
