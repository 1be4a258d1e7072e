"""The commands of each scheduler that submit, list and end jobs, and change its settings."""
