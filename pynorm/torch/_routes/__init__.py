"""The ways from a call to its results. `_run.run` takes one; `_choice` says which."""
