# A contributor needs `run`, `test`, `lint`, `docs`, `bench`, `audit`, `tables` and `ci`. Each part of CI is a target
# too, such as `ci/ptx`. Every target makes the environments that it needs, under .venvs/.
PYTHON ?= python3
SHELL := bash
.SHELLFLAGS := -o pipefail -c
# Python compiles the modules that are used, once, which is far quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE
# Triton's default. Unless it is set, torch.compile moves it, and kernels compile twice.
export TRITON_CACHE_DIR ?= $(or $(TRITON_HOME),$(HOME))/.triton/cache

DEV := .venvs/dev
ASCEND := .venvs/ascend-3.6
OLD_ASCEND := .venvs/ascend-3.2
OLDEST := .venvs/oldest
NEWEST := .venvs/newest
OLD_TRITON := .venvs/triton-3.6
WINDOWS_TRITON := .venvs/triton-3.8
OLD_DIFFUSERS := .venvs/diffusers-0.35
NPU_WHEELS := .venvs/npu-wheels
# Ascend's older compilers, which OLD_ASCEND uses. ASCEND has its own inside.
NPU_IRS := 1.0.0 1.1.0 1.2.0
bishengir = $(abspath .venvs)/npu-ir-$(1)/ascendnpuir/bin

# Every part and share turns with the commit, so that no case is always left out. Outside a checkout, the turn is 0.
ifndef TURN
TURN := $(shell echo $$((16#$$(git rev-parse --short=7 --verify -q HEAD 2>/dev/null || echo 0))))
endif
export TURN
# Every test runs on the development stack. Each other stack repeats a part of them, or with FULL=1 all.
part = --part $(if $(FULL),1/1,$(1)) --turn $(TURN)
# A share takes one of N parts. `make ci`, which has only one machine, cuts it into twice as many.
SHARE_EVERY := 1
share = $(call part,$(1)/$(shell echo $$(($(2) * $(SHARE_EVERY)))))
# One of the older compilers has its turn, or with FULL=1 all. It stays for 27 turns, so that it meets every share.
OLD_COMPILERS := $(if $(FULL),$(NPU_IRS),$(word $(shell echo $$(($(TURN) / 27 % 3 + 1))),$(NPU_IRS)))
ASCEND_READY := $(OLD_COMPILERS:%=.venvs/npu-ir-%/ready) $(OLD_ASCEND)/ready $(ASCEND)/ready
# Runs OLD_ASCEND's Python with each of those compilers, whose version is then `$$version`.
on_old_ascend = set -e; for version in $(OLD_COMPILERS); do \
  BISHENGIR_BIN=$(call bishengir,$$version) $(OLD_ASCEND)/bin/python $(1); done
WORKERS := 2
PYTEST := -m pytest -q -n $(WORKERS) --dist worksteal
# The executors run on CPU tensors, even beside a GPU.
ptx_pytest = CUDA_VISIBLE_DEVICES= $(1)/bin/python $(PYTEST) --ptx

# These folders, and the tests marked `integration`, spend their time in other libraries and compilers.
INTEGRATION := tests/models tests/tools tests/trainers
# These trace the same models, and one process traces each only once.
PATCH_TESTS := $(wildcard $(patsubst %,tests/models/test_%*.py,patch rounding lora budget))
DIFFUSERS_TESTS := $(filter-out %_tracing.py,$(wildcard tests/models/test_patch*.py)) tests/models/test_rounding.py
# The stacks with another Triton leave out the tests that are about torch.compile.
KERNEL_TESTS := tests/operators tests/cpu/test_translator.py --deselect tests/operators/test_registration.py
LAUNCH_TESTS := tests/ptx/test_launch.py
# For the oldest and newest stacks: what leans hardest on private parts of torch and Triton.
VERSION_TESTS := tests/cpu/test_translator.py tests/operators/test_registration.py tests/operators/test_memory.py \
  tests/optimizers/test_fresh_gradients.py tests/optimizers/test_in_backward.py tests/optimizers/test_loss_scaling.py \
  tests/models/test_graph_models.py tests/models/test_graph_patterns.py tests/models/test_graph_inductor.py \
  tests/models/test_graph_autograd.py tests/optimizers/test_releases.py tests/runtime/test_torch_internals.py \
  tests/models/test_patch_tracing.py tests/optimizers/test_rules.py::test_the_step_is_one_graph \
  tests/operators/test_linear.py

# All of CI, both for `make ci` and for GitHub's workflow. After `lint`, the longest come first, so that the two cores
# finish together.
CI_PARTS := lint ci/patch ci/ptx ci/counts test ci/tools ci/graphs ci/hivm ci/integration ci/compilers ci/newest \
  ci/old-diffusers ci/audit-gpu ci/oldest ci/audit-cpu ci/ascend ci/audit-ascend ci/other-tritons ci/install docs \
  $(if $(FULL),ci/slow)

.PHONY: run test lint docs bench audit tables ci ci/list $(CI_PARTS) ci/slow

# ---- For contributors ----

run: $(DEV)/ready
	$(DEV)/bin/fused-ops check
	$(DEV)/bin/fused-ops bench --quick
	$(DEV)/bin/python bench/compare_lora.py

test: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) $(addprefix --ignore=,$(INTEGRATION)) -m "not integration and not compilers"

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

audit: ci/audit-gpu ci/audit-cpu ci/audit-ascend

FIT_TABLE := $(ASCEND)/bin/python -m fused_ops_autotune.tuning.shipped_tables
SAVE_COUNTS := -m pytest -q --hivm --update-baseline tests/hivm/test_counts.py
# After a kernel's revision is raised, or a workload is added. The first table serves every Ascend 910.
tables: OLD_COMPILERS := $(NPU_IRS)
tables: $(ASCEND_READY) $(NPU_IRS:%=.venvs/npu-ir-%/ready)
	$(FIT_TABLE) Ascend910B2 $(OLD_ASCEND)/bin/python $(foreach version,$(NPU_IRS),$(call bishengir,$(version)))
	$(FIT_TABLE) Ascend950PR $(OLD_ASCEND)/bin/python $(call bishengir,1.2.0)
	$(ASCEND)/bin/python $(SAVE_COUNTS) tests/hivm/test_estimates.py
	$(call on_old_ascend,$(SAVE_COUNTS))

# Each core takes whole parts. So no part starts workers, or lets idle threads spin on the other's core. Inductor is
# also told that the C++ compiler works, which each process would otherwise find out by starting several more.
TWO_AT_A_TIME := --jobs=2 --keep-going --output-sync --no-print-directory IN_CI=1 WORKERS=0 SHARE_EVERY=2 AUDIT_EVERY=4 \
  OMP_WAIT_POLICY=passive TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1
# In this order, one core installs what needs no lock while the other makes the development environment.
ALL_READY := $(DEV)/ready $(OLD_TRITON)/ready $(WINDOWS_TRITON)/ready $(OLD_DIFFUSERS)/ready $(ASCEND_READY) \
  $(NPU_WHEELS)/ready $(OLDEST)/ready $(NEWEST)/ready

# The environments come first, since make would pass over a long part whose environment is not ready yet. For the same
# reason, the pip that most of them need comes before them.
ci: .venvs/pip/ready
	@echo "To repeat this run: make ci TURN=$(TURN)"
	@.ci/times.sh start
	$(MAKE) $(TWO_AT_A_TIME) $(ALL_READY)
	$(MAKE) $(TWO_AT_A_TIME) $(CI_PARTS) || { .ci/times.sh print; exit 1; }
	@.ci/times.sh print

ifdef IN_CI
SHELL = .ci/times.sh run $@
endif

# GitHub's workflow makes a job of each.
ci/list:
	@$(PYTHON) -c 'import json, sys; print(json.dumps(sys.argv[1:]))' $(CI_PARTS)

# ---- Parts of CI on the development stack ----

ci/patch: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) $(PATCH_TESTS)

ci/graphs: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) tests/models tests/trainers $(addprefix --ignore=,$(PATCH_TESTS))

