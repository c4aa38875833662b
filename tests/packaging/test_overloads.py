"""The overloads that type checkers read have the arguments of the functions that run."""

import ast
import inspect
from pathlib import Path

import pytest

import pynorm

STUB = ast.parse((Path(pynorm.__file__).parent / "_ops" / "_overloads.pyi").read_text()).body
CLASSES = {node.name: node for node in STUB if isinstance(node, ast.ClassDef)}
FORWARD = [name for name in pynorm.__all__ if name.endswith(("_norm", "_normalize"))]


def keys_of(name):
    if name not in CLASSES:
        return set()
    inherited = (keys_of(base.id) for base in CLASSES[name].bases)
    return {field.target.id for field in CLASSES[name].body if hasattr(field, "target")}.union(
        *inherited
    )


@pytest.mark.parametrize("name", FORWARD)
def test_overloads_name_every_argument(name):
    parameters = inspect.signature(getattr(pynorm, name)).parameters.values()
    positional = [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]
    keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    overloads = [node.args for node in STUB if getattr(node, "name", None) == name]
    assert overloads
    for arguments in overloads:
        assert [each.arg for each in arguments.args] == positional
        named = {each.arg for each in arguments.kwonlyargs}
        assert named | keys_of(arguments.kwarg.annotation.slice.id) == keywords
