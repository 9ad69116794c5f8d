PYTHON ?= python3
BIN := .venv/bin
# What is compiled at the install. The rest is compiled when it is first imported.
PRECOMPILE ?= .venv/lib
# The tests start hundreds of processes, and this would make each compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest test-gpu bench

demo: .venv/.demo
	@$(BIN)/python examples/digits.py
	@echo "See the run with: $(BIN)/stoker view runs"

test: lint pytest

lint: .venv/.timm
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# With a low priority, it uses the moments when tests that run beside it wait.
	nice $(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/.timm
	@# A file stays on one worker, so that its fixtures and reference runs are made once.
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)
	@command -v weed >/dev/null || echo "The tests against an S3 server were skipped: \
	SeaweedFS's weed is not on the PATH. docs/storage.md says how to install it."

# It installs nothing. PYTHON=... names an environment with torch; else .venv's, if there is one.
test-gpu: RUN = PYTHONPATH="$(CURDIR)/src" $(firstword \
	$(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)) $(PYTHON))
test-gpu:
	$(RUN) -m pytest -q --device cuda $(ARGS); status=$$?; [ $$status -le 1 ] && \
	$(RUN) -m benchmarks.speed --device cuda --workloads tiny transformer deep \
		--contenders stoker lightning --share 0.25 --repeats 2 --no-imports && exit $$status

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# timm's metadata asks for torchvision, which its schedulers do not need.
.venv/.timm: .venv/.test
	@$(BIN)/python -m pip install -qq --no-deps timm
	@touch $@

# One stamp for each extra that has been installed.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Stoker and its '$*' extra into .venv. The first time takes a few minutes."
	@$(BIN)/python -m pip install -qq --no-compile -c constraints.txt -e ".[$*]"
	@# This uses all cores, and skips the libraries' own tests. Some samples do not parse.
	@$(BIN)/python -m compileall -qq -j 0 -x /tests/ $(PRECOMPILE) || true
	@touch $@
