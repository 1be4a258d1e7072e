# Builds the images of a cluster file on every change, and publishes those of main.
# Copy it to .github/workflows/images.yml, and set in the repository:
#   the variable HPCDEPLOY_SOURCE   what pip installs hpcdeploy from: a wheel's URL, or git+https://...@COMMIT
#   the secret SIGNING_KEY          a private key in PEM form
#   the secrets REGISTRY_USERNAME and REGISTRY_PASSWORD
name: images

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: images-${{ github.ref }}

env:
  CLUSTER_FILE: cluster.yaml

jobs:
  images:
    # A CUDA image needs a runner with about 35 GB free.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Prepare the runner
        id: prepare
        env:
          HPCDEPLOY_SOURCE: ${{ vars.HPCDEPLOY_SOURCE }}
        run: |
          pip install "$HPCDEPLOY_SOURCE"
          # Apptainer needs user namespaces, which Ubuntu denies by default.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Check the locks
        run: hpcdeploy lock "$CLUSTER_FILE" --check
      - name: Build and test
        run: hpcdeploy image build "$CLUSTER_FILE" -o images
      - name: Sign and push
        if: github.event_name == 'push'
        env:
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          APPTAINER_DOCKER_USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          APPTAINER_DOCKER_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          key=$(mktemp)
          trap 'rm -f "$key"' EXIT
          printenv SIGNING_KEY >"$key"
          unset SIGNING_KEY
          hpcdeploy image push "$CLUSTER_FILE" -o images --key "$key"
