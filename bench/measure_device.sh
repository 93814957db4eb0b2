#!/usr/bin/env bash
# Tests, tunes and times the library on this machine's accelerator, with the packages already here and no network.
#
#   bench/measure_device.sh DIR [STAGE...]
#
# With no stage named, `check`, `speed` and `peers` run, most valuable first. Each ends within nine minutes, so each
# can be a command of its own, and leaves usable results if it is cut short. These stages are parts of those:
# `tests`, `training`, `sanitizer`, `tune`, `rows`, `lists`, `models` and `budgets`. Without diffusers, the model is
# dit-blocks, and the tests of models are left out.
# DIR gets log.txt, the tuned table, and a results file for each benchmark.
#
#   STAGE_SECONDS  The time limit of each stage. The default is 500.
#   PYTHON         The interpreter. The default is python3.
#   KEPT_TABLES    Where a copy of the tuned table is kept, for a later run with an empty DIR. The default is
#                  build/tuned. Delete it to tune afresh.
#   REHEARSE=1     Runs a small part of each stage, without an accelerator.
set -uo pipefail
default_stages=(check speed peers)
all_stages=("${default_stages[@]}" tests training sanitizer tune rows lists models budgets)
if [ $# -lt 1 ]; then
  echo "usage: $0 DIR [STAGE...], with stages from: ${all_stages[*]}" >&2
  exit 2
fi
stages=("${@:2}")
[ $# -gt 1 ] || stages=("${default_stages[@]}")
for stage in "${stages[@]}"; do
  if [[ ! $stage =~ ^[a-z]+$ || " ${all_stages[*]} " != *" $stage "* ]]; then
    echo "unknown stage $stage; expected one of: ${all_stages[*]}" >&2
    exit 2
  fi
done
stage_seconds=${STAGE_SECONDS:-500}
if [[ ! $stage_seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "STAGE_SECONDS is $stage_seconds; expected a whole number of seconds" >&2
  exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3}
kept_tables=${KEPT_TABLES:-$PWD/build/tuned}

# The two packages under their installed names, with no installation.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" "$out"/.*.lock' EXIT
ln -s "$PWD/fused_ops" "$scratch/fused_ops"
ln -s "$PWD/autotune" "$scratch/fused_ops_autotune"
export PYTHONPATH=$scratch${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 FUSED_OPS_CONFIG_DIR=$out
# Triton's default. Unless it is set, torch.compile moves it, and kernels compile twice.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${TRITON_HOME:-~}/.triton/cache}

# Time. A step gets a share of what its stage has left, so what one does not use goes to the next.
deadline=$stage_seconds
share() { echo $(((deadline - SECONDS) * $1 / 100)); }
within() { # PERCENT COMMAND...
  local seconds status=124
  seconds=$(share "$1")
  if [ "$seconds" -gt 0 ]; then
    timeout --signal=INT --kill-after=15 "$seconds" "${@:2}"
    status=$?
  fi
  if [ $status = 124 ] || [ $status = 137 ]; then echo "CUT SHORT, by time or by the system: ${*:2}"; fi
  return $status
}

has() { within 20 "$python" -c "import $1" >/dev/null 2>&1; }
fused_ops() { within "$1" "$python" -m fused_ops_autotune "${@:2}"; }
# The budget leaves room for starting up and for the last case, so that the command ends by itself.
budgeted() { fused_ops "$1" "${@:2}" --budget $(($(share "$1") * 85 / 100)); }

tests=() cases=() sizes=() model=(--blocks 4)
if [ "${REHEARSE:-}" = 1 ]; then
  export FUSED_OPS_BACKEND=interpreter # for which the workloads are made tiny
  tests=(-k "example or decay_comes or test_ema or nothing_to_patch")
  cases=(--dtype bfloat16)
  sizes=(--size tiny)
  model=(--blocks 1)
  kept_tables=${KEPT_TABLES:-$scratch/kept} # so that no real run finds this table
elif ! within 50 "$python" -c 'import sys, torch; sys.exit(not torch.accelerator.is_available())'; then
  echo "There is no accelerator here. Set REHEARSE=1 to try the stages in the interpreter." >&2
  exit 2
fi

pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short)
run_tests() { # PERCENT ARGUMENT...
  local workers=()
  has xdist && workers=(-n "$(($(nproc) < 16 ? $(nproc) : 16))")
  # Or each worker would start a compiler for every core.
  TORCHINDUCTOR_COMPILE_THREADS=1 within "$1" "${pytest[@]}" "${workers[@]}" "${tests[@]}" "${@:2}"
}

test_training() { # PERCENT FOLDER...
  local folders=("${@:2}" tests/optimizers tests/models/test_{budget,lora_patterns}.py)
  if has "diffusers, peft"; then
    folders+=(tests/models/test_patch.py)
  else
    echo "NOT RUN: the tests of models need diffusers and peft."
  fi
  run_tests "$1" "${folders[@]}"
}

sanitize() {
  if ! command -v compute-sanitizer >/dev/null || [ "${REHEARSE:-}" = 1 ]; then
    echo "NOT RUN: the sanitizer needs compute-sanitizer and an NVIDIA GPU."
    return
  fi
  local file job jobs=() status=0
  for file in tests/operators/test_{every_row_operator,rows,norm_rope,gated_activation,gelu_tanh,dequantize}.py \
    tests/operators/test_{lists,foreach,list_norms,aclnn,properties}.py tests/optimizers/test_{fused_options,adafactor}.py; do
    # Side by side, as each is slow. Without the caching allocator, every tensor has bounds of its own.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 within 100 compute-sanitizer --tool memcheck --error-exitcode 1 \
      "${pytest[@]}" "$file" >"$scratch/${file##*/}.log" 2>&1 &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  tail -v -n +1 "$scratch"/*.log
  return $status
}

# DIR may be emptied between commands, so the table has a copy in the checkout.
tables_in() { grep -ls '"entries": \[' "$1"/*.json; }
restore_table() {
  local table
  [ -z "$(tables_in "$out")" ] || return 0
  tables_in "$kept_tables" | while read -r table; do
    cp "$table" "$out" && echo "Using the table that an earlier run tuned. To start afresh, delete $table."
  done
}
keep_table() {
  local table
  tables_in "$out" | while read -r table; do mkdir -p "$kept_tables" && cp "$table" "$kept_tables"; done
}

tune() { # PERCENT
  local status=0
  budgeted "$1" tune "${cases[@]}" || status=1
  keep_table
  return $status
}

bench() { # PERCENT NAME OPTION...
  local picture=()
  has matplotlib && picture=(--plot "$out/$2.png")
  budgeted "$1" bench --json "$out/$2.json" "${picture[@]}" "${cases[@]}" "${@:3}"
}

time_model() { # PERCENT SUFFIX OPTION...
  local name=dit-xl
  if ! has diffusers; then
    name=dit-blocks
    echo "There is no diffusers here, so the model is $name: DiT-XL's blocks in plain PyTorch."
  fi
  fused_ops "$1" bench --model $name "${model[@]}" --json "$out/$name$2.json" "${@:3}"
}

# Inductor is left out, since it may take the whole stage to compile.
time_budgets() { # PERCENT
  local picture=()
  has matplotlib && picture=(--plot "$out/budgets.png")
  time_model "$1" -budgets --budgets --no-compile "${picture[@]}"
}

# A step runs even if the one before it failed, so that one run shows every fault.
stage_check() {
  local status=0
  fused_ops 15 info || status=1
  test_training 65 tests/operators || status=1
  sanitize || status=1
  return $status
}

stage_speed() {
  local status=0
  tune 55 || status=1
  bench 100 operators --no-compile || status=1
  return $status
}

# torch.compile takes minutes over a list of hundreds of tensors, so only rows get that peer.
stage_peers() {
  local status=0
  time_budgets 25 || status=1
  budgeted 25 bench --sweep --op linear,dequantize --no-compile "${sizes[@]}" --json "$out/linear.json" || status=1
  bench 60 compile --kind rows || status=1
  time_model 100 "" || status=1
  return $status
}

stage_tests() { fused_ops 15 info && run_tests 100 tests/operators; }
stage_training() { test_training 100; }
stage_sanitizer() { sanitize; }
stage_tune() { tune 100; }
stage_rows() { bench 100 rows --kind rows; }
stage_lists() { bench 100 lists --kind lists --no-compile; }
stage_models() { time_model 100 ""; }
stage_budgets() { time_budgets 100; }

restore_table | tee -a "$out/log.txt"
failed=()
for stage in "${stages[@]}"; do
  { echo "== $stage"; "stage_$stage"; } 2>&1 | tee -a "$out/log.txt" || failed+=("$stage")
  deadline=$((SECONDS + stage_seconds))
done
if grep -q '^UNTUNED' "$out/log.txt"; then
  echo "WARNING: some results are of untuned configs. log.txt says which, after UNTUNED." | tee -a "$out/log.txt"
fi
echo "Failed stages: ${failed[*]:-none}" | tee -a "$out/log.txt"
[ ${#failed[@]} -eq 0 ]
