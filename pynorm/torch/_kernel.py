"""The route straight to the kernels. The other routes' two functions have these signatures:

forward(norm, x, weight, bias, operands) gives y, the total if there is a residual, and the
statistics: one flat float64 tensor, with any means first.

backward(norm, dy, stats, x, weight, bias, operands, needs, copy_dtype) gives a dict with each
gradient that `needs` names, such as "dx" or "dgate". A `copy_dtype` adds dx again, as "dx_copy".
"""

from pynorm import _core

forward, backward = _core.autograd_forward, _core.autograd_backward
