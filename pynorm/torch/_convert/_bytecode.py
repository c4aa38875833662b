"""What a function's code could do behind the sandbox's back."""

import dis
import functools
import itertools
import types

import torch


@functools.lru_cache(1024)
def why_unsafe(code: types.CodeType, outer: tuple[str, ...]) -> str | None:
    """What code can do without asking any object, and so without being noticed."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    names = [each.opname for each in steps]
    if "SETUP_FINALLY" in names or names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START"):
        return "catches exceptions"
    if any(name.startswith("MATCH_") for name in names):
        return "matches the structure of an object"
    for before, step in itertools.pairwise(steps):
        is_write = step.opname.startswith(("STORE_", "DELETE_"))
        if is_write and (
            step.opname.endswith("GLOBAL") or ("DEREF" in step.opname and step.argval in outer)
        ):
            return f"changes the variable {step.argval!r}"
        # A stand-in is not the object that it stands for.
        is_dtype = before.opname == "LOAD_ATTR"
        is_dtype = is_dtype and type(vars(torch).get(before.argval)) is torch.dtype
        if step.opname == "IS_OP" and not (before.opname == "LOAD_CONST" or is_dtype):
            return "compares objects by identity"
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return next(filter(None, (why_unsafe(each, outer) for each in inner)), None)
