name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  stage:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, test, archs, triton-3.6, triton-3.8, install, hosts]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the install stage clones the checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run ${{ matrix.stage }}
