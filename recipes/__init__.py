"""Environment recipes: one folder each, with recipe.yaml and smoke.py."""
