name: audit

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      published:
        description: Also audit the published release
        type: choice
        options: ["no", core, all]
        default: "no"

permissions:
  contents: read

env:
  TORCH: cpu

jobs:
  reference:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: hub-tests-${{ hashFiles('constraints.txt') }}
      - run: make lint test
      - name: Gate on the baseline
        run: >-
          make audit ARGS="--baseline baseline.json --junitxml out/junit.xml
          --claims-json out/report.json --claims-md out/table.md --claims-html out/page.html"
      - if: ${{ !cancelled() && hashFiles('out/table.md') != '' }}
        run: cat out/table.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: reference
          path: out/

  # The audit from an installed package, on other systems and with other versions.
  elsewhere:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Windows
            os: windows-latest
            python: "3.13"
            versions: --constraint constraints.txt
          - name: macOS
            os: macos-latest
            python: "3.13"
            versions: --constraint constraints.txt
          - name: lowest versions
            os: ubuntu-latest
            python: "3.11"
            versions: --resolution lowest-direct
          - name: the model card's versions
            os: ubuntu-latest
            python: "3.12"
            versions: torch==2.10.0 transformers==5.5.0 datasets==4.4.1
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --constraint constraints.txt uv
      - run: uv pip install --system --torch-backend cpu ${{ matrix.versions }} .
      - run: >-
          cl33 audit --claims-json out/report.json --claims-md out/table.md
          --claims-html out/page.html
      - run: cl33 report out/report.json

  published:
    if: ${{ github.event_name == 'workflow_dispatch' && inputs.published != 'no' }}
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: hub-${{ inputs.published }}-${{ hashFiles('fixtures/published/ledger.toml') }}
      - name: Audit the published release
        env:
          SELECTION: ${{ inputs.published == 'core' && '-m core' || '' }}
        run: >-
          make audit ARGS="--bundle published $SELECTION
          --claims-json out/report.json --claims-md out/table.md --claims-html out/page.html"
      - if: ${{ !cancelled() && hashFiles('out/table.md') != '' }}
        run: cat out/table.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: published
          path: out/
