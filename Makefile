# Each target does its own set-up: a virtual environment in .venv, with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Many tests wait on servers, so six processes suit even two cores. tests/harness/support/scheduling.py has the order.
WORKERS ?= 6
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE
# torch is large, so only `test-full` and `bench` install it. With `EXAMPLE=` they skip what needs it.
EXAMPLE ?= setup-example

.PHONY: demo test test-full before-tests collect inject chaos launch-faults everyday bad-weeks bench docs lint setup setup-example setup-peers constraints

demo: $(VENV)/.installed
	$(BIN)/rackward up --demo

test: before-tests
	$(PYTEST) -m "not full"

test-full: before-tests $(EXAMPLE)
	$(PYTEST)

# The linters use one core. The other compiles the tests, which each worker would otherwise do for itself.
before-tests: setup
	@$(MAKE) --no-print-directory --jobs 2 lint collect

collect: setup
	@mkdir -p build
	$(BIN)/pytest --collect-only -qq >build/collected.txt || { cat build/collected.txt; exit 1; }

# Seeded fault injection; `make inject ARGS=--help` lists the options.
inject: setup
	PYTHONPATH=tests/harness $(BIN)/python -m injection $(ARGS)

# Faults on a real three-server NATS cluster; `make chaos ARGS=--help` lists the options.
chaos: setup
	PYTHONPATH=tests/harness $(BIN)/python -m chaos $(ARGS)

# Seeded faults against real runs of `launch`; `make launch-faults ARGS=--help` lists the options.
launch-faults: setup
	PYTHONPATH=tests/harness $(BIN)/python -m launch_faults $(ARGS)

# Ordinary acts on real Slurm or Kubernetes, with Rackward and without; `make everyday ARGS=--help` lists the options.
everyday: setup
	PYTHONPATH=tests/harness $(BIN)/python -m everyday $(ARGS)

# Looks for weeks in which the policy does badly; `make bad-weeks ARGS=--help` lists the options.
bad-weeks: setup
	PYTHONPATH=tests/harness $(BIN)/python -m bad_weeks $(ARGS)

# Measures the targets; `make bench ARGS=--help` lists the parts and options.
bench: $(VENV)/.installed $(if $(filter launch hangs resizes,$(or $(ARGS),launch)),$(EXAMPLE)) \
  $(if $(and $(EXAMPLE),$(filter hangs resizes,$(or $(ARGS),hangs))),setup-peers)
	$(BIN)/python -m benchmarks $(ARGS)

# Writes the reference of commands, settings and events from the code.
docs: setup
	$(BIN)/python -m tools.reference

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.installed-dev

setup-example: $(VENV)/.installed-example

# torchft and NVRx, for `make bench ARGS=hangs` and `ARGS=resizes`. They stay out of the virtual environment.
setup-peers: build/peers/.installed

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	{ echo '# Written by `make constraints`.'; \
	  build/constraints/bin/python -m pip freeze --exclude-editable; } > build/constraints.txt
	mv build/constraints.txt constraints.txt

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Rackward into $(VENV)"
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Rackward and its development tools into $(VENV)"
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-example: $(VENV)/.installed
	@echo "Installing torch into $(VENV); with CUDA it takes gigabytes. Add EXAMPLE= to do without."
	$(INSTALL) --editable '.[example]'
	@touch $@

build/peers/.installed: benchmarks/hangs/peers.txt | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(@D) --requirement $<
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "Rackward needs Python 3.11 or later, and '$(PYTHON)' is not. Name one: make PYTHON=python3.11" >&2; \
	  exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { \
	  echo "$(PYTHON) cannot make a virtual environment. Run: sudo apt-get install python3-venv" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(VENV)
