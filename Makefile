PYTHON ?= python3
BIN := .venv/bin
# More options for pip. CI gives "-c constraints.txt"; without it, pip takes the platform's torch.
PIP_ARGS ?=
# What is compiled at the install. The rest is compiled when it is first imported.
PRECOMPILE ?= .venv/lib
# The tests start hundreds of processes, and this would make each compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs pytest test-gpu bench

demo: .venv/.demo
	@$(BIN)/python examples/digits.py
	@echo "See the run with: $(BIN)/stoker view runs"

test: lint docs pytest

lint: .venv/.timm
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# With a low priority, it uses the moments when tests that run beside it wait.
	nice $(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	@# Zensical checks links and anchors, but does not compare the nav with the pages.
	@odd=$$({ sed -n 's|^ *- \(.*: \)*\([^ ]*\.md\)$$|docs/\2|p' mkdocs.yml; find docs -name '*.md'; } \
		| sort | uniq -u); \
	[ -z "$$odd" ] || { echo "Only in docs/, or only in the nav of mkdocs.yml:" $$odd; exit 1; }
	@# mkdocstrings looks for Ruff on the PATH.
	PATH="$(abspath $(BIN)):$$PATH" zensical build --strict --clean
	@echo "The manual is in site/. Read it with: $(BIN)/zensical serve --open"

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

# The manual is built from the source text, so this installs neither Stoker nor torch.
.venv/.docs: pyproject.toml | $(BIN)/python
	@$(BIN)/python -c "import sys, tomllib; project = tomllib.load(sys.stdin.buffer)['project']; \
	print(*project['optional-dependencies']['docs'], sep='\n')" < pyproject.toml > $@.txt
	@$(BIN)/python -m pip install -qq -r $@.txt
	@touch $@

# Two pips must not install at once.
.venv/.test: | .venv/.docs

# One stamp for each extra that has been installed.
.venv/.%: pyproject.toml | $(BIN)/python
	@echo "Installing Stoker and its '$*' extra into .venv. The first time takes a few minutes."
	@$(BIN)/python -m pip install -qq --no-compile $(PIP_ARGS) -e ".[$*]"
	@# This uses all cores, and skips the libraries' own tests. Some samples do not parse.
	@$(BIN)/python -m compileall -qq -j 0 -x /tests/ $(PRECOMPILE) || true
	@touch $@
