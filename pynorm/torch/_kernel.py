"""The route straight to the kernels. The other routes' two functions have these signatures:

forward(norm, x, weight, bias, other, running_mean, running_var) gives y, the total if `other` is a
residual, and the statistics: one flat float64 tensor, with any means first.

backward(norm, dy, dtotal, stats, x, weight, bias, other, needs, copy_dtype) gives dx, dweight,
dbias and a fourth: the gradient of `other`, a skip or a gate, or else dx again in any `copy_dtype`.
"""

from pynorm import _core

forward, backward = _core.autograd_forward, _core.autograd_backward
