"""Reads and switches hosts through their BMCs. It runs on the controller, which has the password."""
