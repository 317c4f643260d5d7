"""Triton IR's elementwise operations, as C expressions in their operands `a`, `b` and `c`."""

_MAX = "a > b ? a : b"
_MIN = "a < b ? a : b"
_IN_WIDTH = "(u64)b < 8 * sizeof a"


def _libm(name: str, operands: str = "a") -> str:
    return f"sizeof a == 4 ? __builtin_{name}f({operands}) : __builtin_{name}({operands})"


SIGNED = {
    **dict.fromkeys(["arith.addi", "arith.addf"], "a + b"),
    **dict.fromkeys(["arith.subi", "arith.subf"], "a - b"),
    **dict.fromkeys(["arith.muli", "arith.mulf"], "a * b"),
    **dict.fromkeys(["arith.divf", "tt.precise_divf"], "a / b"),
    **dict.fromkeys(["arith.extsi", "arith.trunci", "arith.sitofp", "arith.fptosi"], "a"),
    **dict.fromkeys(["arith.extf", "arith.truncf", "tt.fp_to_fp"], "a"),
    "arith.divsi": "b == 0 ? -1 : b == -1 ? -a : a / b",  # a device does not trap
    "arith.remsi": "b == 0 || b == -1 ? 0 : a % b",
    "arith.shrsi": f"a >> ({_IN_WIDTH} ? b : 8 * sizeof a - 1)",
    "arith.maxsi": _MAX,
    "arith.minsi": _MIN,
    "arith.negf": "-a",
    "arith.remf": _libm("fmod", "a, b"),
    "arith.maxnumf": "(a > b) | (b != b) ? a : b",
    "arith.minnumf": "(a < b) | (b != b) ? a : b",
    "arith.maximumf": "(a > b) | (a != a) ? a : b",
    "arith.minimumf": "(a < b) | (a != a) ? a : b",
    "tt.clampf": "a > c ? c : a >= b ? a : b",
    "math.absi": "a < 0 ? -a : a",
    "math.absf": _libm("fabs"),
    "math.fma": _libm("fma", "a, b, c"),
    "math.exp": "sizeof a == 4 ? exp2_f32(a * 1.4426950408889634) : __builtin_exp(a)",
    "math.exp2": "sizeof a == 4 ? exp2_f32(a) : __builtin_exp2(a)",
    "math.rsqrt": "1 / __builtin_sqrt(a)",
    "tt.precise_sqrt": _libm("sqrt"),
    **{
        f"math.{name}": _libm(name)
        for name in ("ceil", "cos", "erf", "floor", "log", "log2", "sin", "sqrt")
    },
}

UNSIGNED = {
    **dict.fromkeys(["arith.extui", "arith.uitofp", "arith.fptoui"], "a"),
    "arith.andi": "a & b",
    "arith.ori": "a | b",
    "arith.xori": "a ^ b",
    "arith.shli": f"{_IN_WIDTH} ? a << b : 0",
    "arith.shrui": f"{_IN_WIDTH} ? a >> b : 0",
    "arith.divui": "b ? a / b : -1",
    "arith.remui": "b ? a % b : 0",
    "arith.maxui": _MAX,
    "arith.minui": _MIN,
    "tt.mulhiui": "sizeof a == 4 ? (u64)a * b >> 32 : (u64)((unsigned __int128)a * b >> 64)",
}
"""These read their integers as unsigned."""

_ORDERS = {"lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b"}
INTEGER_COMPARISONS = {"eq": "a == b", "ne": "a != b"} | {
    sign + order: formula for sign in "su" for order, formula in _ORDERS.items()
}
FLOAT_COMPARISONS = {"oeq": "a == b", "une": "a != b"} | {
    f"o{order}": formula for order, formula in _ORDERS.items()
}

ATOMICS = {
    **dict.fromkeys(["add", "fadd"], "a + b"),
    **dict.fromkeys(["max", "umax"], _MAX),
    **dict.fromkeys(["min", "umin"], _MIN),
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "exch": "b",
}
