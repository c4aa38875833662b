name: PyTorch releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        release: ["2.11", "2.13", "2.16", newest]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/test-pytorch ${{ matrix.release }}