ci/tools: $(DEV)/ready $(NPU_WHEELS)/ready
	NPU_WHEELS=$(abspath $(NPU_WHEELS)) $(DEV)/bin/python $(PYTEST) tests/tools -m "not slow and not compilers"

ci/integration: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) $(addprefix --ignore=,$(INTEGRATION)) -m "integration and not compilers"

ci/ptx: $(DEV)/ready
	$(call ptx_pytest,$(DEV)) tests/ptx
	$(call ptx_pytest,$(DEV)) tests/operators tests/optimizers $(call share,1,1)

# Needs the packages that .ci/install_compilers.sh names.
ci/compilers: $(DEV)/ready
	$(DEV)/bin/python $(PYTEST) -m compilers
	CC=clang $(DEV)/bin/fused-ops check

# What `bench` can fail on. Each operator and peer runs once, and is not timed.
ci/counts: $(DEV)/ready
	$(DEV)/bin/python -m pytest -q bench --benchmark-disable -m "not only_timed"

ci/install: $(DEV)/ready
	.ci/test_install.sh $(abspath $(DEV))/bin/python

ci/slow: $(DEV)/ready $(ASCEND_READY) .venvs/npu-ir-1.2.0/ready
	$(DEV)/bin/python $(PYTEST) -m slow
	$(ASCEND)/bin/python $(PYTEST) -m slow tests/ascend/test_subsets.py
	BISHENGIR_BIN=$(call bishengir,1.2.0) $(OLD_ASCEND)/bin/python $(PYTEST) -m slow tests/ascend/test_subsets.py

