"""How many of the norm calls in other libraries' models reach the kernels."""
