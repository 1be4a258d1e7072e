# Builds the images of a cluster file on every change, and publishes those of the default branch.
# Copy it to .gitlab-ci.yml, and set these CI/CD variables:
#   HPCDEPLOY_SOURCE   what pip installs hpcdeploy from: a wheel's URL, or git+https://...@COMMIT
#   SIGNING_KEY        a private key in PEM form, of type File, and protected
#   REGISTRY_USERNAME and REGISTRY_PASSWORD, protected
# The runner must allow user namespaces: a shell runner, or a privileged one. A CUDA image needs about 35 GB free.
variables:
  CLUSTER_FILE: cluster.yaml

default:
  image: python:3.12
  before_script:
    - python3 -m venv .venv
    - . .venv/bin/activate
    - pip install "$HPCDEPLOY_SOURCE"

# One job, so that gigabytes need not travel between jobs as artifacts.
images:
  timeout: 1h
  resource_group: images-$CI_COMMIT_REF_SLUG
  script:
    - hpcdeploy lock "$CLUSTER_FILE" --check
    # This also runs each image's smoke test.
    - hpcdeploy image build "$CLUSTER_FILE" -o images
    - |
      if [ "$CI_COMMIT_BRANCH" = "$CI_DEFAULT_BRANCH" ]; then
        export APPTAINER_DOCKER_USERNAME="$REGISTRY_USERNAME" APPTAINER_DOCKER_PASSWORD="$REGISTRY_PASSWORD"
        hpcdeploy image push "$CLUSTER_FILE" -o images --key "$SIGNING_KEY"
      fi
