# Every target makes the environments that it needs, under .venvs/.
PYTHON ?= python3
SHELL := bash
.SHELLFLAGS := -o pipefail -c
# Python compiles the modules that are used, once, which is far quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := -m pip install -q --no-compile
DEV := .venvs/dev
ASCEND := .venvs/ascend
OLD_TRITON := .venvs/triton-3.6
WINDOWS_TRITON := .venvs/triton-3.8
OLDEST := .venvs/oldest
NEWEST := .venvs/newest
OLD_DIFFUSERS := .venvs/diffusers-0.35
# Each is installed under .venvs/npu-ir-VERSION. The newest is also that of the Ascend environment.
NPU_IRS := 1.0.0 1.1.0 1.2.0
NPU_IRS_READY := $(NPU_IRS:%=.venvs/npu-ir-%/ready)
bishengir = $(abspath .venvs)/npu-ir-$(1)/ascendnpuir/bin
GPUS := sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 gfx942
CPUS := cpu-avx512-bf16 cpu-avx512 cpu-avx2 cpu-x86_64 cpu-aarch64
NPUS := Ascend910B2 Ascend910B4 Ascend910_9382
WORKERS := 2
PYTEST := -m pytest -q -n $(WORKERS) --dist worksteal
# Every part and share turns with the commit, so that no case is always left out. Outside a checkout, the turn is 0.
ifndef TURN
TURN := $(shell echo $$((16#$$(git rev-parse --short=7 --verify -q HEAD 2>/dev/null || echo 0))))
endif
export TURN
# Every test runs on the development stack. Each other stack repeats a part of them, or with FULL=1 all.
part = --part $(if $(FULL),1/1,$(1)) --turn $(TURN)
# These folders, and the tests marked `integration`, spend their time in other libraries and compilers.
INTEGRATION := tests/models tests/tools tests/trainers
# The stacks with another Triton leave out the tests that are about torch.compile.
KERNEL_TESTS := tests/operators tests/cpu/test_translator.py --deselect tests/operators/test_registration.py
# These run on CPU tensors, even beside a GPU.
AS_PTX := CUDA_VISIBLE_DEVICES= $(DEV)/bin/python $(PYTEST) --ptx
AS_HIVM := $(ASCEND)/bin/python $(PYTEST) --hivm
LAUNCH_TESTS := tests/ptx/test_launch.py
# For the oldest and newest stacks: what leans hardest on private parts of torch and Triton.
VERSION_TESTS := tests/cpu/test_translator.py tests/operators/test_registration.py tests/operators/test_memory.py \
  tests/optimizers/test_fresh_gradients.py tests/optimizers/test_in_backward.py tests/optimizers/test_loss_scaling.py \
  tests/models/test_graph_models.py tests/models/test_graph_patterns.py tests/models/test_graph_inductor.py \
  tests/models/test_graph_autograd.py tests/optimizers/test_releases.py tests/runtime/test_torch_internals.py \
  tests/models/test_patch_tracing.py
PATCH_TESTS := $(filter-out %_tracing.py,$(wildcard tests/models/test_patch*.py)) tests/models/test_rounding.py
# All of CI, both for `make ci` and for GitHub's workflow.
CI_ALONE := lint bench
CI_DEV_STACK := docs test test-integration test-ptx test-install test-compilers audit-cpu
CI_OTHER_STACKS := test-triton-3.6 test-triton-3.8 test-oldest test-newest test-diffusers-0.35 test-ascend test-hivm \
  audit-ascend audit-gpu

define newline


endef
calculate = $(shell echo $$(($(1))))
# Makes a line of a recipe for each word of a list. The function gets the word, its number, and how many there are.
for_each = $(foreach n,$(shell seq $(words $(2))),$(call $(1),$(word $(n),$(2)),$(n),$(words $(2)))$(newline))

.PHONY: run test test-integration test-ptx test-hivm test-slow test-compilers test-triton-3.6 test-oldest test-newest \
  test-triton-3.8 test-diffusers-0.35 test-ascend test-install lint docs bench audit audit-gpu audit-cpu \
  audit-ascend audit-full tables ascend-counts ci ci-other-stacks ci-targets

run: $(DEV)/ready
	$(DEV)/bin/fused-ops check
	$(DEV)/bin/fused-ops bench --quick
	$(DEV)/bin/python docs/examples/train_dit.py --steps 200 --out out/dit

test: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) $(addprefix --ignore=,$(INTEGRATION)) -m "not integration and not compilers"

test-integration: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) $(INTEGRATION)
	$(DEV)/bin/python $(PYTEST) $(addprefix --ignore=,$(INTEGRATION)) -m "integration and not compilers"

test-ptx: $(DEV)/ready
	$(AS_PTX) tests/ptx tests/operators tests/optimizers

test-slow: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) -m slow

