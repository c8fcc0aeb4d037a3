name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  CHROMIUM: /usr/bin/google-chrome

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The four environments need more disk than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: sudo env "PATH=$PATH" "CHROMIUM=$CHROMIUM" .ci/run

  # The parts of make test-release, each in a job of its own. Start it by hand before a release.
  release:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        target:
          - soak
          - soak-nccl
          - test-architectures
          - test-nccl SIMULATED_GPUS=4
          - test-colab
          - test-kaggle
          - test-oldest
          - test-newest
          - test-nccl-colab
          - test-nccl-oldest
          - test-nccl-newest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
