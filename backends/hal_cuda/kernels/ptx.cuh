// The instructions that the kernels need by name. A `Pair` is two 16-bit floats, the first in the low half.

typedef unsigned Pair;

template <int COUNT> struct alignas(COUNT % 4 == 0 ? 16 : COUNT % 2 == 0 ? 8 : 4) Words { unsigned at[COUNT]; };

// a * b + c
__device__ inline Pair fma_pair(Pair a, Pair b, Pair c) {
  Pair d;
  if constexpr (BFLOAT16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// (a & mask) | b
__device__ inline unsigned and_or(unsigned a, unsigned mask, unsigned b) {
  unsigned d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
  return d;
}

// The lower or upper two bytes of `word`, each sign-extended to 16 bits.
__device__ inline unsigned spread_bytes(unsigned word, int upper) {
  unsigned d;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(d) : "r"(word), "r"(upper ? 0xb3a2 : 0x9180));
  return d;
}

__device__ inline float from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The two e4m3 in a word's low half, as float16.
__device__ inline Pair from_e4m3(unsigned short both) {
  Pair d;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(d) : "h"(both));
  return d;
}

__device__ inline unsigned short to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline Pair to_pair(float first, float second) {
  Pair d;
  if constexpr (BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(second), "f"(first));
  return d;
}

// A warp's (16 x 16) times (16 x 8), added to `d`. With r = lane / 4 and c = lane % 4 * 2, a lane has:
// in `a` columns c, c + 1 of rows r and r + 8, then columns c + 8, c + 9 of the same; in `b0` and `b1` those rows of
// column r; and in `d` columns c, c + 1 of row r, then of row r + 8.
__device__ inline void mma(float (&d)[4], const Pair (&a)[4], Pair b0, Pair b1) {
#define MMA(TYPE)                                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};"                                                                                              \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (BFLOAT16) MMA("bf16");
  else MMA("f16");
}

// Loads what is read only once, so that it does not push the inputs out of the caches.
template <int COUNT> __device__ inline void stream(unsigned* to, const void* from) {
  if constexpr (COUNT == 4)
    asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  else asm volatile("ld.global.cs.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
}

__device__ inline void launch_dependents() {
  if constexpr (CHAINED) asm volatile("griddepcontrol.launch_dependents;");
}

__device__ inline void wait_for_previous() {
  if constexpr (CHAINED) asm volatile("griddepcontrol.wait;" ::: "memory");
}
