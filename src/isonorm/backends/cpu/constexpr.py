"""Named tuples that compiled code passes as a pointer to a constant.

Numba would pass each field as a separate argument, which would dominate compilation time. LLVM folds a load from a
constant as it folds a literal.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model, typeof_impl


class ConstexprType(types.Type):
    def __init__(self, tuple_class: type, fields: dict[str, types.Type]) -> None:
        self.fields = fields
        super().__init__(f"{tuple_class.__module__}.{tuple_class.__name__}")

    @property
    def key(self) -> Any:
        return self.name, *self.fields.values()


def constexpr[T: type](tuple_class: T) -> T:
    """Register the `NamedTuple` class `tuple_class`, so that Numba types its instances as `ConstexprType`."""

    @typeof_impl.register(tuple_class)
    def _(value: Any, context: Any) -> ConstexprType:
        return ConstexprType(
            tuple_class, {name: typeof_impl(field, context) for name, field in value._asdict().items()}
        )

    return tuple_class


def emit_field(
    builder: ir.IRBuilder, numba_type: ConstexprType, address: ir.Value, name: str, *indices: int
) -> ir.Value:
    return builder.load(cgutils.gep_inbounds(builder, address, 0, list(numba_type.fields).index(name), *indices))


@register_model(ConstexprType)
class _ConstexprModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: ConstexprType) -> None:
        fields = [manager.lookup(field).get_value_type() for field in numba_type.fields.values()]
        super().__init__(manager, numba_type, ir.LiteralStructType(fields).as_pointer())


@infer_getattr
class _ConstexprAttributes(AttributeTemplate):
    key = ConstexprType

    def generic_resolve(self, numba_type: ConstexprType, name: str) -> types.Type | None:
        return numba_type.fields.get(name)


@lower_getattr_generic(ConstexprType)
def _lower_getattr(_: Any, builder: ir.IRBuilder, numba_type: ConstexprType, address: ir.Value, name: str) -> ir.Value:
    return emit_field(builder, numba_type, address, name)


@lower_constant(ConstexprType)
def _lower_constant(context: Any, builder: ir.IRBuilder, numba_type: ConstexprType, value: Any) -> ir.Value:
    def make_constant(field: types.Type, value: Any) -> ir.Value:
        if isinstance(field, types.BaseTuple):
            return context.get_value_type(field)(list(map(make_constant, field, value)))
        return context.get_constant_generic(builder, field, value)

    fields = ir.Constant.literal_struct(list(map(make_constant, numba_type.fields.values(), value)))
    return cgutils.global_constant(builder, builder.module.get_unique_name("constant"), fields)
