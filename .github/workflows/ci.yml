name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint docs test-install bench test-diffusers-0.35, test test-integration, test-ptx, test-compilers test-triton-3.6, test-oldest test-newest, test-ascend test-hivm, audit]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/install_compilers.sh
      - run: make ${{ matrix.targets }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
