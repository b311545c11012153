# Each target sets up what it needs, in .venv and .tools. Those that start a test cluster need root.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# Wheels only: some of NVIDIA's source packages are placeholders that download from elsewhere as they build.
INSTALL := $(UV) pip install --quiet --only-binary :all:
DYNAMO_VERSION := 1.6.1
TOKENIZER := HuggingFaceTB/SmolLM2-135M-Instruct
TOKENIZER_FILES := config.json generation_config.json tokenizer.json tokenizer_config.json

# Jobs start many short Python processes, which would each compile their libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs golden tutorial demo test test-slurm test-slurm-oldest test-slurm-newest test-slow test-engines test-gpu lint check bench

demo: .venv/.installed
	@run=$$($(BIN)/srtslurm submit configs/gb300-fp4-glm5-8k1k.yaml --local --simulate) && $(BIN)/srtslurm results "$$run"

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 3 $(ARGS)

SLURM_TOOLS := .venv/.installed-dev .tools/dynamo .tools/routers .tools/tokenizer .tools/apptainer
SLURM_TESTS := $(BIN)/pytest -m 'slurm and not engines' $(ARGS)

test-slurm: $(SLURM_TOOLS) .tools/slurm-24.11
	$(SLURM_TESTS)

# A short pass on the machine's own Slurm, which in Debian 12 is 22.05.
test-slurm-oldest: $(SLURM_TOOLS)
	SRTSLURM_TEST_SLURM=system $(SLURM_TESTS) tests/runtime/test_slurm.py \
		tests/jobs/test_cluster.py::test_a_pipeline_written_for_srtctl \
		tests/jobs/test_site.py::test_a_job_that_is_preempted_with_grace_says_so_and_runs_again

test-slurm-newest: $(SLURM_TOOLS) .tools/slurm-newest
	SRTSLURM_TEST_SLURM=newest $(SLURM_TESTS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'slow and not slurm and not engines' $(ARGS)

test-engines: $(SLURM_TOOLS) .tools/slurm-24.11
	$(BIN)/pytest -m engines $(ARGS)

# For a machine with an NVIDIA GPU. GPU_PYTHON is a Python that has PyTorch.
GPU_PYTHON ?= python3
test-gpu: .venv/.installed-dev
	SRTSLURM_TEST_GPU_PYTHON=$(GPU_PYTHON) $(BIN)/pytest $(ARGS) tests/runtime/test_gpu.py

lint: .venv/.installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

docs: .venv/.installed
	$(BIN)/python docs/make_reference.py

golden: .venv/.installed-dev
	REWRITE_GOLDEN=1 $(BIN)/pytest --quiet tests/planning/test_golden.py

tutorial: .venv/.installed-dev
	REWRITE_TUTORIAL=1 $(BIN)/pytest --quiet -m slow tests/test_tutorial.py

check: lint test
	$(BIN)/pytest -m slow tests/jobs/test_install.py

bench: .venv/.installed-dev
	@status=0; for script in perf/bench_*.py; do echo "== $$script"; $(BIN)/python $$script || status=1; done; exit $$status

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/.installed: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv --editable '.[dev]'
	@touch $@ .venv/.installed

# These cannot be moved once made, so a failure removes the folder lest it count as built.
UNDO = || { rm -rf $@; exit 1; }

# The frontend and the mocker run without aisimulate, which has no wheel.
.tools/dynamo: | $(UV)
	$(UV) venv --quiet --python $(BIN)/python $@
	echo 'aisimulate; sys_platform == "never"' > $@/overrides.txt
	$(INSTALL) --python $@ --override $@/overrides.txt ai-dynamo==$(DYNAMO_VERSION) $(UNDO)

.tools/routers: | $(UV)
	$(UV) venv --quiet --python $(BIN)/python $@
	$(INSTALL) --python $@ sglang-router==0.3.2 vllm-router==0.1.17 $(UNDO)

.tools/tokenizer: | .venv/.installed
	$(BIN)/hf download --quiet $(TOKENIZER) $(TOKENIZER_FILES) --local-dir $@ $(UNDO)
	rm -rf $@/.cache

.tools/apptainer:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge apptainer $(UNDO)

.tools/slurm-24.11:
	tests/tools/unpack-slurm trixie $@

.tools/slurm-newest:
	tests/tools/unpack-slurm unstable $@

.tools/python3.9:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge python=3.9 $(UNDO)

include tests/real_engines/engines.mk
