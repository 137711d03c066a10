"""The graph's operations, and random numbers, as instructions on vector registers."""

from collections.abc import Callable, Iterable
from typing import Any

from statefit.compiler import lane_math
from statefit.compiler.graph import Expr, Value, node, ordered
from statefit.compiler.lowering import INTRINSICS, Emitter
from statefit.compiler.rolling import Loop
from statefit.numerics.variates import MIXERS

_ONE, _FRACTION, _TWO_TO_52 = 0x3FF << 52, (1 << 52) - 1, 0x433 << 52


def signed(word: int) -> int:
    """A 64-bit word as LLVM writes it."""
    return (word + 2**63) % 2**64 - 2**63


class VectorEmitter(Emitter):
    """Writes into the function of `scalar`, on vectors of `lanes` floats."""

    def __init__(self, scalar: Emitter, lanes: int) -> None:
        super().__init__()
        self.scalar, self.lines, self.declarations = scalar, scalar.lines, scalar.declarations
        self.inlining = True
        """Whether elementary functions are written out in place, or called."""
        self.tables: dict[str, str] = {}
        """Where the table of each `Loop` lies, by key. The caller fills them."""
        self._sums: dict[str, list[str]] = {}
        self.lanes, self.suffix = lanes, f"v{lanes}f64"
        self.real, self.word, self.truth_type = (
            f"<{lanes} x {t}>" for t in ("double", "i64", "i1")
        )

    def constant(self, value: float) -> str:
        return self._repeated("double", self.scalar.constant(value))

    def _repeated(self, kind: str, text: object) -> str:
        return "<" + ", ".join([f"{kind} {text}"] * self.lanes) + ">"

    def broadcast(self, register: str, kind: str = "double") -> str:
        """A scalar register in every lane."""
        vector = f"<{self.lanes} x {kind}>"
        first = self.instruction(f"insertelement {vector} poison, {kind} {register}, i32 0")
        mask = f"<{self.lanes} x i32> zeroinitializer"
        return self.instruction(f"shufflevector {vector} {first}, {vector} poison, {mask}")

    def words(self, op: str, a: str, b: str | int) -> str:
        """An operation on 64-bit integers."""
        other = b if type(b) is str else self._repeated("i64", b)
        return self.instruction(f"{op} {self.word} {a}, {other}")

    def _as_reals(self, words: str) -> str:
        return self.instruction(f"bitcast {self.word} {words} to {self.real}")

    def _plus(self, reals: str, constant: float) -> str:
        return self.instruction(f"fadd {self.real} {reals}, {self.constant(constant)}")

    def _shuffled(self, first: str, second: str, picks: Iterable[int]) -> str:
        entries = [f"i32 {lane}" for lane in picks]
        mask = f"<{len(entries)} x i32> <{', '.join(entries)}>"
        return self.instruction(f"shufflevector {self.real} {first}, {self.real} {second}, {mask}")

    def _formula(self, function: Callable[..., Any], operands: list[str]) -> list[str]:
        """The registers of the values that a function of expressions makes of these operands."""
        code = VectorEmitter(self.scalar, self.lanes)
        arguments = [node("symbol", "argument", k) for k in range(len(operands))]
        code.registers = {a.key: register for a, register in zip(arguments, operands, strict=True)}
        results: list[Value] = function(*arguments)
        code.compute(ordered(results))
        return [code.operand(result) for result in results]

    def uniform(self, state: str) -> str:
        """SplitMix64's numbers for these states, strictly between 0 and 1."""
        for shift, factor in zip((30, 27), MIXERS, strict=True):
            mixed = self.words("xor", state, self.words("lshr", state, shift))
            state = self.words("mul", mixed, signed(factor))
        bits = self.words("lshr", self.words("xor", state, self.words("lshr", state, 31)), 12)
        return self._plus(self._as_reals(self.words("or", bits, _ONE)), 2.0**-53 - 1)

    def normal(self, state: str) -> str:
        """They come in pairs, so the two halves of a vector make one pair."""
        uniform, half = self.uniform(state), VectorEmitter(self.scalar, self.lanes // 2)
        lanes = range(self.lanes)
        parts = lanes[: half.lanes], lanes[half.lanes :]
        halves = [self._shuffled(uniform, "poison", part) for part in parts]
        first, second = half._formula(lane_math.normal_pair, halves)
        return half._shuffled(first, second, lanes)

    def subroutine(
        self, name: str, kind: str, operands: list[str], body: Callable[..., str]
    ) -> str:
        """Call `body(emitter, *operands)` as a function of its own, which is compiled only once."""
        if name not in self.declarations:
            code = VectorEmitter(Emitter(), self.lanes)
            code.declarations = code.scalar.declarations = self.declarations
            names = [f"%a{k}" for k in range(len(operands))]
            result, listed = body(code, *names), ", ".join(f"{kind} {a}" for a in names)
            head = f"define internal fastcc {self.real} @lanes_{name}({listed}) nounwind {{"
            self.declarations[name] = "\n".join([head, *code.lines, f"ret {self.real} {result}}}"])
        listed = ", ".join(f"{kind} {a}" for a in operands)
        return self.instruction(f"call fastcc {self.real} @lanes_{name}({listed})")

    def _by_lane(self, one: Callable[[list[str]], str], operands: list[str]) -> str:
        result, real = "poison", self.real
        for lane in range(self.lanes):
            parts = [self.instruction(f"extractelement {real} {a}, i32 {lane}") for a in operands]
            text = f"insertelement {real} {result}, double {one(parts)}, i32 {lane}"
            result = self.instruction(text)
        return result

    def lookup(self, index: str, table: bytes) -> str:
        return self._by_lane(lambda parts: self.scalar.lookup(parts[0], table), [index])

    def library_call(self, op: str, operands: list[str]) -> str:
        if op in INTRINSICS:
            return super().library_call(op, operands)
        if op in lane_math.BIT_OPERATIONS:
            return self._on_bits(op, operands[0])
        if op in lane_math.EXPANSIONS and self.inlining:
            return self._expanded(op, *operands)

        def body(code: VectorEmitter, *given: str) -> str:
            if op in lane_math.EXPANSIONS:
                return code._expanded(op, *given)
            return code._counted(op, *given) if op in lane_math.WALKS else code._called(op, *given)

        return self.subroutine(f"of_{op}", self.real, operands, body)

    def _expanded(self, op: str, *operands: str) -> str:
        return self._formula(lambda *args: [lane_math.EXPANSIONS[op](*args)], list(operands))[0]

    def _called(self, op: str, *operands: str) -> str:
        return self._by_lane(lambda parts: self.scalar.library_call(op, parts), list(operands))

    def _in_any_lane(self, flags: str) -> str:
        truths = self.instruction(f"fcmp une {self.real} {flags}, zeroinitializer")
        bits = self.instruction(f"bitcast {self.truth_type} {truths} to i{self.lanes}")
        return self.instruction(f"icmp ne i{self.lanes} {bits}, 0")

    def repeat(self, starts: list[str], body: Callable[..., tuple[list[str], str]]) -> list[str]:
        """A loop in which `body(number, *values)` gives the next vectors, and whether to go on."""
        name, first = f"r{len(self.lines)}", len(self.lines) + 4
        self.lines += [f"br label %{name}.in", f"{name}.in:", f"br label %{name}", f"{name}:"]
        number, *values = [self.instruction("") for _ in range(1 + len(starts))]
        following = self.instruction(f"add i64 {number}, 1")
        ends, more = body(number, *values)
        kinds = ["i64"] + [self.real] * len(starts)
        for k, row in enumerate(zip(kinds, ["0", *starts], [following, *ends], strict=True)):
            self.lines[first + k] += f"phi {row[0]} [{row[1]}, %{name}.in], [{row[2]}, %{name}]"
        self.lines += [f"br i1 {more}, label %{name}, label %{name}.out", f"{name}.out:"]
        return ends

    def _counted(self, op: str, *operands: str) -> str:
        """The body of a function that draws counts: all lanes walk at once, unless one is far."""
        far, mass, first, fall, origin, sign = self._formula(lane_math.WALKS[op], [*operands[:-1]])
        self.lines += [f"br i1 {self._in_any_lane(far)}, label %far, label %near", "far:"]
        self.lines += [f"ret {self.real} {self._called(op, *operands)}", "near:"]

        def step(number: str, *state: str) -> tuple[list[str], str]:
            k = self.instruction(f"sitofp i64 {number} to double")
            following = self.instruction(f"fadd double {k}, 1.0")
            share = self.broadcast(self.instruction(f"fdiv double 1.0, {following}"))
            given = [*state, self.broadcast(k), share, first, fall]
            *ends, walking = self._formula(lane_math.walk, given)
            within = self.instruction(f"icmp ult i64 {number}, {2 * lane_math.LONGEST_WALK}")
            return ends, self.instruction(f"and i1 {within}, {self._in_any_lane(walking)}")

        count = self.repeat([self.constant(0.0), operands[-1], mass], step)[0]
        return self._formula(lambda a, b, c: [a + b * c], [origin, sign, count])[0]

    def _operation(self, expr: Expr) -> str:
        if expr.op == "loop":
            self._sums[expr.key] = self._summed(expr.args[0], self.tables[expr.key])
            return ""
        if expr.op == "sum":
            return self._sums[expr.args[0].key][expr.args[1]]
        return super()._operation(expr)

    def _summed(self, loop: Loop, table: str) -> list[str]:
        def step(number: str, *totals: str) -> tuple[list[str], str]:
            code = VectorEmitter(self.scalar, self.lanes)
            code.registers = dict(self.registers)
            row = f"getelementptr [{len(loop.slots)} x double], ptr {table}, i64 {number}"
            row = self.instruction(row)
            for k, slot in enumerate(loop.slots):
                code.registers[slot.key] = self.broadcast(self.scalar.load(row, k))
            code.compute(ordered(loop.terms, code.registers))
            pairs = zip(totals, map(code.operand, loop.terms), strict=True)
            sums = [self.instruction(f"fadd contract {self.real} {a}, {b}") for a, b in pairs]
            return sums, self.instruction(f"icmp ult i64 {number}, {len(loop.table) - 1}")

        return self.repeat([self.constant(0.0)] * len(loop.terms), step)

    def _on_bits(self, op: str, reals: str) -> str:
        # Adding 2**52 to a small whole number leaves that number in the lowest bits.
        reals = self._plus(reals, 2.0**52 + 1023) if op == "power_of_two" else reals
        bits = self.instruction(f"bitcast {self.real} {reals} to {self.word}")
        if op == "power_of_two":
            return self._as_reals(self.words("shl", bits, 52))
        if op == "mantissa":
            return self._as_reals(self.words("or", self.words("and", bits, _FRACTION), _ONE))
        biased = self._as_reals(self.words("or", self.words("lshr", bits, 52), _TWO_TO_52))
        return self._plus(biased, -(2.0**52) - 1023)
