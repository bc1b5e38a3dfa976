name: Builds

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build and try the command
        run: |
          cargo install --locked --path crates/flashcore-cli --root dist
          dist/bin/flashcore info
      # On Linux this builds in a manylinux container. One wheel serves every Python from 3.10.
      - uses: PyO3/maturin-action@v1
        with:
          working-directory: crates/flashcore-py
          manylinux: "2_28"
          args: --release --locked --out ../../dist/wheels --target-dir ../../target/wheel
      - name: Try the wheel
        run: |
          python -m pip install dist/wheels/*.whl
          python .ci/consumer/main.py "$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"
      - uses: actions/upload-artifact@v4
        with:
          name: flashcore-${{ matrix.system }}
          path: |
            dist/bin
            dist/wheels
