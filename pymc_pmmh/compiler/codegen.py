"""Writing scalar expressions out as a kernel: loops over particles that LLVM can vectorise.

A kernel takes the particles in blocks. Straight-line arithmetic forms one loop. A routine that
works on the whole block ends the loop, and what later loops need waits in rows of stack memory.
Many like statements also run between those loops, in a loop of their own: see `rolling`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pymc_pmmh.compiler import rolling
from pymc_pmmh.compiler.expressions import ARITHMETIC, Expr, Level, load, ordered
from pymc_pmmh.compiler.rolling import Loops, Statement, copy_order, indent, is_load, roll
from pymc_pmmh.numerics import crew, draws, elementary, jumps, native, random, resampling, special
from pymc_pmmh.numerics.native import LANES, VECTOR

type Outputs = Mapping[int, Expr]
"""What a kernel writes to each row of the frame."""

MAX_OPERATIONS = 20_000
MAX_VALUES = 4_000
"""That one particle holds at a time."""
MAX_STACK = 2**15
"""The floats in a block of particles: 256 KiB, which is half of the smallest stack of a thread."""
TOO_LARGE = (
    f"is too large: for one particle the limit is {MAX_OPERATIONS:,} operations and {MAX_VALUES:,} "
    "values. If parts of the state are independent, declare them as a panel."
)

# Rough nanoseconds for one particle. Warm-up weighs its options by these, never by a clock.
VECTORISED = {
    "exp": 1.0, "expm1": 1.0, "log": 1.2, "log1p": 1.6, "log1mexp": 4.0, "softplus": 2.6,
    "sigmoid": 1.3, "tanh": 1.4, "power": 2.6, "scaled_tail": 1.6, "small_erf": 0.5,
    "exp2": 1.0, "log2": 2.2, "log10": 2.2, "log_of_normal": 1.0,
}  # fmt: skip
LIBM = ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "arcsinh",
        "arccosh", "arctanh")  # fmt: skip
BLOCK_FUNCTIONS = {"gammaln": 3.0, "ndtriexp": 9.0}
BLOCKS = BLOCK_FUNCTIONS | {
    "binomial": 14.0, "poisson": 12.0, "gamma": 8.0, "jumps": 100.0, "callback": 200.0,
}  # fmt: skip
COSTS = VECTORISED | BLOCKS | dict.fromkeys(LIBM, 15.0) | {"special": 300.0, "uniform": 0.7}
DIVISIBLE = 10.0
"""The cost from which threads can divide a kernel. In a cheaper one, the means would show."""

LIBRARY = native, elementary, random, draws, jumps, resampling, special, crew
NAMESPACE: dict[str, Any] = {"__name__": __name__, "np": np, "inf": np.inf, "nan": np.nan} | {
    name: value for module in LIBRARY for name, value in vars(module).items() if callable(value)
}


class Kernel(NamedTuple):
    source: str | Callable[..., None]
    """The text of a function that was written from expressions, or a function."""
    rows: np.ndarray
    """The constants of each row, to one of which the kernel's `row` argument points."""
    cost: float

    @property
    def divisible_cost(self) -> int:
        """Zero, unless it takes the `crew.portion` that it is given."""
        return int(self.cost) if self.cost >= DIVISIBLE else 0

    @property
    def address(self) -> int:
        return compile_source(self.source).address

    def addresses(self, calls: int) -> np.ndarray:
        """For some calls in turn: the kernel's address, and that of the call's row of constants."""
        stride = self.rows.strides[0] if len(self.rows) > 1 else 0
        rows = self.rows.ctypes.data + stride * np.arange(calls)
        return np.column_stack([np.full(calls, self.address), rows])


@cache
def compile_source(source: str | Callable[..., None]) -> Any:
    namespace: dict[str, Any] = NAMESPACE | {"kernel": source}
    if isinstance(source, str):
        exec(source, namespace)
    return native.c_function(namespace["kernel"], native.KERNEL)


