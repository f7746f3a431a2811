name: cl33 audit
description: Audit the claims made about an operator-only language model, and keep the evidence

inputs:
  bundle:
    description: The folder to audit, or "published" or "reference"
    required: true
  ledger:
    description: A ledger file, or "published" for the paper's figures. By default, the bundle's own
    default: ""
  baseline:
    description: A stored JSON report. Any regression against it fails the job
    default: ""
  strict:
    description: '"true" also fails on not-replicated, inconclusive and a claim that is not settled'
    default: "false"
  trust-code:
    description: '"true" runs model code in the bundle that does not match the pinned release'
    default: "false"
  arguments:
    description: More arguments for cl33 audit, quoted as in a shell, such as -m core
    default: ""
  artifact:
    description: The name under which the reports are uploaded. If empty, nothing is uploaded
    default: cl33-report
  torch-index:
    description: The package index that torch comes from. If empty, pip's own
    default: https://download.pytorch.org/whl/cpu

outputs:
  reports:
    description: The folder with report.json, report.md, report.html and junit.xml
    value: ${{ steps.audit.outputs.reports }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        update-environment: false

    # In an environment of its own, so that the job's other steps keep their packages.
    - name: Install cl33
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        TORCH_INDEX: ${{ inputs.torch-index }}
      run: |
        # With update-environment off, setup-python does not say where its libpython is.
        export LD_LIBRARY_PATH="${PYTHON%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/cl33"
        pip=("$RUNNER_TEMP/cl33/bin/pip" install --constraint "$GITHUB_ACTION_PATH/constraints.txt")
        if [ -n "$TORCH_INDEX" ]; then "${pip[@]}" --no-deps --index-url "$TORCH_INDEX" torch; fi
        "${pip[@]}" "$GITHUB_ACTION_PATH"

    # Inputs arrive as variables, so that none of them is ever run as shell code.
    - id: audit
      name: Audit
      shell: bash
      env:
        BUNDLE: ${{ inputs.bundle }}
        LEDGER: ${{ inputs.ledger }}
        BASELINE: ${{ inputs.baseline }}
        STRICT: ${{ inputs.strict }}
        TRUST_CODE: ${{ inputs.trust-code }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        for switch in "$STRICT" "$TRUST_CODE"; do
          case "$switch" in
            true | false) ;;
            *) echo "strict and trust-code must be true or false" >&2; exit 2 ;;
          esac
        done
        # The reports go outside the checkout, so that no bundle gains an unlisted file.
        out=$(mktemp -d "$RUNNER_TEMP/cl33-report.XXXXXX")
        echo "reports=$out" >> "$GITHUB_OUTPUT"
        options=("--bundle=$BUNDLE" "--junitxml=$out/junit.xml" "--claims-json=$out/report.json")
        options+=("--claims-md=$out/report.md" "--claims-html=$out/report.html")
        if [ -n "$LEDGER" ]; then options+=("--ledger=$LEDGER"); fi
        if [ -n "$BASELINE" ]; then options+=("--baseline=$BASELINE"); fi
        if [ "$STRICT" = true ]; then options+=(--strict); fi
        if [ "$TRUST_CODE" = true ]; then options+=(--trust-code); fi
        if [ -L "$RUNNER_TEMP/cl33/bin/python" ]; then
          python=$(readlink -f "$RUNNER_TEMP/cl33/bin/python")
          export LD_LIBRARY_PATH="${python%/*/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        fi
        # pytest splits this variable by its quotes, and expands nothing in it.
        export PYTEST_ADDOPTS=$ARGUMENTS
        status=0
        "$RUNNER_TEMP/cl33/bin/cl33" audit "${options[@]}" || status=$?
        if [ -f "$out/report.md" ]; then cat "$out/report.md" >> "$GITHUB_STEP_SUMMARY"; fi
        exit "$status"

    - if: ${{ !cancelled() && inputs.artifact != '' && steps.audit.outputs.reports != '' }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.audit.outputs.reports }}
