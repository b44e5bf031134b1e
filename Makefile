PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
EXTRA ?=
PYTEST_ARGS ?=
SLOW = slow or download
MARKS ?= not ($(SLOW))

# The tests that meet Dynamo's spellings and each private API in opir/_torch.
COMPILE_TESTS = tests/ir/test_tracing.py tests/ir/test_gradients.py tests/distributed tests/lowering/test_launches.py \
	$(addprefix tests/lowering/test_,lift.py lift_linear.py lower.py splits.py writes.py) \
	tests/faults/test_caches.py::test_damaged_probe_of_the_cpus_instructions \
	tests/hf/test_prompt.py::test_a_model_that_padding_would_change_says_so_once \
	$(addprefix tests/runtime/test_,backend.py decorators.py piecewise.py)

.PHONY: demo test test-slow test-oldest test-newest lint

demo: $(VENV)/.installed
	$(VENV)/bin/opir demo

test: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n auto --maxprocesses 16 --dist worksteal -m "$(MARKS)" $(PYTEST_ARGS)

test-slow:
	$(MAKE) test MARKS="$(SLOW)"

# The oldest supported releases, which the GPU figures are measured on. Installing and the docs do not depend on them.
test-oldest:
	$(MAKE) test VENV=.venv-torch2.11 TORCH=torch==2.11.0 EXTRA="triton==3.6.0 transformers==5.17.0" \
		MARKS="not download" PYTEST_ARGS="--ignore tests/test_packaging.py --ignore tests/test_docs.py $(PYTEST_ARGS)"

test-newest:
	$(MAKE) test VENV=.venv-torch2.14 TORCH=torch==2.14.1 MARKS="not download" \
		PYTEST_ARGS="$(COMPILE_TESTS) $(PYTEST_ARGS)"

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q "$(TORCH)" $(EXTRA) -e ".[dev]"
	touch $@
