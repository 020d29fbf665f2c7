"""Numba settings, and the few machine operations that Numba does not offer.

Only this file and `linking` use Numba's internals: check them on an upgrade.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import carray, config, njit, types  # noqa: F401  (`_WRAPPER` calls `carray`.)
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from pymc_pmmh.numerics.linking import DiskCache, OnceCompiler

CPU = config.CPU_NAME or binding.get_host_cpu_name()
"""The kind of CPU for which code is compiled."""

# Only fused multiply-adds are allowed: reassociation would undo the rounding tricks in `exp`.
# No kernel allocates, so reference counts, which cost more than a step of 8 particles, are off.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
_INNER = OPTIONS | {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}


def _cached(**options: Any) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        compiled = njit(pipeline_class=OnceCompiler, **options)(function)
        compiled._cache = DiskCache(compiled)
        return compiled

    return decorate


entry = _cached(nogil=True, no_cfunc_wrapper=True, **OPTIONS)
"""For functions that Python calls."""
routine = _cached(**_INNER)
"""For functions that only compiled code calls."""
inline = _cached(forceinline=True, **_INNER)
"""For functions inside loops over particles, where a call would stop vectorisation."""
reduction = _cached(**_INNER | {"fastmath": {"contract", "reassoc"}})
"""For sums, which vectorise only if their terms may be reordered."""


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile a function now, to be called through its `address`."""
    # Fusing a model's own products and sums would make `1 - 0.1 * x` negative at x = 10.
    options = OPTIONS | {"fastmath": False}
    kinds = signature.args, signature.return_type
    compiled: Any = CFunc(function, kinds, {}, dict(options), OnceCompiler)
    compiled._cache = DiskCache(function, options)
    compiled.compile()
    return compiled


_WRAPPER = """
def wrapper(argument, out, length):
    try:
        results, done = function({views}), 0
{copies}
    except Exception:
        for i in range(length):
            out[i] = nan
"""


@routine
def _append(array: Any, out: Any, done: int, length: int) -> int:
    for index in np.ndindex(array.shape):  # Numba's `flat` misreads some arrays with no axes.
        if done < length:
            out[done], done = array[index], done + 1
    return done


def vector_function(
    function: Any, key: str | None, inputs: Sequence[tuple[int, tuple[int, ...]]], outputs: int
) -> Any:
    """A Numba function from arrays to a tuple of them, as `call_vector` needs it.

    `inputs` says where each starts in one vector, and its shape. The results go end to end, and are
    NaN if it raises. `key` identifies its code, if that may be cached.
    """
    source = _WRAPPER.format(
        views=", ".join(f"carray(shift(argument, {at}), {shape})" for at, shape in inputs),
        copies="\n".join(
            f"        done = _append(results[{i}], out, done, length)" for i in range(outputs)
        ),
    )
    exec(source, names := globals() | {"function": function, "nan": math.nan})
    signature = (_FLOATS, _FLOATS, types.int64), types.void
    compiled: Any = CFunc(names["wrapper"], signature, {}, {}, OnceCompiler)
    if key is not None:
        compiled._cache = DiskCache(source, _append, key)
    compiled.compile()
    return compiled


LANES = 128
"""The most particles that a kernel holds on its stack at a time."""
VECTOR = 4
"""Arrays of particles are padded to a multiple of this."""

_FLOATS = types.CPointer(types.float64)
KERNEL = types.void(_FLOATS, _FLOATS, _FLOATS, types.int64, types.int64)
"""`kernel(env, row, frame, width, key)`, the form of all code made from a model."""


@intrinsic
def call(_: Any, address: Any, env: Any, row: Any, frame: Any, key: Any) -> Any:
    """Run the kernel at `address` on the row at address `row` and a frame of particles."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        env, frame = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (1, 3)
        )
        floats, integer = env.data.type, args[0].type
        kind = ir.FunctionType(ir.VoidType(), [floats] * 3 + [integer] * 2)
        width = cgutils.unpack_tuple(builder, frame.shape)[-1]
        row = builder.inttoptr(args[2], floats)
        kernel = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(kernel, [env.data, row, frame.data, width, args[4]])

    return types.void(types.int64, env, types.int64, frame, types.int64), emit


@intrinsic
def call_vector(_: Any, address: Any, argument: Any, out: Any) -> Any:
    """Run the `vector_function` at `address` on one array, and put its result in another."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, target = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (1, 2)
        )
        values = [source.data, target.data, target.nitems]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, argument, out), emit