# Needs the packages that .ci/install_compilers.sh names.
test-compilers: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) -m compilers
	CC=clang $(DEV)/bin/fused-ops check

# Inductor in conda-forge's torch reads CONDA_PREFIX.
test-oldest: export CONDA_PREFIX := $(abspath $(OLDEST))
test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/fused-ops check
	$(OLDEST)/bin/python $(PYTEST) $(VERSION_TESTS) $(call part,2/4)
	$(OLDEST)/bin/python -m pytest -q tests/models/test_patch_families.py tests/models/test_patch_attention.py \
	  -k '(every_site or layerwise) and flux and not flux2'

test-newest: $(NEWEST)/ready
	$(NEWEST)/bin/fused-ops check
	$(NEWEST)/bin/python $(PYTEST) $(VERSION_TESTS) $(call part,1/4)
	CUDA_VISIBLE_DEVICES= $(NEWEST)/bin/python $(PYTEST) --ptx $(LAUNCH_TESTS)

test-triton-3.6: $(DEV)/ready $(OLD_TRITON)/ready
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(DEV)/bin/python $(PYTEST) $(KERNEL_TESTS) $(call part,3/6)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(AS_PTX) $(LAUNCH_TESTS)

# The newest release that triton-windows has.
test-triton-3.8: $(DEV)/ready $(WINDOWS_TRITON)/ready
	PYTHONPATH=$(abspath $(WINDOWS_TRITON)) $(AS_PTX) $(LAUNCH_TESTS)

# The newest huggingface-hub registers a pytest plugin that the old one lacks.
test-diffusers-0.35: $(DEV)/ready $(OLD_DIFFUSERS)/ready
	PYTHONPATH=$(abspath $(OLD_DIFFUSERS)) $(DEV)/bin/python $(PYTEST) -p no:huggingface_hub $(PATCH_TESTS) \
	  -m "not integration" $(call part,1/2)
	PYTHONPATH=$(abspath $(OLD_DIFFUSERS)) $(DEV)/bin/python -m pytest -q -p no:huggingface_hub bench/test_block_traffic.py

