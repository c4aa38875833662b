"""Puts a model's norm layers on our kernels, those of other libraries' classes too."""