@intrinsic
def call_c(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address`, which returns a double, on a tuple of arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.DoubleType(), [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.float64(types.int64, arguments), emit


@intrinsic
def call_python(_: Any, address: Any, arguments: Any) -> Any:
    """Call the Python object at `address` on a tuple of integers and pointers, given as integers.

    An exception cannot pass through compiled code, so it is stored as the object's `pending.error`.
    That is done here because Ctrl-C can strike before any `try` in Python has begun.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        target = builder.inttoptr(args[0], python.pyobj)
        values = cgutils.unpack_tuple(builder, args[1])
        values = [builder.ptrtoint(v, args[0].type) if v.type.is_pointer else v for v in values]
        numbers = [python.long_from_longlong(value) for value in values]
        result = python.call_function_objargs(target, numbers)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            kind = ir.FunctionType(python.pyobj, [])
            take = cgutils.get_or_insert_function(builder.module, kind, "PyErr_GetRaisedException")
            error = builder.call(take, [])
            pending = python.object_getattr_string(target, "pending")
            python.object_setattr_string(pending, "error", error)
            python.decref(pending)
            python.decref(error)
        for reference in (result, *numbers):
            python.decref(reference)
        python.gil_release(gil)

    return types.void(types.int64, arguments), emit


@intrinsic(prefer_literal=True)
def stack(_: Any, size: Any) -> Any:
    """A pointer to `size` floats on the stack, which LLVM knows that no argument overlaps."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.DoubleType(), size=size.literal_value)
        memory.align = 64
        return memory

    return _FLOATS(size), emit


@intrinsic(prefer_literal=True)
def stack_array(_: Any, *shape: Any) -> Any:
    """A small array on the stack."""
    if not all(isinstance(length, types.IntegerLiteral) for length in shape):
        return None
    kind, lengths = types.Array(types.float64, len(shape), "C"), [n.literal_value for n in shape]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        strides = [cgutils.intp_t(8 * math.prod(lengths[i + 1 :])) for i in range(len(lengths))]
        data = cgutils.alloca_once(builder, ir.DoubleType(), size=math.prod(lengths))
        array = context.make_array(kind)(context, builder)
        populate_array(array, data, [cgutils.intp_t(n) for n in lengths], strides, 8, None)
        return array._getvalue()

    return kind(types.StarArgTuple.from_types(shape)), emit


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """To the first entry of an array of floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return _FLOATS(array), emit


@intrinsic
def integers(_: Any, address: Any) -> Any:
    """A pointer to integers, from another pointer or an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.bitcast if args[0].type.is_pointer else builder.inttoptr
        return convert(args[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(address), emit


@intrinsic
def shift(_: Any, pointer: Any, offset: Any) -> Any:
    """Pointer arithmetic."""
    return pointer(pointer, types.int64), lambda _c, builder, _s, args: builder.gep(
        args[0], args[1:]
    )


@intrinsic
def peek(_: Any, array: Any, index: Any) -> Any:
    """An integer that another thread may write, with all that it wrote before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.load_atomic(builder.gep(data, args[1:]), "acquire", 8)

    return types.int64(array, types.int64), emit


@intrinsic
def swap_if(_: Any, array: Any, index: Any, old: Any, new: Any) -> Any:
    """In one indivisible step, replace an integer if it is `old`. Return whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.gep(context.make_array(array)(context, builder, args[0]).data, args[1:2])
        return builder.extract_value(builder.cmpxchg(place, *args[2:], "seq_cst"), 1)

    return types.boolean(array, types.int64, types.int64, types.int64), emit


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    """The bits of a float, as a signed integer."""
    return types.int64(types.float64), lambda _c, ll, _s, args: ll.bitcast(args[0], ir.IntType(64))


@intrinsic
def from_bits(_: Any, value: Any) -> Any:
    """The float that has these bits."""
    return types.float64(types.int64), lambda _c, ll, _s, args: ll.bitcast(args[0], ir.DoubleType())


@intrinsic
def high_bits(_: Any, value: Any, places: Any) -> Any:
    """A right shift that fills with zeros."""
    return types.int64(types.int64, types.int64), lambda _c, builder, _s, args: builder.lshr(*args)


@intrinsic
def times(_: Any, left: Any, right: Any) -> Any:
    """Multiplication modulo 2**64. Numba's own leaves signed overflow undefined."""
    return types.int64(types.int64, types.int64), lambda _c, builder, _s, args: builder.mul(*args)


@intrinsic
def plus(_: Any, left: Any, right: Any) -> Any:
    """Addition modulo 2**64."""
    return types.int64(types.int64, types.int64), lambda _c, builder, _s, args: builder.add(*args)


@intrinsic
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """A choice between two floats that is never a branch."""
    signature = types.float64(types.boolean, types.float64, types.float64)
    return signature, lambda _c, builder, _s, args: builder.select(*args)


@intrinsic
def polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """Sum `coefficients[k] * x**k` by Estrin's scheme, whose dependency chain is short."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        power, terms, fused = args[0], cgutils.unpack_tuple(builder, args[1]), ["contract"]
        while len(terms) > 1:
            pairs = [
                builder.fadd(low, builder.fmul(high, power, flags=fused), flags=fused)
                for low, high in zip(terms[::2], terms[1::2], strict=False)
            ]
            terms, power = pairs + terms[2 * len(pairs) :], builder.fmul(power, power)
        return terms[0]

    return types.float64(types.float64, coefficients), emit


@intrinsic
def _copy_vector(_: Any, values: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(ir.DoubleType(), VECTOR).as_pointer()
        source, target = (builder.bitcast(pointer, kind) for pointer in args)
        builder.store(builder.load(source, align=8), target, align=8)

    return types.void(values, out), emit


@intrinsic
def add_vector(_: Any, out: Any, factor: Any, values: Any) -> Any:
    """`out += factor * values`, for one vector of floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind, fused = ir.VectorType(ir.DoubleType(), VECTOR), ["contract"]
        target, source = (builder.bitcast(args[i], kind.as_pointer()) for i in (0, 2))
        product = builder.fmul(_splat(builder, args[1]), builder.load(source, align=8), flags=fused)
        total = builder.fadd(builder.load(target, align=8), product, flags=fused)
        builder.store(total, target, align=8)

    return types.void(out, types.float64, values), emit


@intrinsic
def fill_vector(_: Any, out: Any, value: Any) -> Any:
    """Write a number to one vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _splat(builder, args[1])
        builder.store(vector, builder.bitcast(args[0], vector.type.as_pointer()), align=8)

    return types.void(out, types.float64), emit


@intrinsic
def rotate_vectors(_: Any, square: Any, total: Any, lose: Any, give: Any) -> Any:
    """For one vector, `square, total = square - lose * total, total + give * square`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind, fused = ir.VectorType(ir.DoubleType(), VECTOR), ["contract"]
        places = [builder.bitcast(place, kind.as_pointer()) for place in args[:2]]
        old = [builder.load(place, align=8) for place in places]
        for k, combine in enumerate([builder.fsub, builder.fadd]):
            change = builder.fmul(_splat(builder, args[2 + k]), old[1 - k], flags=fused)
            builder.store(combine(old[k], change, flags=fused), places[k], align=8)

    return types.void(square, total, lose, give), emit


@intrinsic
def expect_short_loops(_: Any) -> Any:
    """Keep LLVM from unrolling the caller's loops, whose set-up would then outweigh their work."""
    return types.void(), lambda _c, builder, _s, _a: builder.function.attributes.add("optsize")


def _splat(builder: Any, value: Any) -> Any:
    """A vector that has the same float in every lane."""
    vector = ir.VectorType(ir.DoubleType(), VECTOR)(None)
    for lane in range(VECTOR):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


@inline
def padded(count: int) -> int:
    """Rounded up to whole vectors."""
    return (count + VECTOR - 1) & -VECTOR


@inline
def store(values: Any, out: Any, count: int) -> None:
    """Copy whole vectors: a vector load that follows scalar stores has to wait for them."""
    for i in range(0, count, VECTOR):
        _copy_vector(shift(values, i), shift(out, i))
