"""The software model of AMX, against the assembler and against formulas. See lanes/amx.sh."""

import ctypes
import itertools
import os
import signal
import struct
import subprocess

import numpy as np
import pytest

MODEL = os.environ["AMX_MODEL"]
PRODUCTS = ["tdpbf16ps", "tdpbuud", "tdpbusd", "tdpbsud", "tdpbssd"]
MNEMONICS = ["ldtilecfg", "tilerelease", "tilezero", "tileloadd", "tileloaddt1", "tilestored"]
MNEMONICS += PRODUCTS
REGISTERS = ["rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi"]
REGISTERS += [f"r{number}" for number in range(8, 16)]
NO_REGISTER = -1
RIP = 16
# The fields of `Instruction` in lanes/kernels/amx_decoder.h, with their defaults.
FIELDS = {"kind": 0, "length": 0, "tile": 0, "a_tile": 0, "b_tile": 0}
FIELDS |= {"base": NO_REGISTER, "index": NO_REGISTER, "scale": 1, "displacement": 0}

# Runs some assembly on a copy of its input, at %rdi, and prints what became of that.
PROGRAM = """
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
char memory[8192];
int main(void) {
  const size_t size = fread(memory, 1, sizeof memory, stdin);
  if (ASKS) syscall(SYS_arch_prctl, 0x1023L, 18L);
  __asm__ volatile(ASSEMBLY : : "D"(memory), "S"(64L) : "memory");
  fwrite(memory, 1, size, stdout);
}
"""
# The memory is a configuration, and then C, A and B, of 16 rows of 64 bytes each.
CONFIGURE = "ldtilecfg (%rdi);"
LOAD = "".join(f"tileloadd {64 + 1024 * tile}(%rdi,%rsi), %tmm{tile};" for tile in range(3))
STORE = "tilestored %tmm0, 64(%rdi,%rsi);"
FULL = [(16, 64)] * 3