def write_kernel(outputs: Outputs, label: str, into: str = "frame") -> Kernel:
    """A kernel that writes each expression to its row of `frame`, or to its entry of `env`."""
    if into == "frame":  # A row that keeps its value needs no code.
        outputs = {row: e for row, e in outputs.items() if e.key != load("frame", row).key}
    nodes = ordered(outputs.values())
    if sum(map(is_operation, nodes)) > MAX_OPERATIONS:
        raise ValueError(f"{label} {TOO_LARGE}")
    stored = [*outputs.values(), *(arg for n in nodes if n.op in BLOCKS for arg in _rows_of(n))]
    for many in (rolling.MANY, np.inf):  # Loops may hold more values than straight-line code.
        loops = Loops(nodes, stored, BLOCKS, many)
        writer = _Writer(nodes, loops, LANES)
        source = writer.source(outputs, into)
        if writer.stack_rows <= MAX_VALUES:
            break
    else:
        raise ValueError(f"{label} {TOO_LARGE}")
    if writer.stack_rows * LANES > MAX_STACK:  # Take fewer particles at a time.
        lanes = MAX_STACK // writer.stack_rows // VECTOR * VECTOR
        source = _Writer(nodes, loops, lanes).source(outputs, into)
    columns = [node.value for node in nodes if node.op == "column"]
    rows = np.column_stack(columns) if columns else np.empty((1, 0))
    return Kernel(source, rows, _cost(nodes))


def is_operation(node: Expr) -> bool:
    """Constants, and reads of memory, do not count towards `MAX_OPERATIONS`."""
    return not node.known and node.op not in ("env", "row", "frame", "result")


def _cost(nodes: list[Expr]) -> float:
    return sum(COSTS.get(node.op, 0.05) for node in nodes if node.level == Level.PARTICLE)


def _rows_of(block: Expr) -> Sequence[Expr]:
    """The arguments that a function of a whole block takes as rows."""
    return block.args[block.op == "callback" :]


