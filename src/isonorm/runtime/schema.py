"""The signature of an operation's `torch.library` operators, and the mapping of its arguments to fields by name."""

import ast
import functools
import json
import operator
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch


class Schema(NamedTuple):
    """Arguments in PyTorch's schema syntax. Exported programs store them, so they are written out and never derived.

    An argument has the name of an operand or of a field of the params. A field of a nested named tuple is called
    `outer_inner`. A new argument, also a tensor, goes at the end of `options` and has a default.
    """

    inputs: str
    options: str
    outputs: str = ""  # of the operator that writes to given tensors; empty if there is none
    field_names: Mapping[str, str] | None = None  # argument -> field, where a stored name differs from the field's


class Signature:
    """Converts between one operator's positional arguments and an operation's params and operands."""

    def __init__(
        self, parts: Iterable[str], params_type: type[Any], operands_type: type[Any], field_names: Mapping[str, str]
    ) -> None:
        self.text = ", ".join(parts)
        declarations = [argument.split()[1].partition("=") for argument in self.text.split(",")]
        self.names = [field_names.get(name, name) for name, _, _ in declarations]  # of the fields
        self._defaults = tuple(ast.literal_eval(default or "None") for _, _, default in declarations)
        self._params_type, self._operands_type = params_type, operands_type

        self._nested_types = {
            name: _find_named_tuple(hint) for name, hint in typing.get_type_hints(params_type).items()
        }
        paths: dict[str, tuple[str, str | None]] = {}
        for field, nested in self._nested_types.items():
            paths |= {f"{field}_{name}": (field, name) for name in nested._fields} if nested else {field: (field, None)}
        if mismatched := set(paths) ^ (set(self.names) - set(operands_type._fields)):
            raise TypeError(
                f"the schema and {params_type.__name__} must have the same fields, but differ in {mismatched}"
            )
        self._paths = [paths.get(name) for name in self.names]
        self._scalar_names = list(paths)
        self._select_scalars = self._make_selector(self._scalar_names)
        self._select_operands = self._make_selector(operands_type._fields)
        self._get_params = functools.lru_cache(1024)(self._build_params)

    def flatten(self, params: Any, operands: Any) -> list[Any]:
        """The operator's arguments."""
        arguments = []
        for name, path in zip(self.names, self._paths, strict=True):
            if path is None:
                arguments.append(getattr(operands, name))
            else:
                value = getattr(params, path[0])
                arguments.append(value if path[1] is None or value is None else getattr(value, path[1]))
        return arguments

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Any, Any]:
        """The params and the operands. The dispatcher leaves out trailing arguments that equal their defaults."""
        padded = (*arguments, *self._defaults[len(arguments) :], None)
        scalars = self._select_scalars(padded)
        try:
            params = self._get_params(scalars)
        except TypeError:  # a symbolic number has no hash
            params = self._build_params(scalars)
        return params, self._operands_type._make(self._select_operands(padded))

    def _make_selector(self, names: Iterable[str]) -> Any:
        """A name that is no argument selects the last item. So does one extra index, which keeps the result a tuple."""
        select = operator.itemgetter(*[self.names.index(name) if name in self.names else -1 for name in names], -1)
        return lambda arguments: select(arguments)[:-1]

    def _build_params(self, scalars: tuple[Any, ...]) -> Any:
        by_name = dict(zip(self._scalar_names, scalars, strict=True))
        return self._params_type._make(
            _build_nested(nested, field, by_name) if nested else by_name[field]
            for field, nested in self._nested_types.items()
        )


def _find_named_tuple(hint: Any) -> Any:
    return next((option for option in typing.get_args(hint) if hasattr(option, "_fields")), None)


def _build_nested(nested_type: Any, field: str, by_name: dict[str, Any]) -> Any:
    """None if the first argument is None. A later None is a field added after the call was stored, with a default."""
    values = {name: by_name[f"{field}_{name}"] for name in nested_type._fields}
    if values[nested_type._fields[0]] is None:
        return None
    return nested_type(**{name: value for name, value in values.items() if value is not None})


def serialize_scalars(scalars: Any) -> str:
    """JSON with single quotes, since Inductor's C++ wrapper would not escape double ones."""
    return json.dumps(scalars, default=lambda dtype: {"dtype": str(dtype).removeprefix("torch.")}).replace('"', "'")


def deserialize_scalars(text: str) -> Any:
    return json.loads(text.replace("'", '"'), object_hook=lambda named: getattr(torch, named["dtype"]))
