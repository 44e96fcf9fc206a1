PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TORCHTITAN := torchtitan array-record attn-gym cloudpickle etils grain httpx openai portpicker \
	prime-pydantic-config renderers sniffio spmd-types torch-checkpointing torch-remat

SLOW := slurm or trainers or slow
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist loadgroup

# The demo compiles only the modules that it imports, and has to keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench setup slurm demo docs test test-slow test-gpu soak lint

setup: .venv/installed

# What the demo needs. `setup` adds the tools and the trainers that the tests use.
.venv/runnable: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --no-compile torch==2.13.0 --editable '.[train,report]'
	touch $@

.venv/installed: .venv/runnable
	$(INSTALL) --no-compile --editable '.[train,report,tensorboard,globus,dev]'
	@# Some packages hold files for other versions of Python, which do not compile.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib campaign providers recipes || true
	@# Tests run the endpoint's worker code. It lies apart, since its command line needs an older click.
	$(INSTALL) --no-deps --upgrade --target .venv/endpoint globus-compute-endpoint
	@# The oldest Trainer that the adapter is tested on, with the packages that it needs older too.
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/transformers-4.56 transformers==4.56.2 tokenizers==0.22.1 huggingface_hub==0.35.3 datasets==4.1.1 peft==0.17.1
	@# torchtitan lies apart too. It asks for older datasets and pyarrow, and CUDA kernels that a CPU never calls.
	$(INSTALL) --no-deps --upgrade --target .venv/torchtitan $(TORCHTITAN)
	@# Trainers that find wandb log to its service, so only its own test may see it.
	$(INSTALL) --upgrade --target .venv/wandb wandb
	touch $@

# A newer Slurm than Debian 12's, for the tests that need accounting.
slurm: .venv/runnable
	tests/unpack-slurm .venv/slurm

demo: .venv/runnable
	$(BIN)/campaign run auroragpt.yaml

test: setup
	$(PYTEST) -m 'not ($(SLOW))' $(TESTS)

test-slow: setup
	$(PYTEST) -m '$(SLOW)' $(TESTS)

docs: setup
	$(BIN)/python -m manual.reference
	$(BIN)/mkdocs build --strict

# To use a site's own torch: make test-gpu GPU_PYTHON=python
test-gpu: $(if $(GPU_PYTHON),,setup)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest tests/gpu

soak: setup
	$(BIN)/python -m benchmarks.soak $(SOAK)

bench: setup
	$(BIN)/python -m benchmarks.restart $(ROWS)
	$(if $(ROWS),,$(BIN)/python -m benchmarks.redo)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
