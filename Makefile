PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
OLDEST := .tools/oldest
# A machine with a GPU often has torch already, and no network to install it from.
INSTALLED := $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))
# Outside CI, the tests that need a tool are skipped if it cannot be fetched.
FETCH := $(if $(CI),,-)tests/install-deploy-tools.sh

export PATH := $(PATH):/usr/sbin:/sbin:$(CURDIR)/.tools/bin

.PHONY: demo test test-pure test-slow test-oldest test-image test-gpu lint proto proto-check bench bench-footprint bench-recovery bench-table bench-bounded bench-churn bench-streams bench-parquet bench-data bench-quality bench-staleness bench-gpu bench-links bench-scale peers sim chaos screenshot etcd tools kernels

demo: $(READY)
	$(BIN)/shoal run --trainers 2 --pservers 2 examples/digits.py

test: kernels tools
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# The files are named, because collecting the others would import torch.
test-pure: $(READY)
	$(BIN)/python -m pytest -q -m pure $$(grep -rl --include='test_*.py' 'mark\.pure' tests) $(ARGS)

# loadgroup keeps the release's tests, which share their jobs, in one worker.
test-slow: kernels etcd
	$(FETCH) --slow
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "slow and not image" $(ARGS)

# Only Shoal's own bounds are taken at their lowest. The tests' tools may be of any version.
test-oldest: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct -e .
	$(BIN)/uv pip freeze --quiet --python $(OLDEST) --exclude-editable > $(OLDEST)/lowest.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) -c $(OLDEST)/lowest.txt \
		pytest pytest-timeout pytest-xdist hypothesis psutil s3fs scikit-learn
	$(OLDEST)/bin/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS) tests/data/formats \
		tests/pserver/optim tests/trainer/model/test_schedules.py tests/cli

test-image: $(READY) etcd
	$(FETCH) --image
	$(BIN)/python -m pytest -m image tests/deploy $(ARGS)

test-gpu:
	@$(INSTALLED) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else \
	"There is no GPU here, so nothing was tested.")'
	PYTHONPATH=$(CURDIR) $(INSTALLED) -m pytest -n 4 --timeout 240 $(ARGS) tests/trainer/model/test_gpu.py \
		tests/trainer/model/test_schedules.py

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

bench-bounded: $(READY)
	$(BIN)/python -m benchmarks.bounded_table

bench-churn: $(READY)
	$(BIN)/python -m benchmarks.churn $(ARGS)

bench-streams: $(READY) etcd
	$(BIN)/python -m benchmarks.streams $(ARGS)

bench-parquet: $(READY) tools
	$(BIN)/python -m benchmarks.parquet $(ARGS)

bench-data: $(READY)
	$(BIN)/python -m benchmarks.data $(ARGS)

bench-quality: $(READY)
	$(BIN)/python -m benchmarks.quality $(ARGS)

bench-staleness: $(READY)
	$(BIN)/python -m benchmarks.staleness $(ARGS)

bench-gpu:
	$(INSTALLED) -m benchmarks.gpu $(ARGS)

sim: $(READY)
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: $(READY) tools
	$(BIN)/python -m tests.chaos $(ARGS)

screenshot: $(READY)
	$(FETCH) --slow
	$(BIN)/python -m tests.dashboard.screenshot $(ARGS)

etcd:
	tests/install-etcd.sh

tools: etcd
	$(FETCH)

# Or each of the first tests' processes would compile them for itself.
kernels: $(READY)
	$(BIN)/python -m shoal.pserver.precompile

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"Shoal needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@
