"""Finds the C and C++ functions that torch uses. Through ctypes, a call releases the GIL."""

import ctypes
import functools
from typing import Any

import torch


class _String(ctypes.Structure):
    """libstdc++'s `std::string`."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_char * 16))


@functools.cache
def function(name: str) -> Any:
    """The function with this symbol: a preloaded one, or else the one that torch links, or None."""
    libraries = map(ctypes.CDLL, (None, torch._C.__file__))
    return next((getattr(each, name) for each in libraries if hasattr(each, name)), None)


def integer(name: str) -> ctypes.c_int:
    """The global `int` with this symbol. If there is none, it is one that nothing reads."""
    address = function(name) or ctypes.pointer(ctypes.c_int())
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int)).contents


def string_from(call: Any, *arguments: Any) -> bytes:
    """The result of a C++ function that returns a `std::string` of more than 15 bytes."""
    call.restype = _String
    result = call(*arguments)
    try:
        return ctypes.string_at(result.data, result.size)
    finally:
        function("_ZdlPv")(ctypes.c_void_p(result.data))  # operator delete
