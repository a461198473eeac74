PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ASCEND_VENV := .venv-ascend
PYTEST := -m pytest -q -p no:cacheprovider --durations=10
TOOLS := .tools
PROTOS := $(wildcard protos/embedserve/v1/*.proto)
BUF := $(TOOLS)/buf/node_modules/.bin/buf
REDIS := $(or $(shell command -v redis-server || command -v valkey-server),$(TOOLS)/redis/bin/redis-server)
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo bench lint stubs check-stubs
.PHONY: test test-faults test-local test-served test-deploy
.PHONY: test-ascend test-ascend-rest test-ascend-interpreted

demo: $(VENV)/.ready
	$(BIN)/embedserve demo

# Side by side, since most of the suites spend much of their time waiting for a process.
test: $(VENV)/.ready
	@$(MAKE) --no-print-directory -k -O -j4 test-faults test-served test-ascend test-local test-deploy

FAULTS := tests/cluster tests/faults tests/compatibility
LOCAL := tests/core tests/kernels tests/storage tests/engine tests/wire tests/simulation tests/test_bench.py tests/test_fuzz.py
DEPLOY := tests/deploy tests/examples

test-faults: $(VENV)/.ready
	$(BIN)/python $(PYTEST) $(FAULTS)

test-local: $(VENV)/.ready
	$(BIN)/python $(PYTEST) $(LOCAL) --ignore tests/kernels/ascend

test-served: $(VENV)/.ready
	$(BIN)/python $(PYTEST) $(addprefix --ignore=,$(FAULTS) $(LOCAL) $(DEPLOY))

test-deploy: $(VENV)/.ready
	$(BIN)/python $(PYTEST) $(DEPLOY)

# A process that has installed Triton's interpreter cannot compile, so there are two.
test-ascend: test-ascend-rest test-ascend-interpreted

test-ascend-rest: $(ASCEND_VENV)/.ready
	$(ASCEND_VENV)/bin/python $(PYTEST) tests/kernels/ascend --ignore tests/kernels/ascend/interpreted

test-ascend-interpreted: $(ASCEND_VENV)/.ready
	$(ASCEND_VENV)/bin/python $(PYTEST) tests/kernels/ascend/interpreted

# `make bench BENCH="--quick push"` runs a part.
bench: $(VENV)/.bench-ready $(REDIS)
	$(BIN)/python -m loadtests.bench $(BENCH)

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

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --group dev -e .
	$(BIN)/pip install --quiet --no-deps --group torchrec
	touch $@

$(VENV)/.bench-ready: $(VENV)/.ready
	$(BIN)/pip install --quiet --group bench
	touch $@

# Triton-Ascend takes the import name `triton`, so it gets an environment of its own. A .pth file
# lends that environment everything else from the main one.
$(ASCEND_VENV)/.ready: $(VENV)/.ready
	$(BIN)/python -m venv --without-pip $(ASCEND_VENV)
	$(BIN)/pip --python $(ASCEND_VENV) install --quiet --no-deps --group ascend
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(ASCEND_VENV)/bin/python $(SITE_PACKAGES))/main.pth"
	touch $@

# Stubs refuse a protobuf or grpcio older than their generator, so the generator is an old one.
$(TOOLS)/protoc/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet grpcio-tools==1.66.2
	touch $@

$(BUF):
	npm install --silent --no-audit --no-fund --prefix $(TOOLS)/buf @bufbuild/buf@1.76.0

$(TOOLS)/redis/bin/redis-server:
	@command -v micromamba >/dev/null || \
		{ echo "put redis-server, valkey-server or micromamba on PATH" >&2; exit 1; }
	micromamba create -qy -p $(abspath $(TOOLS)/redis) -c conda-forge redis-server
