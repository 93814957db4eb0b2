#!/usr/bin/env bash
# What `make ci/compilers` and `make audit` need, on Debian or Ubuntu for x86-64.
set -euo pipefail
if type gcc clang aarch64-linux-gnu-gcc qemu-aarch64 >/dev/null 2>&1; then exit 0; fi
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
[ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
"${apt[@]}" update
"${apt[@]}" install -y --no-install-recommends gcc libc6-dev clang gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user >/dev/null