class _Writer:
    def __init__(self, nodes: list[Expr], loops: Loops, lanes: int) -> None:
        self.nodes, self.loops, self.lanes = nodes, loops, lanes
        self.numbers = {node.key: number for number, node in enumerate(nodes)}
        self.columns = {n.key: j for j, n in enumerate(n for n in nodes if n.op == "column")}
        self.spilled: dict[bytes, int] = {}
        self.filled: dict[bytes, int] = {}  # Where a block or a statement leaves its values.
        self.local: dict[bytes, str] = {}  # The names in the statement that is being written.
        self.tables: dict[str, str] = {}
        self.stack_rows = 0
        # The loop in which each value is first at hand.
        self.stage: dict[bytes, int] = {}
        for node in nodes:
            latest = max((self.stage[arg.key] for arg in node.args), default=0)
            self.stage[node.key] = latest + (node.op in BLOCKS)
            if statement := loops.statements.get(node.key):
                self.stage[node.key] = loops.after(statement, self.stage)

    def name(self, node: Expr) -> str:
        if node.op != "constant":
            return self.local.get(node.key) or f"v{self.numbers[node.key]}"
        return f"({node.value!r})"

    def position(self, node: Expr) -> str:
        return str(int(node.value)) if node.op == "constant" else f"int({self.name(node)})"

    def formula(self, node: Expr) -> str:
        args = [self.name(arg) for arg in node.args]
        match node.op:
            case "column":
                return f"row[{self.columns[node.key]}]"
            case "env" | "row":
                return f"{node.op}[{self.position(node.args[0])}]"
            case "frame":
                return f"{node.op}[{self.position(node.args[0])} * width + start + i]"
            case "uniform":
                return f"uniform(split(key, {node.value}), start + i)"
            case "special":  # SciPy's Cython functions end with a flag that we need not set.
                return f"call_c(int({args[0]}), ({', '.join(args[1:])}, np.int32(0)))"
            case op if op in ARITHMETIC:
                return ARITHMETIC[op].format(*args)
        return f"{'np.' * (node.op in LIBM)}{node.op}({', '.join(args)})"

    def offset(self, node: Expr) -> int:
        """Where on the stack a value is."""
        if node.op == "result":
            return int(self.filled[node.args[0].key] + node.value * self.lanes)
        return (self.filled if node.key in self.filled else self.spilled)[node.key]

    def assignment(self, node: Expr) -> str:
        value = f"w[{self.offset(node)} + i]" if self.loops.has_row(node) else self.formula(node)
        return f"{self.name(node)} = {value}"

    def passage(self, statement: Statement, target: int, into: str = "w") -> list[str]:
        """A statement, in names that are the same for all that are like it."""
        held = [node for node in statement.inputs if node.level == Level.PARTICLE]
        self.local = {node.key: f"w[{self.offset(node)} + i]" for node in held}
        self.local |= {node.key: f"t{k}" for k, node in enumerate(statement.steps)}
        steps = [(n.level, f"{self.name(n)} = {self.formula(n)}") for n in statement.steps]
        outer = [line for level, line in steps if level < Level.PARTICLE]
        inner = [line for level, line in steps if level == Level.PARTICLE]
        value, self.local = self.name(statement.value), {}
        if into == "env":
            return [*outer, f"env[{target}] = {value}"]
        return [*outer, "for i in range(count):", *indent([*inner, f"w[{target} + i] = {value}"])]

    def moves(self, stores: list[tuple[int, Expr]], into: str = "w") -> list[list[str]]:
        """The passages for those of `stores` that are many and alike."""
        like: dict[Any, list[list[str]]] = {}
        for target, expr in stores:
            if move := self.loops.moves.get(expr.key):
                like.setdefault(move.shape, []).append(self.passage(move, target, into))
        return [passage for passages in like.values() for passage in passages]

    def source(self, outputs: Outputs, into: str) -> str:
        named = self.named(outputs)
        lines = [self.assignment(n) for n in named if n.level < Level.PARTICLE]
        inner = [node for node in named if node.level == Level.PARTICLE]
        if into == "env":
            plain = [(at, e) for at, e in outputs.items() if e.key not in self.loops.moves]
            lines += [f"env[{at}] = {self.name(expr)}" for at, expr in plain]
            lines += roll(self.moves(list(outputs.items()), into), self.tables)
        elif self.loops.moves or any(expr.level == Level.PARTICLE for expr in outputs.values()):
            lines += self.particle_lines(inner, outputs)
        elif outputs:
            fills = [f"fill_vector({_row(row)}, {self.name(e)})" for row, e in outputs.items()]
            lines += [f"for start in range(0, width, {VECTOR}):", *indent(fills)]
        tables = [f"{name} = np.array([{numbers}])" for numbers, name in self.tables.items()]
        head = "def kernel(env, row, frame, width, key):"
        return "\n".join([*tables, head, *indent([*lines, "return"])])

    def reads(self, node: Expr) -> Sequence[Expr]:
        """What the straight-line code must have at hand for a node."""
        if node.op in BLOCKS:
            address = node.args[: node.op == "callback"]
            return [*address, *(own for arg in _rows_of(node) for own in self.to_store(arg))]
        return () if self.loops.has_row(node) else node.args

    def to_store(self, expr: Expr) -> Sequence[Expr]:
        move = self.loops.moves.get(expr.key)
        return [own for own in move.inputs if not self.loops.has_row(own)] if move else [expr]

    def named(self, outputs: Outputs) -> list[Expr]:
        """The blocks, and the nodes of the straight-line code."""
        inputs = [node for own in self.loops.statements.values() for node in own.inputs]
        inputs = [node for node in inputs if not self.loops.has_row(node)]
        self.spilled = {node.key: -1 for node in inputs if node.level == Level.PARTICLE}
        keys = {n.key for n in [*inputs, *(n for e in outputs.values() for n in self.to_store(e))]}
        for node in reversed(self.nodes):
            if node.key in keys or node.op in BLOCKS:
                keys.update(own.key for own in (node, *self.reads(node)))
        return [node for node in self.nodes if node.key in keys and node.op != "constant"]

    def reserve(self, rows: int = 1) -> int:
        self.stack_rows += rows
        return (self.stack_rows - rows) * self.lanes

    def particle_lines(self, inner: list[Expr], outputs: Outputs) -> list[str]:
        for node in inner:
            for arg in self.reads(node):
                needed_in = self.stage[node.key] - (node.op in BLOCKS)
                if arg.level == Level.PARTICLE and self.stage[arg.key] < needed_in:
                    self.spilled.setdefault(arg.key, -1)
        self.spilled = {key: self.reserve() for key in self.spilled}
        moved = {row: expr for row, expr in outputs.items() if expr.key in self.loops.moves}
        sources = {row: int(expr.args[0].value) for row, expr in moved.items() if is_load(expr)}
        writes = {row: _row(sources[row]) for row in copy_order(sources)}
        ready = {row: expr for row, expr in moved.items() if self.loops.has_row(expr)}
        results = {row: self.reserve() for row in outputs if row not in writes and row not in ready}

        body = []
        for stage in range(max(self.stage.values()) + 1):
            rows = [row for row in results if self.stage[outputs[row].key] == stage]
            body += self.stage_lines(stage, inner, [(results[row], outputs[row]) for row in rows])
        # Going through the stack spares LLVM from proving that rows of the frames do not overlap.
        results |= {row: self.offset(expr) for row, expr in ready.items()}
        writes |= {row: f"shift(w, {offset})" for row, offset in results.items()}
        stores = [[f"store({values}, {_row(row)}, count)"] for row, values in writes.items()]
        body += roll(stores, self.tables)
        head = [f"for start in range(0, width, {self.lanes}):"]
        if _cost(self.nodes) >= DIVISIBLE:
            head = [f"width, begin, end = portion(width, {self.lanes})"]
            head += [f"for start in range(begin, end, {self.lanes}):"]
        return [
            f"w = stack({self.stack_rows * self.lanes})",
            *head,
            *indent([f"count = min({self.lanes}, width - start)", *body]),
        ]

    def stage_lines(
        self, stage: int, inner: list[Expr], stores: list[tuple[int, Expr]]
    ) -> list[str]:
        """One loop of straight-line code, and then all that the next such loop waits for."""
        blocks = [n for n in inner if n.op in BLOCKS and self.stage[n.key] == stage + 1]
        if len(blocks) >= rolling.MANY:
            blocks.sort(key=lambda block: block.op)
        calls = [[self.block_call(block, stores)] for block in blocks]
        passages = [*self.moves(stores), *calls, *self.statements(stage + 1)]
        stores = [(offset, expr) for offset, expr in stores if expr.key not in self.loops.moves]
        here = [n for n in inner if self.stage[n.key] == stage and n.op not in BLOCKS]
        stores += [(self.spilled[n.key], n) for n in here if n.key in self.spilled]
        needed = [*(arg for n in here for arg in self.reads(n)), *(e for _, e in stores)]
        earlier = {n.key: n for n in needed if n.key in self.spilled and self.stage[n.key] < stage}
        loop = [f"{self.name(n)} = w[{self.spilled[key]} + i]" for key, n in earlier.items()]
        loop += map(self.assignment, here)
        loop += [f"w[{offset} + i] = {self.name(expr)}" for offset, expr in stores]
        lines = ["for i in range(count):", *indent(loop)] if loop else []
        return lines + roll(passages, self.tables)

    def statements(self, stage: int) -> list[list[str]]:
        """The passages for the statements whose values are at hand from `stage` on."""
        passages, previous = [], self.loops.previous
        for key, statement in self.loops.statements.items():
            if self.stage[key] == stage:
                # A sum takes two rows in turn, as LLVM would not vectorise a loop in place.
                spent = previous.get(previous[key].key) if key in previous else None
                self.filled[key] = self.filled[spent.key] if spent else self.reserve()
                passages.append(self.passage(statement, self.filled[key]))
        return passages

    def block_call(self, block: Expr, stores: list[tuple[int, Expr]]) -> str:
        """The call of a function of a whole block. Its arguments join the loop's `stores`."""
        (site, size, *place), args = block.value, _rows_of(block)
        out = self.filled[block.key] = self.reserve(size)
        first = self.reserve(len(args))
        stores += [(first + j * self.lanes, arg) for j, arg in enumerate(args)]
        pointers = [
            f"shift(w, {offset})"
            for offset in (out, *(first + j * self.lanes for j in range(len(args))))
        ]
        rest = f"count, split(split(key, {site}), start)"
        arguments = f"{pointers[0]}, shift(w, {first}), {self.lanes}, {rest}"
        if block.op == "jumps":
            return f"jumps({arguments}, env, {place[0]})"
        if block.op == "callback":
            return f"call_python(int({self.name(block.args[0])}), ({arguments}))"
        return f"{block.op}({', '.join(pointers)}, {rest})"


def _row(row: int) -> str:
    return f"shift(frame, {row} * width + start)"
