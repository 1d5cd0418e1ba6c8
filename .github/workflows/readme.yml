# The README's commands, on each operating system.
name: README

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  commands:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      # Windows has no python3, and keeps a virtual environment's programs in Scripts.
      PLATFORM: ${{ matrix.os == 'windows-latest' && 'PYTHON=python BIN=.venv/Scripts' || '' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install .
      - run: phloem info
      - run: make demo $PLATFORM
      - run: make test $PLATFORM
