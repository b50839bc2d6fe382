// The vector types of one instruction set. Its header defines SKV_ISA and SKV_LANES, then includes this.
#pragma once

#include <cstdint>

#define SKV_INLINE static inline __attribute__((always_inline))
// Unrolling multiplies the time to compile with sanitizers.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SKV_UNROLL
#else
#define SKV_UNROLL _Pragma("GCC unroll 16")
#endif

namespace skv::SKV_ISA {

constexpr int kLanes = SKV_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// Unaligned access to any type.
template <class T = Vec>
SKV_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
SKV_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

SKV_INLINE Vec splat(float x) { return x - Vec{}; }
SKV_INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }
SKV_INLINE Ints truncate(Vec x) { return __builtin_convertvector(x, Ints); }
SKV_INLINE Vec abs(Vec x) { return (Vec)((Words)x & 0x7fffffffu); }

// Lane i takes lane i ^ step.
SKV_INLINE Vec swap_lanes(Vec x, int step) {
  Vec swapped;
  SKV_UNROLL for (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ step];
  return swapped;
}

// Keeps a running sum in its register. Compilers otherwise regroup integer additions, and run out of registers.
SKV_INLINE Ints pinned(Ints x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
  return x;
}

// Hides where a pointer or an integer came from. GCC otherwise works out every address of an unrolled loop
// beforehand, and keeps them on the stack.
template <class T>
SKV_INLINE T opaque(T x) {
  asm volatile("" : "+r"(x));
  return x;
}

// In place of `= {}`, for which GCC may clear memory with a slow string instruction and keep the array there.
template <class T, int N>
SKV_INLINE void clear(T (&sums)[N]) {
  SKV_UNROLL for (int i = 0; i < N; ++i) sums[i] = T{};
}

}  // namespace skv::SKV_ISA
