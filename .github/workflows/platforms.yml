name: Platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable ".[tflite]" onnxruntime pytest pytest-xdist scipy
      # These need no PyTorch, and cover all that differs between platforms.
      - run: >
          python -m pytest --quiet --numprocesses auto --ignore tests/targets/cpu/test_layouts.py
          tests/runtime tests/targets/cpu tests/targets/state tests/kernels tests/lower tests/ir tests/cli
          tests/integrations/test_platforms.py tests/integrations/test_processes.py
