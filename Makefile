PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -p no:cacheprovider --durations=10
TOOLS := .tools
PROTOS := $(wildcard protos/embedserve/v1/*.proto)
BUF := $(TOOLS)/buf/node_modules/.bin/buf

.PHONY: demo test test-faults test-local test-served lint stubs check-stubs

demo: $(VENV)/.ready
	$(BIN)/embedserve demo

# Side by side, since most of the suites spend much of their time waiting for a process.
test: $(VENV)/.ready
	@$(MAKE) --no-print-directory -k -O -j4 test-faults test-served test-ascend test-local

FAULTS := tests/cluster tests/faults tests/compatibility
LOCAL := tests/core tests/kernels tests/storage tests/engine tests/wire tests/simulation tests/test_bench.py tests/test_fuzz.py

test-faults: $(VENV)/.ready
	$(PYTEST) $(FAULTS)

test-local: $(VENV)/.ready
	$(PYTEST) $(LOCAL) --ignore tests/kernels/ascend

test-served: $(VENV)/.ready
	$(PYTEST) $(addprefix --ignore=,$(FAULTS) $(LOCAL))

lint: $(VENV)/.ready $(BUF) check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BUF) lint protos

# $(call generate,FOLDER) writes FOLDER/embedserve/v1.
generate = $(TOOLS)/protoc/bin/python -m grpc_tools.protoc -I protos --python_out=$(1) \
	--pyi_out=$(1) --grpc_python_out=$(1) $(PROTOS) && touch $(1)/embedserve/v1/__init__.py

stubs: $(TOOLS)/protoc/.ready
	$(call generate,.)

check-stubs: $(TOOLS)/protoc/.ready
	rm -rf $(TOOLS)/stubs && mkdir $(TOOLS)/stubs
	$(call generate,$(TOOLS)/stubs)
	diff -r -x __pycache__ $(TOOLS)/stubs/embedserve/v1 embedserve/v1

$(VENV)/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	$(BIN)/pip install --quiet --no-deps torchrec==1.9.2
	touch $@

# Stubs refuse a protobuf or grpcio older than their generator, so the generator is an old one.
$(TOOLS)/protoc/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet grpcio-tools==1.66.2
	touch $@

$(BUF):
	npm install --silent --no-audit --no-fund --prefix $(TOOLS)/buf @bufbuild/buf@1.76.0

include ascend.mk
include bench.mk