def assemble(folder, lines):
    """The machine code of these lines, as the GNU assembler encodes them."""
    source = "\n".join([*lines, ""])
    subprocess.run(["as", "-o", folder / "code.o"], input=source, text=True, check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", folder / "code.o"], check=True)
    return (folder / "code.o").read_bytes()


@pytest.fixture(scope="module")
def decode():
    library = ctypes.CDLL(MODEL)
    library.amx_model_decode.restype = ctypes.c_bool

    def decode(code):
        fields = (ctypes.c_int * len(FIELDS))()
        is_known = library.amx_model_decode(code, fields)
        return dict(zip(FIELDS, fields, strict=True)) if is_known else None

    return decode


def addresses():
    """Every form of address that has a SIB byte, with the fields that it stands for."""
    bases = [NO_REGISTER, *range(16)]
    indices = [index for index in bases if index != REGISTERS.index("rsp")]
    scales = itertools.cycle([1, 2, 4, 8, 1])
    for base, index, displacement in itertools.product(bases, indices, [0, -128, 127, -70000]):
        if base == index == NO_REGISTER:
            continue
        scale = 1 if index == NO_REGISTER else next(scales)
        base_text = "" if base == NO_REGISTER else f"%{REGISTERS[base]}"
        index_text = "" if index == NO_REGISTER else f",%{REGISTERS[index]},{scale}"
        fields = {"base": base, "index": index, "scale": scale, "displacement": displacement}
        yield f"{displacement}({base_text}{index_text})", fields


def instructions():
    yield "tilerelease", {}
    yield "ldtilecfg -5(%rip)", {"base": RIP, "displacement": -5}
    for tile in range(8):
        yield f"tilezero %tmm{tile}", {"tile": tile}
    for mnemonic, (c, a, b) in itertools.product(PRODUCTS, itertools.permutations(range(8), 3)):
        yield f"{mnemonic} %tmm{b}, %tmm{a}, %tmm{c}", {"tile": c, "a_tile": a, "b_tile": b}
    for tile, (address, fields) in zip(itertools.cycle(range(8)), addresses()):
        yield f"ldtilecfg {address}", fields
        yield f"tileloadd {address}, %tmm{tile}", fields | {"tile": tile}
        yield f"tileloaddt1 {address}, %tmm{tile}", fields | {"tile": tile}
        yield f"tilestored %tmm{tile}, {address}", fields | {"tile": tile}


def test_the_decoder_reads_what_the_assembler_writes(tmp_path, decode):
    cases = list(instructions())
    code = assemble(tmp_path, [text for text, _ in cases])
    position = 0
    for text, fields in cases:
        decoded = decode(code[position : position + 15])
        kind = MNEMONICS.index(text.split()[0])
        assert decoded == FIELDS | fields | {"kind": kind, "length": decoded["length"]}, text
        position += decoded["length"]
    assert position == len(code)


def test_the_decoder_takes_no_other_instruction(tmp_path, decode):
    others = ["ret", "andn %rax, %rbx, %rcx", "vpbroadcastd (%rax), %xmm0", "sttilecfg (%rax)"]
    for text in others:
        assert decode(assemble(tmp_path, [text])) is None, text
    load = assemble(tmp_path, ["tileloadd (%rax,%rcx), %tmm0"])
    # VEX.W, VEX.L, an operand in vvvv, and an address without SIB.
    for byte, bits in [(2, 0x80), (2, 0x04), (2, 0x08), (4, 0x04)]:
        changed = bytearray(load)
        changed[byte] ^= bits
        assert decode(bytes(changed)) is None


def config(shapes, palette=1, start_row=0, reserved=0):
    """The operand of LDTILECFG. A shape is rows, and bytes in a row."""
    rows, row_bytes = zip(*shapes, *[(0, 0)] * (16 - len(shapes)), strict=True)
    return struct.pack("<BB13xB16H16B", palette, start_row, reserved, *row_bytes, *rows)


def run(folder, assembly, memory, asks=True):
    macros = [f'-DASSEMBLY="{assembly.replace("%", "%%")}"', f"-DASKS={asks:d}"]
    program = folder / "program"
    subprocess.run(["cc", "-xc", "-", "-o", program, *macros], input=PROGRAM.encode(), check=True)
    return subprocess.run(
        [program], input=memory, capture_output=True, env={"LD_PRELOAD": MODEL}, cwd=folder
    )


def multiply(folder, mnemonic, c, a, b, shapes=FULL):
    assembly = f"{CONFIGURE}{LOAD}{mnemonic} %tmm2, %tmm1, %tmm0;{STORE}"
    result = run(folder, assembly, config(shapes) + c.tobytes() + a.tobytes() + b.tobytes())
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout, c.dtype, 256, offset=64).reshape(16, 16)


