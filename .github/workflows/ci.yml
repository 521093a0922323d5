name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 45
    steps:
      # Without git, the checkout is no repository, and the linters find no files.
      - run: apt-get update -qq && apt-get install -qq -y ca-certificates git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  floors:
    runs-on: ubuntu-24.04
    container: python:3.10-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test-floors

  wheel:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 180
    env:
      RAYGRID_CUDA: "ON"
      # Code for x.y runs on x.z where z >= y. The last entry adds PTX, for newer cards.
      CUDAARCHS: 75-real;80-real;90-real;100-real;110-real;120
    steps:
      - run: >-
          apt-get update -qq &&
          apt-get install -qq -y build-essential ca-certificates git python3-venv
      - uses: actions/checkout@v4
      - name: Build the sdist, and the wheel from it
        run: |
          python3 -m venv /tmp/tools
          /tmp/tools/bin/pip install build
          /tmp/tools/bin/python -m build
      - name: Try the wheel on the oldest torch, away from the sources
        working-directory: /tmp
        run: |
          python3 -m venv trial
          trial/bin/pip install --no-cache-dir "torch==2.10.*" "$GITHUB_WORKSPACE"/dist/*.whl
          trial/bin/raygrid info
          trial/bin/raygrid demo --out run
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error
