PYTHON ?= python3
PEER_PYTHON ?= 3.14
BIN := .venv/bin
READY := .venv/.ready
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test lint test-slow test-cluster test-conda test-install test-lowest bench-setup lock schema reference rulegraph

run: $(READY)
	$(BIN)/snakemake --cores 8

test: $(READY)
	$(BIN)/pytest -n 2 -ra

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint

test-slow: $(READY)
	$(BIN)/pytest -n 2 -ra -m slow

# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-cluster: $(READY)
	unshare --net --uts --pid --fork --kill-child --mount-proc bash tests/with-slurm.sh $(BIN)/pytest -m cluster

# Needs conda on PATH.
test-conda: $(READY)
	$(BIN)/pytest -m conda

test-install: $(READY)
	$(BIN)/pytest -m install

# The readers' and the workflow's tests, with the oldest Snakemake and libraries that pyproject.toml allows.
test-lowest: $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv/lowest --resolution lowest-direct -r pyproject.toml
	$(BIN)/uv pip install --quiet --python .venv/lowest --no-deps -e .
	$(BIN)/uv pip install --quiet --python .venv/lowest $$(grep -E '^(hypothesis|liac-arff|openpyxl|pytest|pytest-xdist)==' requirements.lock)
	.venv/lowest/bin/pytest -n 2 tests/io tests/datasets
	.venv/lowest/bin/pytest -n 2 -m lowest tests/snakemake_support

# Peers that have no build for Python 3.15 get their own environment.
bench-setup: $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python -c requirements.lock -r benchmarks/requirements.txt
	$(BIN)/uv venv --quiet --no-project --allow-existing --python $(PEER_PYTHON) .venv/peers
	$(BIN)/uv pip install --quiet --python .venv/peers -r benchmarks/requirements-isolated.txt

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.15 --all-extras --no-header --no-annotate \
		pyproject.toml -o requirements.lock

schema: $(READY)
	$(BIN)/python -c 'import json, knnpipe.config.experiment as e; print(json.dumps(e.build_config_schema(), indent=2))' \
		> workflow/schemas/config.schema.json

reference: $(READY)
	$(BIN)/python docs/make_reference.py > docs/reference.md

# Needs Graphviz.
rulegraph: $(READY)
	$(BIN)/snakemake --rulegraph | dot -Tsvg > docs/images/rulegraph.svg

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.1

$(READY): requirements.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements.lock -e .
	touch $@
