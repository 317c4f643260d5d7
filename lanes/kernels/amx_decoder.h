// Decodes the instructions of AMX-TILE, AMX-BF16 and AMX-INT8, all but STTILECFG.
//
// Each is a three-byte VEX prefix, an opcode of the map 0F38, and a ModRM byte:
//
//   C4   ~R ~X ~B 00010   W=0 ~vvvv L=0 pp   opcode   mod reg rm   [SIB]   [displacement]
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>

namespace amx_model {

// Mirrored in tests/amx/lane_model.py.
struct Instruction {
  enum Kind : int {
    kLdtilecfg,
    kTilerelease,
    kTilezero,
    kTileloadd,
    kTileloaddt1,
    kTilestored,
    kTdpbf16ps,
    kTdpbuud,  // these four are in the order of their prefixes
    kTdpbusd,
    kTdpbsud,
    kTdpbssd,
  };
  static constexpr int kNoRegister = -1;
  static constexpr int kRip = 16;

  Kind kind;
  int length;
  int tile = 0;  // of a product, the sums
  int a_tile = 0;
  int b_tile = 0;
  int base = kNoRegister;
  int index = kNoRegister;
  int scale = 1;
  int displacement = 0;
};

// The fields that every tile instruction has.
struct Fields {
  enum Prefix { kNone, k66, kF3, kF2 };

  int x;  // this and `b` are a register number's fourth bit: 0 or 8
  int b;
  int vvvv;
  int prefix;
  int opcode;
  int mod;
  int reg;
  int rm;

  explicit Fields(const std::uint8_t* code)
      : x(~code[1] >> 3 & 8),
        b(~code[1] >> 2 & 8),
        vvvv(~code[2] >> 3 & 15),
        prefix(code[2] & 3),
        opcode(code[3]),
        mod(code[4] >> 6),
        reg((~code[1] >> 4 & 8) | (code[4] >> 3 & 7)),
        rm(code[4] & 7) {}

  bool has_memory_operand() const { return mod != 3; }
  bool has_sib() const { return has_memory_operand() && rm == 4; }

  std::optional<Instruction::Kind> kind() const {
    if (!has_memory_operand()) {
      if (opcode == 0x5c && prefix == kF3) return Instruction::kTdpbf16ps;
      if (opcode == 0x5e) return Instruction::Kind(Instruction::kTdpbuud + prefix);
    }
    if (vvvv != 0) return {};
    if (opcode == 0x49 && prefix == kNone && reg == 0) {
      if (has_memory_operand()) return Instruction::kLdtilecfg;
      if (rm == 0) return Instruction::kTilerelease;
    }
    if (opcode == 0x49 && prefix == kF2 && mod == 3 && rm == 0) return Instruction::kTilezero;
    if (opcode == 0x4b && has_sib()) {
      if (prefix == kF2) return Instruction::kTileloadd;
      if (prefix == k66) return Instruction::kTileloaddt1;
      if (prefix == kF3) return Instruction::kTilestored;
    }
    return {};
  }
};

// Reads what follows ModRM, and adds it to the instruction's length.
inline void decode_address(const std::uint8_t* code, const Fields& fields, Instruction& result) {
  int base = fields.rm;
  if (fields.has_sib()) {
    const int sib = code[result.length++];
    const int index = fields.x | (sib >> 3 & 7);
    if (index != 4) result.index = index;  // rsp cannot be an index
    result.scale = 1 << (sib >> 6);
    base = sib & 7;
  }
  const bool has_base = fields.mod != 0 || base != 5;
  if (has_base) {
    result.base = fields.b | base;
  } else if (!fields.has_sib()) {
    result.base = Instruction::kRip;
  }
  if (fields.mod == 1) {
    result.displacement = std::int8_t(code[result.length++]);
  } else if (fields.mod == 2 || !has_base) {
    std::memcpy(&result.displacement, code + result.length, 4);
    result.length += 4;
  }
}

// Empty for any other instruction, and for an encoding that hardware rejects.
inline std::optional<Instruction> decode(const std::uint8_t* code) {
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || (code[2] & 0x84) != 0) return {};
  const Fields fields(code);
  const auto kind = fields.kind();
  if (!kind) return {};
  Instruction result{*kind, 5, fields.reg};
  if (fields.has_memory_operand()) {
    decode_address(code, fields, result);
  } else {
    result.a_tile = fields.b | fields.rm;
    result.b_tile = fields.vvvv;
  }
  return result;
}

}  // namespace amx_model
