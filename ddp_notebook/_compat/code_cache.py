"""Frees what Dynamo has compiled for one code object."""

import types
from importlib import import_module


def forget(code: types.CodeType) -> None:
    """Drop the compiled versions of code that will not run again.

    Dynamo never frees them by itself. The code's cache holds each rewritten code, whose entry in
    `orig_code_map` holds the code. Their graphs stay in the function's globals until then.
    """
    import_module("torch._dynamo.eval_frame").remove_from_cache(code)
