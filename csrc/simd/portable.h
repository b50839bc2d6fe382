// Plain C++ on the compiler's generic vectors: the reference, and the path for any other CPU.
// Every other instruction set provides the same functions.
#pragma once

#define SKV_ISA portable
#define SKV_LANES 4
#include "simd/vector.h"

namespace skv::portable {

SKV_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
SKV_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
SKV_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
SKV_INLINE float sum_lanes(Vec x) { return (x[0] + x[1]) + (x[2] + x[3]); }

SKV_INLINE float max_lane(Vec x) {
  const Vec pairs = max(x, Vec{x[2], x[3], x[0], x[1]});
  return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
}

// Lane i of the result is the sum of x[i]'s lanes.
SKV_INLINE Vec sum_each(const Vec* x) {
  return Vec{sum_lanes(x[0]), sum_lanes(x[1]), sum_lanes(x[2]), sum_lanes(x[3])};
}

SKV_INLINE Words load_u16(const void* from) { return __builtin_convertvector(load<Halves>(from), Words); }
SKV_INLINE void store_u16(void* to, Words x) { store(to, __builtin_convertvector(x, Halves)); }

// Moving a finite half's bits into a float leaves it 2^112 too small, subnormals included.
SKV_INLINE Vec load_f16(const void* from) {
  const Words bits = load_u16(from), magnitude = (bits & 0x7fffu) << 13;
  const Words finite = (Words)((Vec)magnitude * 0x1p112f);
  return (Vec)((magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite) | (bits & 0x8000u) << 16);
}

// Rounds to nearest even. Adding 0.5 aligns a subnormal result, so that the float unit rounds it.
SKV_INLINE void store_f16(void* to, Vec x) {
  const Words magnitude = (Words)abs(x);
  const Words subnormal = (Words)((Vec)magnitude + 0.5f) - 0x3f000000u;
  const Words normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const Words special = magnitude > 0x7f800000u ? Words{} + 0x7e00u : Words{} + 0x7c00u;
  const Words half = magnitude < (113u << 23) ? subnormal : magnitude < (143u << 23) ? normal : special;
  store_u16(to, half | ((Words)x >> 16 & 0x8000u));
}

SKV_INLINE Vec splat_f16(const void* from) {
  const uint16_t half = load<uint16_t>(from), all[kLanes] = {half, half, half, half};
  return load_f16(all);
}

SKV_INLINE Vec load_i8(const uint8_t* from) {
  return to_float(Ints{int8_t(from[0]), int8_t(from[1]), int8_t(from[2]), int8_t(from[3])});
}

// The low or high four bits of each byte, less 8.
SKV_INLINE Vec load_i4(const uint8_t* from, bool high) {
  const Ints bytes{from[0], from[1], from[2], from[3]};
  return to_float((high ? bytes >> 4 : bytes & 15) - 8);
}

// Each four lanes take the four floats at table[4 * index], for consecutive indices.
SKV_INLINE Vec load_quads(const float* table, const uint8_t* indices) { return load(table + int64_t{4} * indices[0]); }

// Bit i is set where lane i of `a` is at least that of `b`.
SKV_INLINE uint32_t at_least(Vec a, Vec b) {
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

// Moves the lanes whose bits are set to the front. The others are unspecified.
SKV_INLINE Vec compress(Vec x, uint32_t lanes) {
  Words kept{};
  for (int i = 0; lanes; lanes &= lanes - 1) kept[i++] = ((Words)x)[__builtin_ctz(lanes)];
  return (Vec)kept;
}

// Adds, in each lane, four byte codes below 4 times the four signed bytes of `weights`. The running sum has
// a form of the instruction set's choosing, good for 40 additions; `dot_total` gives its value.
SKV_INLINE Ints dot_add(Ints sum, Words codes, int32_t weights) {
  for (int i = 0; i < 32; i += 8) sum += (Ints)(codes >> i & 0xffu) * int8_t(weights >> i);
  return sum;
}

SKV_INLINE Ints dot_total(Ints sum) { return sum; }

// Adds, in each lane, the products of its two 16-bit halves with those of `b`.
SKV_INLINE Ints pair_dot(Ints sum, Shorts a, Shorts b) {
  const auto low = [](Shorts x) { return (Ints)((Words)x << 16) >> 16; };
  return sum + low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
}

// Lane i gets a[i] and b[i] as the high bytes of its two halves. The low bytes are unspecified.
SKV_INLINE Shorts pair_bytes(const uint8_t* a, const uint8_t* b) {
  return (Shorts)(Words{a[0], a[1], a[2], a[3]} << 8 | Words{b[0], b[1], b[2], b[3]} << 24);
}

// The signed low byte of each half.
SKV_INLINE Shorts low_bytes(Shorts x) { return ((x & 0xff) ^ 0x80) - 0x80; }

// Each lane of two vectors gets the signed bytes a[i] and b[i] as its halves. The order of the lanes is the
// instruction set's own, and `unzip` puts two such vectors in the order of i.
SKV_INLINE void zip_bytes(const uint8_t* a, const uint8_t* b, Shorts* pairs) {
  for (int v = 0; v < 2; ++v) pairs[v] = pair_bytes(a + v * kLanes, b + v * kLanes) >> 8;
}

SKV_INLINE void unzip(Ints*) {}

// Transposes four vectors within each four lanes: there, lane i of to[j] gets lane j of from[i].
static inline void transpose_quads(const Words* from, Words* to) {
  for (int j = 0; j < 4; ++j) to[j] = Words{from[0][j], from[1][j], from[2][j], from[3][j]};
}

// Lane i of columns[j] gets word j of the 16 bytes at rows[i] + offset.
SKV_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words* columns) {
  for (int j = 0; j < 4; ++j) {
    for (int i = 0; i < kLanes; ++i) columns[j][i] = load<uint32_t>(rows[i] + offset + 4 * j);
  }
}

// Fills a vector with copies of Bytes bytes, which are 16 or more, or with as many of them as fit.
template <int Bytes>
SKV_INLINE Words repeat(const void* from) {
  return load<Words>(from);
}

// Each byte of `picks` takes that one of the table's 16 in the same four lanes, or 0 if it is 128.
[[gnu::noinline]] static Words pick_bytes(Words table, Words picks) {
  uint8_t from[16], bytes[16];
  store(from, table), store(bytes, picks);
  for (uint8_t& byte : bytes) byte = byte < 16 ? from[byte] : 0;
  return load<Words>(bytes);
}

SKV_INLINE Vec pick_lanes(Vec x, Words picks) { return Vec{x[picks[0]], x[picks[1]], x[picks[2]], x[picks[3]]}; }

[[gnu::noinline]] static Words gather(const uint32_t* table, Words at) {
  return Words{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}

// Adds, in each lane, four byte codes times four signed bytes above -128. The codes are below 128, or else Signed, and
// then count as kSignedRaise more than they are.
constexpr int kSignedRaise = 0;
template <bool Signed>
SKV_INLINE Ints byte_dot(Ints sum, Words codes, Words x) {
  const Shorts a = (Shorts)codes, b = (Shorts)x, pairs = low_bytes(a) * low_bytes(b) + (a >> 8) * (b >> 8);
  return sum + ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

}  // namespace skv::portable
