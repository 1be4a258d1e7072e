"""What every other package uses: problems, exit codes, host ranges, durations and the log.

Hosts run it too, so it keeps to Python 3.9 and its standard library, as `agent` does.
"""
