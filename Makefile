PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TORCHTITAN := torchtitan absl-py array-record attn-gym cloudpickle etils grain httpx openai portpicker \
	prime-pydantic-config protobuf renderers sniffio spmd-types tensorboard torch-checkpointing torch-remat

.PHONY: bench setup demo test soak lint

setup: .venv/installed

# What the demo needs. `setup` adds the tools and the trainers that the tests use.
.venv/runnable: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[train,report]'
	$(BIN)/python -m compileall -q campaign providers recipes
	touch $@

.venv/installed: .venv/runnable
	$(INSTALL) --editable '.[train,report,globus,dev]'
	@# Tests run the endpoint's worker code. It lies apart, since its command line needs an older click.
	$(INSTALL) --no-deps --upgrade --target .venv/endpoint globus-compute-endpoint
	@# The oldest Trainer that the adapter is tested on, with the packages that it needs older too.
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/transformers-4.56 transformers==4.56.2 tokenizers==0.22.1 huggingface_hub==0.35.3 datasets==4.1.1 peft==0.17.1
	@# torchtitan lies apart too. It asks for older datasets and pyarrow, and CUDA kernels that a CPU never calls.
	$(INSTALL) --no-deps --upgrade --target .venv/torchtitan $(TORCHTITAN)
	touch $@

demo: .venv/runnable
	$(BIN)/campaign run auroragpt.yaml

test: setup
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup $(TESTS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(SOAK)

bench: setup
	$(BIN)/python -m benchmarks.restart $(ROWS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
