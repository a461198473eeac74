# The comparison with other stores; see docs/performance.md. `make bench BENCH="--quick push"`
# runs a part. The including Makefile defines VENV, its stamp, BIN and TOOLS.

REDIS := $(or $(shell command -v redis-server || command -v valkey-server),$(TOOLS)/redis/bin/redis-server)

.PHONY: bench

bench: $(VENV)/.bench-ready $(REDIS)
	$(BIN)/python -m loadtests.bench $(BENCH)

$(VENV)/.bench-ready: requirements-bench.txt $(VENV)/.ready
	$(BIN)/pip install --quiet -r requirements-bench.txt
	touch $@

$(TOOLS)/redis/bin/redis-server:
	@command -v micromamba >/dev/null || \
		{ echo "put redis-server, valkey-server or micromamba on PATH" >&2; exit 1; }
	micromamba create -qy -p $(abspath $(TOOLS)/redis) -c conda-forge redis-server
