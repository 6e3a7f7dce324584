PYTHON ?= python$(shell cat .python-version)
MODEL ?= demo
BIN := .venv/bin
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get

.PHONY: serve test pytest programs lint openapi benchmark demo-heads

serve: .venv/installed
	$(BIN)/rewardserve serve $(MODEL)

# apt runs beside pip, and the linters beside the tests.
test:
	$(MAKE) --jobs 2 lint pytest

# The tests start many processes, so bytecode is cached even where the environment says not to.
pytest: .venv/installed programs
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The tests run the sandbox, the dashboard's queries, the page and the manual's commands for real.
programs:
	@which bwrap curl prometheus promtool chromium >/dev/null && /usr/bin/python3 -c "import numpy" 2>/dev/null || { \
		$(APT) update && $(APT) install --yes --no-install-recommends bubblewrap curl prometheus chromium python3-numpy; }

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

openapi: .venv/installed
	$(BIN)/python -m rewardserve.api.openapi > openapi/rewardserve.json

benchmark: .venv/installed
	$(BIN)/python -m benchmarks --data "$(DATA)" $(OPTIONS)

demo-heads: .venv/installed
	$(BIN)/python training/recipes/demo/train.py "$(DATA)" service/rewardserve/demo

# pip would compile on one core, and much that is seldom imported.
# Some packages ship files for other versions of Python, which do not compile.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/(tests|testing|rllib)/|transformers/models/(?!auto)' .venv/lib || true
	touch $@
