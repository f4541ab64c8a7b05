name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # A kernel that doesn't compile would otherwise only cause its tests to be skipped.
  MLSERVER_LLM_REQUIRE_KERNELS: "1"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-24.04, python: "3.11"}
          - {os: ubuntu-24.04, python: "3.12"}
          - {os: macos-15, python: "3.12"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Keep the test models
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ runner.os }}-${{ hashFiles('tests/support/models.py') }}
      - name: Take torch's CPU build, which is gigabytes smaller than PyPI's
        if: runner.os == 'Linux'
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --no-deps \
            --index-url https://download.pytorch.org/whl/cpu torch
      - run: make test

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The wheels are built from it, so that a file missing from it shows.
      - name: Build the source distribution
        run: pipx run build --sdist
      - name: Build the wheel
        run: pipx run cibuildwheel==4.4.0 --output-dir dist dist/*.tar.gz
        env:
          # The kernels don't link Python, so one wheel serves every version. torch has no musl build.
          CIBW_BUILD: cp310-manylinux_* cp310-macosx_arm64
          CIBW_ARCHS: native
          CIBW_ENVIRONMENT_PASS_LINUX: MLSERVER_LLM_REQUIRE_KERNELS
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist/
          if-no-files-found: error

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: shellcheck docker/*.sh
      - name: Build the CPU image, and serve the quickstart from it
        run: docker compose -f docker/compose.yaml up --build --wait --wait-timeout 600
      - name: Ask it
        run: |
          curl --silent --show-error --fail http://127.0.0.1:8080/v1/chat/completions \
            --json '{"temperature": 0, "messages": [{"role": "user", "content": "What is the capital of France?"}]}' \
            | grep Paris
      - if: failure()
        run: docker compose -f docker/compose.yaml logs