# ---- Parts of CI on the other stacks ----

# Inductor in conda-forge's torch reads CONDA_PREFIX, and its vector code cannot be linked.
ci/oldest: export CONDA_PREFIX := $(abspath $(OLDEST))
ci/oldest: $(OLDEST)/ready
	$(OLDEST)/bin/fused-ops check
	TORCHINDUCTOR_VEC_ISA_OK=0 $(OLDEST)/bin/python $(PYTEST) $(VERSION_TESTS) $(call share,2,4)
	$(OLDEST)/bin/python -m pytest -q tests/models/test_patch_families.py tests/models/test_patch_attention.py \
	  -k '(every_site or layerwise) and flux and not flux2'

ci/newest: $(NEWEST)/ready
	$(NEWEST)/bin/fused-ops check
	$(NEWEST)/bin/python $(PYTEST) $(VERSION_TESTS) $(call share,1,4)
	$(call ptx_pytest,$(NEWEST)) $(LAUNCH_TESTS)

# The oldest Triton that has a direct launch, and the newest that triton-windows has.
ci/other-tritons: $(DEV)/ready $(OLD_TRITON)/ready $(WINDOWS_TRITON)/ready
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(DEV)/bin/python $(PYTEST) $(KERNEL_TESTS) $(call share,3,6)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(call ptx_pytest,$(DEV)) $(LAUNCH_TESTS)
	PYTHONPATH=$(abspath $(WINDOWS_TRITON)) $(call ptx_pytest,$(DEV)) $(LAUNCH_TESTS)

# The newest huggingface-hub registers a pytest plugin that the old one lacks.
ci/old-diffusers: $(DEV)/ready $(OLD_DIFFUSERS)/ready
	PYTHONPATH=$(abspath $(OLD_DIFFUSERS)) $(DEV)/bin/python $(PYTEST) -p no:huggingface_hub $(DIFFUSERS_TESTS) \
	  -m "not integration" $(call share,1,4)
	PYTHONPATH=$(abspath $(OLD_DIFFUSERS)) $(DEV)/bin/python -m pytest -q -p no:huggingface_hub bench/test_block_traffic.py

