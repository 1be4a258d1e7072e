"""Reads the files that describe an environment: conda's, pip's, a project's and a recipe's."""