def to_bfloat16(x):
    return (x.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


@pytest.mark.parametrize(("rows", "columns", "depth"), [(16, 16, 16), (3, 5, 7)])
@pytest.mark.parametrize("mnemonic", PRODUCTS[1:])
def test_integer_products(tmp_path, mnemonic, rows, columns, depth):
    rng = np.random.default_rng(0)
    dtypes = {"s": np.int8, "u": np.uint8}
    a = rng.integers(0, 256, (16, 16, 4), np.uint8).view(dtypes[mnemonic[4]])
    b = rng.integers(0, 256, (16, 16, 4), np.uint8).view(dtypes[mnemonic[5]])
    c = rng.choice([0, 2**31 - 1, -(2**31)], (16, 16)).astype(np.int32)  # some sums wrap around
    expected = c.copy()
    operands = (a[:rows, :depth], b[:depth, :columns])
    expected[:rows, :columns] += np.einsum("mki,kni->mn", *operands, dtype=np.int32)
    shapes = [(rows, 4 * columns), (rows, 4 * depth), (depth, 4 * columns)]
    np.testing.assert_array_equal(multiply(tmp_path, mnemonic, c, a, b, shapes), expected)


def test_bfloat16_products_sum_even_and_odd_terms_apart(tmp_path):
    rng = np.random.default_rng(0)
    a, b = to_bfloat16(rng.normal(size=(2, 16, 16, 2)) * 2.0 ** rng.integers(-6, 6, (2, 16, 16, 2)))
    c = rng.normal(size=(16, 16)).astype(np.float32)
    # A product of two bfloat16 is exact in float32, so only the additions round.
    terms = np.einsum("mki,kni->kimn", from_bfloat16(a), from_bfloat16(b))
    even, odd = sum(terms)
    expected = c + (even + odd)
    assert (expected != sum(terms.reshape(32, 16, 16), start=c)).any()  # the order shows
    np.testing.assert_array_equal(multiply(tmp_path, "tdpbf16ps", c, a, b), expected)


def test_bfloat16_products_flush_subnormals_and_keep_nan(tmp_path):
    cases = [  # c + a * b
        (0, 2.0**-130, 2.0**100, 0),
        (0, 2.0**-70, 2.0**-70, 0),
        (2.0**-130, 2.0**-63, 2.0**-63, 2.0**-126),
        (1, 0, np.nan, np.nan),
    ]
    c = np.zeros((16, 16), np.float32)
    a, b = np.zeros((2, 16, 16, 2))
    count = len(cases)
    c[range(count), range(count)], a[:count, 0, 0], b[0, :count, 0], expected = np.array(cases).T
    result = multiply(tmp_path, "tdpbf16ps", c, to_bfloat16(a), to_bfloat16(b))
    np.testing.assert_array_equal(result.diagonal()[:count], expected)


@pytest.mark.parametrize("clear", ["tilezero %tmm0;", CONFIGURE])
def test_zeroing_and_configuring_clear_a_tile(tmp_path, clear):
    result = run(tmp_path, CONFIGURE + LOAD + clear + STORE, config(FULL) + b"\1" * 3072)
    assert result.stdout[64:] == b"\0" * 1024 + b"\1" * 2048


PRODUCT = "tdpbssd %tmm2, %tmm1, %tmm0;"
SAME_TILE_TWICE = ".byte 0xc4, 0xe2, 0x73, 0x5e, 0xc1;"  # the assembler refuses to write it


@pytest.mark.parametrize(
    ("configuration", "assembly", "message"),
    [
        (config(FULL, palette=2), "", "no such palette"),
        (config(FULL, reserved=1), "", "reserved byte"),
        (config([(16, 64)] * 9), "", "reserved byte"),
        (config([(17, 64)]), "", "too large"),
        (config([(16, 68)]), "", "too large"),
        (config([(0, 64)]), "", "only one of its two sizes"),
        (config(FULL, palette=0), LOAD, "not configured"),
        (config(FULL), "tilerelease;" + LOAD, "not configured"),
        (config(FULL), "tilezero %tmm3", "leaves this tile out"),
        (config(FULL, start_row=16), LOAD, "start_row"),
        (config([(16, 62)]), STORE, "multiple of 4"),
        (config(FULL), SAME_TILE_TWICE, "one tile twice"),
        (config([(15, 64), (16, 64), (16, 64)]), PRODUCT, "height"),
        (config([(16, 60), (16, 64), (16, 64)]), PRODUCT, "width"),
        (config([(16, 64), (16, 64), (8, 64)]), PRODUCT, "depth"),
        (config(FULL), "ud2", "not an instruction"),
    ],
    ids=lambda value: value if isinstance(value, str) and "%" not in value else "",
)
def test_it_aborts_where_hardware_faults(tmp_path, configuration, assembly, message):
    result = run(tmp_path, CONFIGURE + assembly, configuration)
    assert result.returncode == -signal.SIGABRT
    assert message in result.stderr.decode()


def test_tiles_need_the_permission_of_linux(tmp_path):
    result = run(tmp_path, CONFIGURE + LOAD, config(FULL), asks=False)
    assert result.returncode == -signal.SIGABRT
    assert "has not asked Linux" in result.stderr.decode()
