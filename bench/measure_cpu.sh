#!/usr/bin/env bash
# Makes every result file that the manual cites for a CPU. Nothing else may run meanwhile.
#
#   bench/measure_cpu.sh DIR [RESULT...]
#
# With no result named, it makes them all. torchao and bitsandbytes are compared where they are installed.
set -euo pipefail
if [ $# -lt 1 ]; then
  echo "usage: $0 DIR [RESULT...]" >&2
  exit 2
fi
mkdir -p "$1"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
python=${PYTHON:-.venvs/dev/bin/python}
export CUDA_VISIBLE_DEVICES=

bench() { "$python" -m fused_ops_autotune bench --json "$out/$result.json" "$@"; }

measure() {
  case $result in
    rows) bench --kind rows --plot "$out/rows.png" ;;
    float16 | float32) bench --kind rows --workload flux1 --dtype "$result" ;;
    sweep) bench --sweep ;;
    default-allocator) THP_MEM_ALLOC_ENABLE=0 bench --op ada_layer_norm --workload sd3.5 ;;
    lists) bench --kind lists --workload dit-xl --no-compile ;;
    flux1) bench --model flux1 --no-compile ;;
    dit-xl) bench --model dit-xl ;;
    flux1-budgets | wan-1.3b-budgets) bench --model "${result%-budgets}" --budgets --plot "$out/$result.png" ;;
    tracing) "$python" -m pytest -q bench/test_patch_overhead.py --figures "$out/tracing.json" ;;
    memory) bench --model dit-xl --blocks 28 --memory ;;
    host) "$python" -m pytest -q bench/test_{host,launch}_overhead.py --figures "$out/host.json" ;;
    streams) "$python" -m pytest -q bench/test_block_traffic.py --figures "$out/streams.json" ;;
    8bit) "$python" bench/compare_8bit.py "$out" ;;
    error-ratios) PYTHONPATH=tests "$python" tests/models/error_ratios.py "$out/error-ratios.json" ;;
    *) echo "unknown result $result; expected one of: ${all[*]}" >&2 && exit 2 ;;
  esac
}

all=(flux1-budgets wan-1.3b-budgets flux1 dit-xl tracing rows float16 float32 default-allocator lists sweep host
  memory 8bit streams error-ratios)
results=("${@:2}")
[ $# -gt 1 ] || results=("${all[@]}")
for result in "${results[@]}"; do measure; done
