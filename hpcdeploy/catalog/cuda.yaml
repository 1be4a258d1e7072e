# The lowest driver branch that runs every toolkit of a major version.
families: {13: 580, 12: 525, 11: 450}
# The first toolkit that builds for a compute capability, and the last major version that still does.
capabilities:
  "7.0": {first: "9.0", last: 12}
  "7.5": {first: "10.0"}
  "8.0": {first: "11.0"}
  "8.6": {first: "11.1"}
  "8.9": {first: "11.8"}
  "9.0": {first: "11.8"}
  "10.0": {first: "12.8"}
