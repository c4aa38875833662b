"""Puts a model's norm layers on our kernels, those of other libraries' classes too."""

from pynorm.torch._convert._conversion import convert, revert
from pynorm.torch._convert._explain import explain
from pynorm.torch._convert._register import register

__all__ = ["convert", "explain", "register", "revert"]
