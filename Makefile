PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-slow lint proto proto-check bench bench-footprint bench-recovery bench-table bench-data bench-quality bench-links bench-scale peers sim chaos etcd tools kernels

demo: $(READY)
	$(BIN)/shoal run --trainers 2 --pservers 2 examples/digits.py

test: kernels tools
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: kernels etcd
	-tests/install-deploy-tools.sh --slow
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy shoal
	$(BIN)/lint-imports

proto: $(READY)
	proto/generate.sh $(BIN) .

proto-check: $(READY)
	out=$$(mktemp -d) && trap 'rm -r $$out' EXIT && proto/generate.sh $(BIN) $$out && \
	for file in $$out/shoal/proto/*; do cmp $$file proto/$${file##*/} || exit; done

bench: $(READY)
	$(BIN)/python -m benchmarks.throughput $(ARGS)

peers: $(READY)
	benchmarks/install-peers.sh $(ARGS)

bench-links: $(READY) etcd
	$(BIN)/python -m benchmarks.links $(ARGS)

bench-scale: $(READY) etcd
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-footprint: $(READY)
	$(BIN)/python -m benchmarks.footprint

bench-recovery: $(READY) etcd
	$(BIN)/python -m benchmarks.recovery $(ARGS)

bench-table: $(READY)
	$(BIN)/python -m benchmarks.large_table $(ARGS)

bench-data: $(READY)
	$(BIN)/python -m benchmarks.data $(ARGS)

bench-quality: $(READY)
	$(BIN)/python -m benchmarks.quality $(ARGS)

sim: $(READY)
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: $(READY) etcd
	$(BIN)/python -m tests.chaos $(ARGS)

etcd:
	tests/install-etcd.sh

# Outside CI, the tests that need one of these are skipped if it cannot be fetched.
tools: etcd
	$(if $(CI),,-)tests/install-deploy-tools.sh

# Or each of the first tests' processes would compile them for itself.
kernels: $(READY)
	$(BIN)/python -m shoal.pserver.precompile

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"Shoal needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@
