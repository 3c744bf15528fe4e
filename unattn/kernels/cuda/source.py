"""What the compiler is given, and structs that are declared once for both the host and a kernel."""

import array
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

Words = array.array  # a struct's memory


class Source(NamedTuple):
    name: str  # a file in csrc/
    architecture: str  # such as "sm_90a"
    switches: tuple[tuple[str, int | str], ...] = ()  # macros
    headers: tuple[tuple[str, str], ...] = ()  # the names and texts of generated files that it may include
    fuses_multiply_add: bool = True  # where the compiler likes, so that one formula may round in two ways


_SCALARS: dict[str, Any] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}


def struct(name: str, *fields: tuple[Any, ...], is_in_csrc: bool = False) -> Any:
    """A ctypes Structure whose fields are each (type, name) or (type, name, count).

    A type is a C spelling or another such struct. If `is_in_csrc`, the kernel has its own definition to be checked.
    """
    members = []
    for kind, field, *count in fields:
        member = kind if not isinstance(kind, str) else ctypes.c_uint64 if kind.endswith("*") else _SCALARS[kind]
        members.append((field, member * count[0] if count else member))
    # Without a __dict__, setting a misspelt field is an error.
    attributes = {"_fields_": members, "__slots__": (), "declared": fields, "is_in_csrc": is_in_csrc}
    return type(name, (ctypes.Structure,), attributes)


def header_of(outermost: Any) -> str:
    """C++ that defines the struct and those inside it, and asserts that each field lies where ctypes has it."""
    return "\n".join(
        ["#pragma once", *(line for each in dict.fromkeys(_structs(outermost)) for line in _lines(each)), ""]
    )


def _structs(outer: Any) -> Iterator[Any]:
    for kind, *_ in outer.declared:
        if not isinstance(kind, str):
            yield from _structs(kind)
    yield outer


def _lines(each: Any) -> Iterator[str]:
    name = each.__name__
    if not each.is_in_csrc:
        yield f"struct {name} {{"
        for kind, field, *count in each.declared:
            yield f"  {kind if isinstance(kind, str) else kind.__name__} {field}{count or ''};"
        yield "};"
    for _, field, *_ in each.declared:
        place = getattr(each, field)
        is_right = f"__INTADDR__(&(({name}*)0)->{field}) == {place.offset} && sizeof({name}::{field}) == {place.size}"
        yield f'static_assert({is_right}, "the host has {name}::{field} elsewhere");'
