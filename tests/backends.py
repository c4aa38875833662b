"""The places where the tables of cases run."""

import contextlib

import pytest

import pynorm
from pynorm import _core


class Backend:
    """The CPU with one instruction set. Others keep an array's strides as they move it."""

    def __init__(self, name):
        self.name = name

    @contextlib.contextmanager
    def active(self):
        before = _core.isa()
        _core.set_isa(self.name)
        try:
            yield self
        finally:
            _core.set_isa(before)

    def upload(self, array):
        return array

    def download(self, array):
        return array


BACKENDS = [pytest.param(Backend(isa), id=isa) for isa in pynorm.info()["available_isas"]]
