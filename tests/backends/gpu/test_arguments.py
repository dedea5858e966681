"""One argument description gives a signature and values of the same structure."""

from typing import NamedTuple

from isonorm.backends.gpu.arguments import bind_arg, get_signature, get_values
from isonorm.backends.gpu.compiler import RuntimeArg


class Scalars(NamedTuple):
    row_count: object
    eps: object


def test_signature_and_values_keep_the_structure_and_the_constants():
    arguments = ((bind_arg(64, "i64", 16), 1), (), Scalars(bind_arg(0, "i32"), bind_arg(None, "fp32")), "config")
    signature, values = get_signature(arguments), get_values(arguments)
    assert signature == ((RuntimeArg("i64", 16), 1), (), (RuntimeArg("i32"), None), "config")
    assert values == ((64, 1), (), (0, None), "config")
    assert type(signature[2]) is type(values[2]) is Scalars
