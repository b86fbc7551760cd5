PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test quick gpu lint reference

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[benchmark,diffusion,energy,excel,harness,hub,metrics,mlflow,optimizers,parquet,quantization,report,s3,tensorboard,test,vision,wandb]"
	touch $@

run: install
	$(BIN)/recipe-run recipes/llama_sft.yaml --swap.prefetch 1

# Apart from the rest, since other libraries that find Triton beside a CPU's torch start slower, and some then fail.
.venv/triton: constraints.txt | install
	$(BIN)/pip install --constraint constraints.txt --no-deps --upgrade --target $@ "triton; sys_platform == 'linux'"
	mkdir -p $@ && touch $@

# Tiny models gain nothing from threads. The tests of a file stay together, because they share launches.
# Files run in the order of their paths, which starts the slowest, tests/components/parallel, before the many short ones.
test: install .venv/triton
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The release's surface and stored runs, the engine, and the seams that most changes touch. It starts no rank and no server.
QUICK := tests/releases tests/examples tests/engine/test_callbacks.py tests/engine/test_config.py tests/engine/test_reference.py \
	$(addprefix tests/components/,adapters building execution export/test_export.py lm objectives schedule swap/test_swap.py)

quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(QUICK)

# doctor, the tests that need CUDA and the GPU benchmarks, into outputs/gpu.md. Once installed, it needs no network.
gpu: install
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Through a draft, so that a failure leaves the pages as they were.
reference: install
	$(BIN)/recipe-run list --markdown > .venv/draft && mv .venv/draft docs/reference.md
	$(BIN)/recipe-run list --schema > .venv/draft && mv .venv/draft docs/recipe.schema.json
