#!/usr/bin/env bash
# A built wheel and a git URL must install the same files. Those must offer the compile backends, and pass
# `fused-ops check` away from the checkout.
set -euo pipefail
python=$1
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install() { # FOLDER ORIGIN. Prints where the packages went.
  "$python" -m venv --without-pip "$1" &&
    "$python" -m pip --python "$1/bin/python" install -q --no-deps --no-compile "$2" >&2 &&
    "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

git clone -q "$root" source
"$python" -m pip wheel -q --no-deps -w dist ./source
site=$(install from-wheel dist/*.whl)
git_site=$(install from-git "git+file://$root")
# These two files name the origin, and the script's interpreter.
diff -r --exclude=direct_url.json --exclude=RECORD "$site" "$git_site"
test -f "$site/fused_ops/py.typed" -a -f "$site/fused_ops/configs/ascend910b2.json"

# As a plain path, so that its editable install of the checkout stays out of sight.
"$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' >"$site/dependencies.pth"
# torch finds the compile backends through the installed entry points, with no import of ours.
from-wheel/bin/python - <<'PYTHON'
import torch

for name in ("fused_ops", "fused_ops_eager"):
    assert torch._dynamo.lookup_backend(name).__module__.startswith("fused_ops.")
PYTHON
from-wheel/bin/fused-ops check | grep "backend: cpu"
