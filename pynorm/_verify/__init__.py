"""The formulas that the kernels are checked against, their error bounds, and `pynorm check`."""