ci/ascend: $(ASCEND_READY)
	$(ASCEND)/bin/python $(PYTEST) $(KERNEL_TESTS) $(call part,2/12)
	$(ASCEND)/bin/python $(PYTEST) tests/ascend/*.py $(call part,1/2)
	$(OLD_ASCEND)/bin/python $(PYTEST) $(KERNEL_TESTS) $(call part,3/24)
	$(call on_old_ascend,$(PYTEST) tests/ascend/*.py $(call part,2/2))

# Between them, the two stacks run every case once.
HIVM_TESTS := --hivm tests/hivm $(if $(FULL),tests/operators tests/optimizers)
ci/hivm: $(ASCEND_READY)
	$(ASCEND)/bin/python $(PYTEST) $(HIVM_TESTS) $(call part,2-6/6)
	$(call on_old_ascend,$(PYTEST) $(HIVM_TESTS) --ignore=tests/hivm/test_estimates.py $(call part,1/6))

# ---- The audit: one process for each compiler, and .ci/audit.py says which targets and launches that gets ----

AUDIT_EVERY := 1
AUDIT := .ci/audit.py $(if $(FULL),--full,--turn $(TURN) --every $(AUDIT_EVERY))

ci/audit-gpu: $(DEV)/ready $(NEWEST)/ready $(OLD_TRITON)/ready
	$(DEV)/bin/python $(AUDIT) triton
	$(NEWEST)/bin/python $(AUDIT) newest-triton
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(DEV)/bin/python $(AUDIT) old-triton

ci/audit-cpu: $(DEV)/ready
	CC=gcc $(DEV)/bin/python $(AUDIT) gcc
	CC=clang $(DEV)/bin/python $(AUDIT) clang

ci/audit-ascend: $(ASCEND_READY)
	$(ASCEND)/bin/python $(AUDIT) triton-ascend
	$(call on_old_ascend,$(AUDIT) npu-ir-$$version)

# ---- Environments ----

PIP_INSTALL := -m pip install -q --no-compile
# `make ci` must not run two of these at once: an editable install writes to the checkout, and micromamba to its cache.
alone = $(if $(IN_CI),flock .venvs/$(1).lock)
# Installs packages into the target's folder, without their dependencies, for PYTHONPATH or PATH to name.
INSTALL_IN_FOLDER = .venvs/pip/bin/python $(PIP_INSTALL) --no-deps --upgrade --target $(@D)

$(DEV)/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEV)
	$(call alone,checkout) $(DEV)/bin/python $(PIP_INSTALL) -r requirements-dev.txt
	touch $@

# All that pyproject.toml promises at its lowest. With micromamba, that is a CPU build, and Python comes with it.
$(OLDEST)/ready: pyproject.toml
	rm -rf $(OLDEST)
	if command -v micromamba >/dev/null; then \
	  $(call alone,micromamba) micromamba create -q -y -p $(abspath $(OLDEST)) -c conda-forge \
	    python=3.10 'pytorch=2.7.1=cpu*' pip && \
	  $(OLDEST)/bin/python $(PIP_INSTALL) triton==3.3.0; \
	else \
	  python3.10 -m venv $(OLDEST) && $(OLDEST)/bin/python $(PIP_INSTALL) torch==2.7.1; \
	fi
	$(call alone,checkout) $(OLDEST)/bin/python $(PIP_INSTALL) -e ".[test,diffusers]"
	touch $@

# uv, because it unpacks the gigabytes of a CUDA build in parallel. That build cannot be imported without them.
$(NEWEST)/ready: pyproject.toml requirements-newest.txt | $(DEV)/ready
	$(PYTHON) -m venv --without-pip $(NEWEST)
	$(call alone,checkout) $(DEV)/bin/uv pip install -q --python $(NEWEST)/bin/python -r requirements-newest.txt
	touch $@

ASCEND_TOOLS := filelock joblib rich typer typing-extensions hypothesis pytest pytest-xdist

# torch_npu 2.13.0 goes with this torch. It comes first, since a CUDA build brings a Triton that must be overwritten.
$(ASCEND)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(ASCEND)
	$(ASCEND)/bin/python $(PIP_INSTALL) torch==2.13.0
	$(ASCEND)/bin/python $(PIP_INSTALL) triton-ascend==3.6.0.post4 $(ASCEND_TOOLS)
	$(call alone,checkout) $(ASCEND)/bin/python $(PIP_INSTALL) --no-deps -e .
	touch $@

# torch 2.7.1 without the Triton that its CUDA build brings: conda-forge's CPU build if micromamba is here.
$(OLD_ASCEND)/ready: pyproject.toml
	rm -rf $(OLD_ASCEND)
	if command -v micromamba >/dev/null; then \
	  $(call alone,micromamba) micromamba create -q -y -p $(abspath $(OLD_ASCEND)) -c conda-forge \
	    python=3.11 'pytorch=2.7.1=cpu*' 'numpy<2' pip; \
	else \
	  $(PYTHON) -m venv $(OLD_ASCEND) && $(OLD_ASCEND)/bin/python $(PIP_INSTALL) torch==2.7.1 && \
	  $(OLD_ASCEND)/bin/python -m pip uninstall -q -y triton; \
	fi
	$(OLD_ASCEND)/bin/python $(PIP_INSTALL) triton-ascend==3.2.0 pybind11 'numpy<2' $(ASCEND_TOOLS)
	$(call alone,checkout) $(OLD_ASCEND)/bin/python $(PIP_INSTALL) --no-deps -e .
	touch $@

# A pip of their own, so that the folders below wait for no other environment.
.venvs/pip/ready:
	$(PYTHON) -m venv $(@D)
	touch $@

.venvs/triton-%/ready: | .venvs/pip/ready
	$(INSTALL_IN_FOLDER) triton==$*.0
	touch $@

# With the libraries of its time: its pipelines cannot import the newest, and that accelerate unwraps models differently.
$(OLD_DIFFUSERS)/ready: | .venvs/pip/ready
	$(INSTALL_IN_FOLDER) diffusers==0.35.0 \
	  accelerate==1.6.0 huggingface-hub==0.36.0 peft==0.17.1 tokenizers==0.22.1 transformers==4.57.1
	touch $@

# Only the wheel's programs are used, so any Python can take the wheel for 3.11.
.venvs/npu-ir-%/ready: | .venvs/pip/ready
	$(INSTALL_IN_FOLDER) --python-version 3.11 ascendnpu-ir==$*
	touch $@

# The peers on an NPU. A test reads their files, and nothing imports them.
$(NPU_WHEELS)/ready: | .venvs/pip/ready
	$(INSTALL_IN_FOLDER) --python-version 3.11 torch-npu==2.13.0 mindiesd==3.4.1
	touch $@

# Tools that read the source need the command's folder under its installed name.
build/typed:
	mkdir -p $@ && ln -s ../../autotune $@/fused_ops_autotune
