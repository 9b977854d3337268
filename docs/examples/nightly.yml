# Copy to .github/workflows/. The runner must be self-hosted: the store has to outlive the job, and speed is only
# compared on the same hardware. The shipped plan takes its store from ENGINE_STORE.
name: nightly engines
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make tonight's engines the new baseline
        type: boolean
permissions:
  contents: read
concurrency:
  group: nightly-engines
jobs:
  night:
    runs-on: [self-hosted, linux]
    timeout-minutes: 360
    env:
      ENGINE_STORE: /srv/engines
      ENGINESMITH_CACHE: /srv/engines-cache
    steps:
      - uses: actions/checkout@v5
      - name: Build, gate and promote
        env:
          ARGS: ${{ inputs.accept && '--accept' || '' }}
        run: make nightly PLAN=nightly.yaml
      - name: Summarise
        if: ${{ !cancelled() }}
        run: cat "$ENGINE_STORE/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: nightly-summaries
          path: |
            ${{ env.ENGINE_STORE }}/junit.xml
            ${{ env.ENGINE_STORE }}/trends.html
