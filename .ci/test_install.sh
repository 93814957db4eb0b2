#!/usr/bin/env bash
# A built wheel and a git URL must each install, offer the compile backends, and pass `fused-ops check` elsewhere.
set -euo pipefail
python=$1
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone -q "$root" source
"$python" -m pip wheel -q --no-deps -w dist ./source
# As a plain path, so that its editable install of the checkout stays out of sight.
dependencies=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
for origin in dist/*.whl "git+file://$root"; do
  rm -rf env
  "$python" -m venv --without-pip env
  "$python" -m pip --python env/bin/python install -q --no-deps "$origin"
  site=$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "$dependencies" > "$site/dependencies.pth"
  test -f "$site/fused_ops/py.typed" -a -f "$site/fused_ops/configs/ascend910b2.json"
  # torch finds the compile backends through the installed entry points, with no import of ours.
  env/bin/python - <<'PYTHON'
import torch

for name in ("fused_ops", "fused_ops_eager"):
    assert torch._dynamo.lookup_backend(name).__module__.startswith("fused_ops.")
PYTHON
  env/bin/fused-ops check | grep "backend: cpu"
done
