"""Names the types of elements alike for all libraries, since a collective's ranks compare them.

The names are those of NumPy and PyTorch. A number that is a sum's factor is encoded here too.
"""

import functools
import math
import numbers
import struct
import sys
from contextlib import suppress
from typing import Any

from warpline._errors import Error

_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    17: "float4_e2m1fn_",
}
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_FOREIGN_BYTE_ORDER = ">" if sys.byteorder == "little" else "<"

_REALS = {"complex64": "float32", "complex128": "float64"}
_STRUCT_FORMATS = {
    "int8": "b",
    "uint8": "B",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}
# The floats that struct lacks, with their bits, those of their fraction, and their largest code.
_OTHER_FLOATS = {
    "bfloat16": (16, 7, 0x7F7F),
    "float8_e4m3fn": (8, 3, 0x7E),
    "float8_e5m2": (8, 2, 0x7B),
}


def name_in(exporter: object, format: str) -> str:
    """Names the elements of a buffer whose format is not that of a plain number."""
    if isinstance(exporter, memoryview):
        exporter = exporter.obj
    dtype = getattr(exporter, "dtype", None)
    return format if dtype is None else _name_of_dtype(dtype)


def name_of_typestr(typestr: str, dtype: Any) -> str:
    """Names the elements of an array interface. `dtype` is the array's, or None."""
    order, kind, size = typestr[0], typestr[1], typestr[2:]
    if kind == "b":
        return "bool"
    # There are many floats of 8 bits, and only the dtype tells them apart.
    if kind in _TYPESTR_KINDS and order != _FOREIGN_BYTE_ORDER and (kind, size) != ("f", "1"):
        return f"{_TYPESTR_KINDS[kind]}{8 * int(size)}"
    return typestr if dtype is None else _name_of_dtype(dtype)


def name_of_dlpack(code: int, bits: int, lanes: int) -> str:
    name = (
        _DLPACK_TYPES.get(code) or f"{_DLPACK_KINDS.get(code, f'DLPack kind {code}, bits ')}{bits}"
    )
    return name if lanes == 1 else f"{name}x{lanes}"


def real_name(name: str) -> str:
    """Names the reals of a complex type. Any other type keeps its name."""
    return _REALS.get(name, name)


def encode_factor(factor: Any, elements: str) -> bytes | None:
    """Returns a number as the factor for elements of that name, or None if it is no number."""
    if not isinstance(factor, numbers.Complex):
        return None
    name = real_name(elements)
    real: Any = factor.real
    if factor.imag != 0:
        raise Error(f"`factor` is {factor!r}, but must be real, also for complex elements")
    try:
        if not math.isfinite(real) or ("int" in name and real != int(real)):
            raise OverflowError
        if name in _OTHER_FLOATS:
            return _encode_float(float(real), *_OTHER_FLOATS[name])
        return struct.pack("=" + _STRUCT_FORMATS[name], int(real) if "int" in name else real)
    except (OverflowError, struct.error):
        raise Error(f"`factor` is {factor!r}, which is no finite value of {name}") from None


def _encode_float(value: float, bits: int, fraction_bits: int, largest: int) -> bytes:
    """Rounds to nearest, with ties to even."""
    least_exponent = 2 - (1 << (bits - fraction_bits - 2))
    exponent = math.frexp(max(abs(value), 2.0**least_exponent))[1] - 1
    steps = round(math.ldexp(abs(value), fraction_bits - exponent))
    code = ((exponent - least_exponent) << fraction_bits) + steps
    if code > largest:
        raise OverflowError
    sign = int(math.copysign(1, value) < 0) << (bits - 1)
    return (sign | code).to_bytes(bits // 8, sys.byteorder)


# Printing a structured dtype takes many times as long as a short collective.
@functools.lru_cache(maxsize=256)
def _name_of_dtype(dtype: Any) -> str:
    # Unlike its text, a struct's list of fields does not depend on how its array was made.
    if getattr(dtype, "names", None):
        with suppress(ValueError):  # There is no such list if the fields overlap.
            return str(dtype.descr)
    return str(dtype)
