"""What each command does: a typed request in, a typed result out, and progress to a listener.

An operation raises nothing that a user could cause. Its result has the problems, the exit code and
whatever was found before it ended, and the result's own fields are the command's JSON.
"""
