name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      targets: ${{ steps.list.outputs.targets }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: |
          targets=$(make -s ci/list)
          echo "targets=$targets" >> "$GITHUB_OUTPUT"
  make:
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(needs.list.outputs.targets) }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # Most jobs need this environment, and one copy serves them all. The others together would not fit the cache.
      - uses: actions/cache@v4
        with:
          path: .venvs/dev
          key: dev-${{ steps.python.outputs.python-version }}-${{ hashFiles('pyproject.toml', 'requirements-dev.txt') }}
      # A compiled kernel is found by its source and its compiler, so a stale one is never used.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/fused_ops
            ~/.triton/cache
          key: kernels-${{ matrix.target }}-${{ hashFiles('fused_ops/**/kernels.py', 'fused_ops/kernels/**', 'fused_ops/backends/cpu/**', 'requirements-*.txt') }}
          restore-keys: kernels-${{ matrix.target }}-
      - run: .ci/install_compilers.sh
      - run: make ${{ matrix.target }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