test-ascend: $(ASCEND)/ready $(NPU_IRS_READY)
	$(ASCEND)/bin/python $(PYTEST) $(KERNEL_TESTS) $(call part,2/6)
	$(ASCEND)/bin/python $(PYTEST) tests/ascend/*.py --turn $(TURN)
	BISHENGIR_BIN=$(call bishengir,1.0.0) $(ASCEND)/bin/python -m pytest -q tests/ascend/test_audit_checks.py

# Each compiler takes a third of the cases, so that every case runs once.
test_hivm = BISHENGIR_BIN=$(call bishengir,$(1)) $(AS_HIVM) tests/hivm --part $(2)/$(3) --turn $(TURN)
test-hivm: $(ASCEND)/ready $(NPU_IRS_READY)
	$(call for_each,test_hivm,$(NPU_IRS))

test-install: $(DEV)/ready
	.ci/test_install.sh $(abspath $(DEV))/bin/python

# Tools that read the source need the command's folder under its installed name.
build/typed:
	mkdir -p $@ && ln -s ../../autotune $@/fused_ops_autotune

lint: $(DEV)/ready build/typed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	MYPYPATH=build/typed $(DEV)/bin/mypy -p fused_ops -p fused_ops_autotune

# The pages link to each other and to results as they lie in the repository, so the site gets the same layout.
docs: $(DEV)/ready build/typed
	rm -rf build/manual && mkdir -p build/manual/bench
	cp -r README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs build/manual
	cp -r bench/results build/manual/bench
	$(DEV)/bin/mkdocs build --strict

bench: $(DEV)/ready
	$(DEV)/bin/python -m pytest -q bench --benchmark-columns=median,rounds --benchmark-sort=name
	$(DEV)/bin/fused-ops bench --quick

# Each target takes a different part, so each vendor's compilers see every launch once between them.
# With AUDIT_EVERY=3, as in `make ci`, they see every third.
AUDIT_EVERY := 1
shares = $(call calculate,$(1) * $(AUDIT_EVERY))
audit_share = fused-ops audit --target $(1) --part $(call calculate,($(2) - 1 + $(TURN)) % $(call shares,$(3)) + 1)/$(call shares,$(3))
# Compilers change places after a whole round of the shares. At the same pace, each would always meet the same ones.
compiler = $(word $(call calculate,($(2) - 1 + $(TURN) / $(call shares,$(3))) % $(words $(1)) + 1),$(1))
say_turn = @echo "To repeat these shares: make $@ TURN=$(TURN) AUDIT_EVERY=$(AUDIT_EVERY)"
audit: audit-gpu audit-cpu audit-ascend

# sm_90 gets the Triton of a plain install, and sm_120 the oldest that has a direct launch.
stack_sm_90 := $(NEWEST)
stack_sm_120 := PYTHONPATH=$(abspath $(OLD_TRITON)) $(DEV)
audit_gpu = $(or $(stack_$(1)),$(DEV))/bin/$(audit_share)
audit-gpu: $(DEV)/ready $(NEWEST)/ready $(OLD_TRITON)/ready
	$(say_turn)
	$(call for_each,audit_gpu,$(GPUS))

audit_cpu = CC=$(call compiler,gcc clang,$(2),$(3)) $(DEV)/bin/$(audit_share)
audit-cpu: $(DEV)/ready
	$(say_turn)
	$(call for_each,audit_cpu,$(CPUS))

audit_npu = BISHENGIR_BIN=$(call bishengir,$(call compiler,$(NPU_IRS),$(2),$(3))) $(ASCEND)/bin/$(audit_share)
audit-ascend: $(ASCEND)/ready $(NPU_IRS_READY)
	$(say_turn)
	$(call for_each,audit_npu,$(NPUS))
	$(ASCEND)/bin/$(call audit_share,Ascend950PR,1,12)

audit-full: $(DEV)/ready $(ASCEND)/ready $(NPU_IRS_READY)
	set -e; for target in $(GPUS); do $(DEV)/bin/fused-ops audit --target $$target; done
	set -e; for cc in gcc clang; do for target in $(CPUS); do CC=$$cc $(DEV)/bin/fused-ops audit --target $$target; done; done
	set -e; for version in $(NPU_IRS); do export BISHENGIR_BIN=$(call bishengir,$$version); \
	  for target in $(NPUS); do $(ASCEND)/bin/fused-ops audit --target $$target; done; \
	  $(AS_HIVM) tests/hivm tests/operators tests/optimizers; done
	$(ASCEND)/bin/fused-ops audit --target Ascend950PR
	$(ASCEND)/bin/python $(PYTEST) -m slow tests/ascend/test_subsets.py

# After a kernel's revision is raised, or a workload is added. The first table serves all of $(NPUS).
tables: $(ASCEND)/ready $(NPU_IRS_READY)
	$(ASCEND)/bin/python -m fused_ops_autotune.tuning.shipped_tables Ascend910B2 \
	  $(foreach version,$(NPU_IRS),$(call bishengir,$(version)))
	$(ASCEND)/bin/python -m fused_ops_autotune.tuning.shipped_tables Ascend950PR $(call bishengir,1.2.0)

ascend-counts: $(ASCEND)/ready $(NPU_IRS_READY)
	set -e; for version in $(NPU_IRS); do BISHENGIR_BIN=$(call bishengir,$$version) \
	  $(ASCEND)/bin/python -m pytest -q --hivm --update-baseline tests/hivm/test_counts.py; done

# The benchmarks run alone. Then each core takes whole targets, so that neither waits for the other.
ci: $(CI_ALONE)
	@echo "To repeat this run: make ci TURN=$(TURN)"
	$(MAKE) --jobs=2 --output-sync WORKERS=1 AUDIT_EVERY=3 ci-other-stacks $(CI_DEV_STACK)

# One at a time, since installing each of their environments writes to the checkout.
ci-other-stacks:
	$(MAKE) --jobs=1 $(CI_OTHER_STACKS)

# GitHub's workflow makes a job of each.
ci-targets:
	@$(PYTHON) -c 'import json, sys; print(json.dumps(sys.argv[1:]))' $(CI_ALONE) $(CI_DEV_STACK) $(CI_OTHER_STACKS)

$(DEV)/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python $(PIP_INSTALL) -r requirements-dev.txt
	touch $@

.venvs/triton-%/ready: | $(DEV)/ready
	$(DEV)/bin/python $(PIP_INSTALL) --no-deps --upgrade --target $(@D) triton==$*.0
	touch $@

# All that pyproject.toml promises at its lowest. With micromamba, that is a CPU build, and Python comes with it.
$(OLDEST)/ready: pyproject.toml
	rm -rf $(OLDEST)
	if command -v micromamba >/dev/null; then \
	  micromamba create -q -y -p $(abspath $(OLDEST)) -c conda-forge python=3.10 'pytorch=2.7.1=cpu*' pip; \
	  $(OLDEST)/bin/python $(PIP_INSTALL) triton==3.3.0; \
	else \
	  python3.10 -m venv $(OLDEST) && $(OLDEST)/bin/python $(PIP_INSTALL) torch==2.7.1; \
	fi
	$(OLDEST)/bin/python $(PIP_INSTALL) -e ".[test,diffusers]"
	touch $@

# uv, because it unpacks the gigabytes of a CUDA build in parallel.
$(NEWEST)/ready: pyproject.toml requirements-newest.txt | $(DEV)/ready
	$(PYTHON) -m venv $(NEWEST)
	$(DEV)/bin/uv pip install -q --python $(NEWEST)/bin/python -r requirements-newest.txt
	touch $@

# With the libraries of its time: its pipelines cannot import the newest, and that accelerate unwraps models differently.
$(OLD_DIFFUSERS)/ready: | $(DEV)/ready
	$(DEV)/bin/python $(PIP_INSTALL) --no-deps --upgrade --target $(OLD_DIFFUSERS) diffusers==0.35.0 \
	  accelerate==1.6.0 huggingface-hub==0.36.0 peft==0.17.1 tokenizers==0.22.1 transformers==4.57.1
	touch $@

.venvs/npu-ir-%/ready: | $(ASCEND)/ready
	$(ASCEND)/bin/python $(PIP_INSTALL) --no-deps --upgrade --target $(@D) ascendnpu-ir==$*
	touch $@

# torch 2.7.1 without the Triton that its CUDA build brings: conda-forge's CPU build if micromamba is here.
$(ASCEND)/ready: pyproject.toml
	rm -rf $(ASCEND)
	if command -v micromamba >/dev/null; then \
	  micromamba create -q -y -p $(abspath $(ASCEND)) -c conda-forge python=3.11 'pytorch=2.7.1=cpu*' 'numpy<2' pip; \
	else \
	  $(PYTHON) -m venv $(ASCEND) && $(ASCEND)/bin/python $(PIP_INSTALL) torch==2.7.1 && \
	  $(ASCEND)/bin/python -m pip uninstall -q -y triton; \
	fi
	$(ASCEND)/bin/python $(PIP_INSTALL) triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 'numpy<2' \
	  filelock joblib rich typer typing-extensions hypothesis pytest pytest-xdist
	$(ASCEND)/bin/python $(PIP_INSTALL) --no-deps -e .
	touch $@
