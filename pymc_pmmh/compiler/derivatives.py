"""Reverse-mode derivatives of scalar expressions, in all that they read."""

from collections.abc import Callable, Sequence

from pymc_pmmh.compiler.codegen import BLOCKS
from pymc_pmmh.compiler.expressions import Expr, apply, constant, fold, ordered, switch

STEPWISE = (
    "lt", "le", "eq", "gt", "ge", "neq", "and", "or", "isnan", "isinf", "sign", "floor", "ceil",
    "trunc", "rint", "floordiv",
)  # fmt: skip
PARTIALS: dict[str, Callable[..., Sequence[Expr | int]]] = {
    "add": lambda *_: (1, 1),
    "sub": lambda *_: (1, -1),
    "neg": lambda *_: (-1,),
    "float32": lambda *_: (1,),
    "mul": lambda _, a, b: (b, a),
    "div": lambda ratio, _, b: (apply("div", 1, b), -ratio / b),
    "mod": lambda _, a, b: (1, -apply("floordiv", a, b)),
    "abs": lambda _, x: (apply("sign", x),),
    "switch": lambda _, test, *__: (0, apply("neq", test, 0), apply("eq", test, 0)),
    "maximum": lambda _, a, b: (apply("gt", a, b), apply("le", a, b)),
    "minimum": lambda _, a, b: (apply("lt", a, b), apply("ge", a, b)),
    "sqrt": lambda root, _: (apply("div", 0.5, root),),
    "exp": lambda value, _: (value,),
    "log": lambda _, x: (apply("div", 1, x),),
    "softplus": lambda value, x: (apply("exp", x - value),),
    "sigmoid": lambda value, _: (value - value * value,),
}
"""From an operation's value and arguments. All others are differenced."""


def adjoints(
    outputs: Sequence[Expr], seeds: Sequence[Expr], is_input: Callable[[Expr], bool]
) -> list[tuple[Expr, Expr]]:
    """Each input that matters, with the derivative in it of the outputs times their seeds."""
    nodes, varying = ordered(outputs), set()
    for node in nodes:
        if is_input(node) or (
            node.op not in (*STEPWISE, "env") and any(arg.key in varying for arg in node.args)
        ):
            varying.add(node.key)
    terms: dict[bytes, list[Expr]] = {}
    for output, seed in zip(outputs, seeds, strict=True):
        terms.setdefault(output.key, []).append(seed)
    found = []
    for node in reversed(nodes):
        if node.key not in varying or node.key not in terms:
            continue
        adjoint = fold("add", terms[node.key])
        if is_input(node):
            found.append((node, adjoint))
            continue
        for i, arg in enumerate(_operation(node).args):
            if arg.key in varying and not (partial := _partial(node, i)).equals(0):
                terms.setdefault(arg.key, []).append(_product(adjoint, partial))
    return found


def _operation(node: Expr) -> Expr:
    return node.args[0] if node.op == "result" else node


def _partial(node: Expr, i: int) -> Expr:
    if node.op in PARTIALS:
        return constant(PARTIALS[node.op](node, *node.args)[i])
    operation = _operation(node)

    def at(value: Expr) -> Expr:
        args = [*operation.args[:i], value, *operation.args[i + 1 :]]
        moved = Expr(operation.op, args, operation.value, operation.level)
        return Expr("result", [moved], node.value) if operation.op in BLOCKS else moved

    x = operation.args[i]
    step = apply("abs", x) * 1e-5 + 1e-9
    return (at(x + step) - at(x - step)) / (step * 2)


def _product(adjoint: Expr, partial: Expr) -> Expr:
    """In a branch that is not taken, the adjoint is zero and the partial may be anything."""
    if partial.known:
        return adjoint * partial
    return switch(apply("eq", adjoint, 0), 0, adjoint * partial)
