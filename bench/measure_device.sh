#!/usr/bin/env bash
# Tests, tunes and times the library on this machine's accelerator, with the packages already here and no network.
#
#   bench/measure_device.sh DIR [STAGE...]
#
# Each stage takes under eight minutes. With none named, all run. REHEARSE=1 allows a run with no accelerator, on a
# small share of each stage. DIR gets log.txt, the tuned table, and a results file for each benchmark stage.
set -uo pipefail
all_stages=(tests training sanitizer tune rows lists models)
if [ $# -lt 1 ]; then
  echo "usage: $0 DIR [STAGE...], with stages from: ${all_stages[*]}" >&2
  exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
shift
stages=("$@")
[ $# -gt 0 ] || stages=("${all_stages[@]}")
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3}

# The two packages under their installed names, with no installation.
path=$(mktemp -d)
trap 'rm -rf "$path"' EXIT
ln -s "$PWD/fused_ops" "$path/fused_ops"
ln -s "$PWD/autotune" "$path/fused_ops_autotune"
export PYTHONPATH=$path${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 FUSED_OPS_CONFIG_DIR=$out

limit() { timeout --signal=INT --kill-after=10 "$@"; }
fused_ops() { limit "$1" "$python" -m fused_ops_autotune "${@:2}"; }
has() { "$python" -c "import $1" 2>/dev/null; }
pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short)
workers=()
has xdist && workers=(-n "$(($(nproc) < 8 ? $(nproc) : 8))")
tests=() cases=() model=(--blocks 4)
if [ "${REHEARSE:-}" = 1 ]; then
  export FUSED_OPS_BACKEND=interpreter  # for which the workloads are made tiny
  tests=(-k "example or decay_comes or test_ema or nothing_to_patch") cases=(--workload dit-xl --dtype bfloat16) model=(--blocks 1 --no-compile)
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.accelerator.is_available())'; then
  echo "There is no accelerator here. Set REHEARSE=1 to try the stages in the interpreter." >&2
  exit 2
fi

stage_tests() {
  fused_ops 30 info && limit 430 "${pytest[@]}" "${workers[@]}" "${tests[@]}" tests/operators
}

stage_training() {
  local folders=(tests/optimizers)
  if has "diffusers, peft"; then folders+=(tests/models/test_patch.py); else echo "No diffusers and peft: models are not tested."; fi
  limit 450 "${pytest[@]}" "${workers[@]}" "${tests[@]}" "${folders[@]}"
}

stage_sanitizer() {
  local prefix=(compute-sanitizer --tool memcheck --error-exitcode 1)
  if ! command -v compute-sanitizer >/dev/null || [ "${REHEARSE:-}" = 1 ]; then
    echo "NOT RUN: this stage needs compute-sanitizer and an NVIDIA GPU."
    return
  fi
  # Without the caching allocator, every tensor has bounds of its own.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 limit 460 "${prefix[@]}" "${pytest[@]}" tests/operators/test_{rows,lists,foreach,list_norms,aclnn,properties}.py
}

stage_tune() { fused_ops 465 tune --budget 420 "${cases[@]}"; }

bench() {
  local picture=()
  has matplotlib && picture=(--plot "$out/$1.png")
  fused_ops 465 bench --kind "$1" --budget 380 --json "$out/$1.json" "${picture[@]}" "${cases[@]}" "${@:2}"
}
stage_rows() { bench rows; }
# torch.compile takes minutes over a list of hundreds of tensors.
stage_lists() { bench lists --no-compile; }

stage_models() {
  if ! has diffusers; then
    echo "NOT RUN: this stage needs diffusers."
    return
  fi
  fused_ops 460 bench --model dit-xl "${model[@]}" --json "$out/dit-xl.json"
}

failed=()
for stage in "${stages[@]}"; do
  if ! declare -F "stage_$stage" >/dev/null; then
    echo "unknown stage $stage; expected one of: ${all_stages[*]}" >&2
    exit 2
  fi
  { echo "== $stage"; "stage_$stage"; } 2>&1 | tee -a "$out/log.txt" || failed+=("$stage")
done
rm -f "$out"/.*.lock
echo "Failed stages: ${failed[*]:-none}" | tee -a "$out/log.txt"
[ ${#failed[@]} -eq 0 ]
