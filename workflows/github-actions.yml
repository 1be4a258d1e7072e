# Plans on a pull request, applies that plan on merge, and looks for drift each night.
# Copy it to .github/workflows/cluster.yml. It needs:
#   a self-hosted runner with the label hpcdeploy, which has hpcdeploy, gh and an SSH login to the hosts
#   a private repository with a protected main: whoever can run a job on that runner is root on the cluster
name: cluster

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

env:
  CLUSTER_FILE: cluster.yaml

jobs:
  plan:
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, hpcdeploy]
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
      - name: Plan
        run: |
          hpcdeploy lock "$CLUSTER_FILE" --check
          hpcdeploy plan "$CLUSTER_FILE" -o plan.json --markdown >plan.md
      - uses: actions/upload-artifact@v4
        with:
          name: plan
          path: |
            plan.json
            plan.md
      - name: Show it to the reviewers
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.number }}
        run: |
          if [ "$(wc -c <plan.md)" -gt 65000 ]; then
            echo "The plan is too long for a comment. Read plan.md in this run's artifact." >plan.md
          fi
          gh pr comment "$NUMBER" --body-file plan.md

  apply:
    if: github.event_name == 'push'
    runs-on: [self-hosted, hpcdeploy]
    concurrency: cluster-apply
    # A rollout waits for running jobs.
    timeout-minutes: 4320
    permissions:
      actions: read
      contents: read
      pull-requests: read
    steps:
      - uses: actions/checkout@v4
      - name: Fetch the plan that was reviewed
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          head=$(gh api "repos/$GITHUB_REPOSITORY/commits/$GITHUB_SHA/pulls" --jq '.[0].head.sha // empty')
          run=$(gh run list --workflow cluster.yml --event pull_request --status success \
            --commit "${head:?no pull request has this commit}" --json databaseId --jq '.[0].databaseId // empty')
          gh run download "${run:?the pull request has no plan}" --name plan
      - name: Apply
        run: hpcdeploy apply "$CLUSTER_FILE" --plan plan.json

  drift:
    if: github.event_name == 'schedule'
    runs-on: [self-hosted, hpcdeploy]
    steps:
      - uses: actions/checkout@v4
      - name: Look for drift
        run: hpcdeploy plan "$CLUSTER_FILE" --exit-code --markdown >>"$GITHUB_STEP_SUMMARY"
