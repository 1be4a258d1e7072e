# The lowest driver branch that runs every toolkit of a major version.
families: {13: 580, 12: 525, 11: 450}
# The first toolkit that builds for a compute capability, and the last major version that still does.
# Then the first driver branch that runs it, and the last.
capabilities:
  "7.0": {first: "9.0", last: 12, driver: 384, last_driver: 580}
  "7.5": {first: "10.0", driver: 410}
  "8.0": {first: "11.0", driver: 450}
  "8.6": {first: "11.1", driver: 455}
  "8.9": {first: "11.8", driver: 520}
  "9.0": {first: "11.8", driver: 520}
  "10.0": {first: "12.8", driver: 570}
  "10.3": {first: "12.9", driver: 580}
  "12.0": {first: "12.8", driver: 570}
  "12.1": {first: "12.9", driver: 580}
