// Plain types, known before a kernel's constants and before the PTX header.
#pragma once

namespace commkit {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

struct bf16 { using Bits = u16; Bits bits; };
struct f16 { using Bits = u16; Bits bits; };
struct f32 { using Bits = u32; Bits bits; };
struct byte { using Bits = u8; Bits bits; };  // data that is moved and never read as a number

// What one thread moves at a time. Each word is atomic; the packet as a whole is not.
struct alignas(16) Packet {
  u32 word[4];
};

constexpr int kWarp = 32;

// Keeps a branch out of the straight line of code, where a short kernel would pay to fetch it.
#define RARELY(condition) __builtin_expect(!!(condition), 0)

}  // namespace commkit
