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

jobs:
  reference:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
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
        uses: actions/upload-artifact@v4
        with:
          name: reference
          path: out/

  published:
    if: ${{ github.event_name == 'workflow_dispatch' && inputs.published != 'no' }}
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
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
        uses: actions/upload-artifact@v4
        with:
          name: published
          path: out/
