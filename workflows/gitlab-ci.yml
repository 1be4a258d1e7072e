# Plans on a merge request, applies that plan on merge, and looks for drift on a schedule.
# Copy it to .gitlab-ci.yml, and add a nightly pipeline schedule. It needs:
#   a shell runner with the tag hpcdeploy, which has hpcdeploy, curl, jq and an SSH login to the hosts
#   the masked variable API_TOKEN, a project access token with the role Reporter and the scope api
#   a private project with a protected default branch: whoever can run a job on that runner is root on the cluster
variables:
  CLUSTER_FILE: cluster.yaml

default:
  tags: [hpcdeploy]
  before_script:
    - |
      api() {
        curl --fail --silent --show-error --header @<(echo "Authorization: Bearer $API_TOKEN") \
          --location "$CI_API_V4_URL/projects/$CI_PROJECT_ID/$1" "${@:2}"
      }

plan:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_PROJECT_ID
  script:
    - hpcdeploy lock "$CLUSTER_FILE" --check
    - hpcdeploy plan "$CLUSTER_FILE" -o plan.json --markdown >plan.md
    - api "merge_requests/$CI_MERGE_REQUEST_IID/notes" --data-urlencode body@plan.md >/dev/null
  artifacts:
    paths: [plan.json, plan.md]

apply:
  rules:
    - if: $CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  resource_group: cluster-apply
  # A rollout waits for running jobs.
  timeout: 3 days
  script:
    - request=$(api "repository/commits/$CI_COMMIT_SHA/merge_requests" | jq -e 'map(select(.state == "merged"))[0].iid')
    - pipeline=$(api "merge_requests/$request/pipelines" | jq -e 'map(select(.ref | startswith("refs/merge-requests/")).id) | max')
    - job=$(api "pipelines/$pipeline/jobs" | jq -e 'map(select(.name == "plan" and .status == "success"))[0].id')
    - api "jobs/$job/artifacts/plan.json" >plan.json
    - hpcdeploy apply "$CLUSTER_FILE" --plan plan.json

drift:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script:
    - hpcdeploy plan "$CLUSTER_FILE" --exit-code
