// Stands in for ptx.cuh and for the GPU, so that g++ can build the CUDA C++ kernels. Each thread is a fibre.

#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf

typedef unsigned Pair;
template <int COUNT> struct alignas(COUNT % 4 == 0 ? 16 : COUNT % 2 == 0 ? 8 : 4) Words { unsigned at[COUNT]; };
static struct { unsigned x, y; } threadIdx, blockIdx;

static ucontext_t scheduler, fibres[WARPS * 32];
static enum { RUNNING, AT_BARRIER, ENDED } states[WARPS * 32];

inline void next_thread() { swapcontext(&fibres[threadIdx.x], &scheduler); }
inline void __syncthreads() { states[threadIdx.x] = AT_BARRIER, next_thread(); }
inline void launch_dependents() {}
inline void wait_for_previous() {}
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline unsigned and_or(unsigned a, unsigned mask, unsigned b) { return (a & mask) | b; }

template <typename To, typename From> To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline float from_float16(unsigned short bits) { return same_bits<_Float16>(bits); }

inline float part_of(Pair pair, int upper) {
  unsigned bits = upper ? pair >> 16 : pair & 0xffff;
  return BFLOAT16 ? __uint_as_float(bits << 16) : from_float16(bits);
}

inline unsigned short to_bfloat16(float value) {
  unsigned bits = same_bits<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned narrow(float value) { return BFLOAT16 ? to_bfloat16(value) : same_bits<unsigned short>(_Float16(value)); }
inline Pair to_pair(float first, float second) { return narrow(first) | narrow(second) << 16; }

inline Pair from_e4m3(unsigned short both) {
  auto one = [](unsigned code) { return (code & 127) == 127 ? NAN : 256 * from_float16((code & 128) << 8 | (code & 127) << 7); };
  return to_pair(one(both), one(both >> 8));
}

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned order) {
  unsigned result = 0;
  for (int at = 0; at < 4; at++) result |= ((a | (size_t)b << 32) >> 8 * (order >> 4 * at & 7) & 255) << 8 * at;
  return result;
}

inline Pair fma_pair(Pair a, Pair b, Pair c) {
  auto one = [&](int upper) { return std::fma(part_of(a, upper), part_of(b, upper), part_of(c, upper)); };
  return to_pair(one(0), one(1));
}

inline unsigned spread_bytes(unsigned word, int upper) {
  auto wide = [&](int at) { return unsigned((signed char)(word >> 8 * (2 * upper + at))) & 0xffff; };
  return wide(0) | wide(1) << 16;
}

template <int COUNT> void stream(unsigned* to, const void* from) {
  if ((size_t)from % (4 * COUNT)) abort();
  memcpy(to, from, 4 * COUNT);
}

// Lanes post their operands and let the others do so. Two places alternate, since a lane may then run ahead by one.
inline void mma(float (&d)[4], const Pair (&a)[4], Pair b0, Pair b1) {
  static struct { float a[16][16], b[8][16]; } posted[WARPS][2];
  static int calls[WARPS * 32];
  auto& own = posted[threadIdx.x / 32][calls[threadIdx.x]++ % 2];
  int r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  for (int at = 0; at < 8; at++) own.a[r + at / 2 % 2 * 8][c + at / 4 * 8 + at % 2] = part_of(a[at / 2], at % 2);
  for (int at = 0; at < 4; at++) own.b[r][c + at / 2 * 8 + at % 2] = part_of(at < 2 ? b0 : b1, at % 2);
  next_thread();
  for (int at = 0; at < 4; at++)
    for (int k = 0; k < 16; k++) d[at] += own.a[r + at / 2 * 8][k] * own.b[c + at % 2][k];
}

inline float __shfl_sync(unsigned, float value, int lane) {
  static float posted[2][WARPS * 32];
  static int calls[WARPS * 32];
  float* own = posted[calls[threadIdx.x]++ % 2];
  own[threadIdx.x] = value;
  next_thread();
  return own[threadIdx.x / 32 * 32 + lane];
}

static std::function<void()> body;

inline void run_block() {
  static char stacks[WARPS * 32][1 << 15];
  for (int at = 0; at < WARPS * 32; at++) {
    getcontext(&fibres[at]);
    fibres[at].uc_stack = {stacks[at], 0, sizeof stacks[at]}, fibres[at].uc_link = &scheduler, states[at] = RUNNING;
    makecontext(&fibres[at], [] { body(), states[threadIdx.x] = ENDED; }, 0);
  }
  for (bool busy = true; busy;) {
    busy = false;
    for (threadIdx.x = 0; threadIdx.x < WARPS * 32; threadIdx.x++)
      if (states[threadIdx.x] == RUNNING) busy = true, swapcontext(&scheduler, &fibres[threadIdx.x]);
    if (busy) continue;
    for (auto& state : states)
      if (state == AT_BARRIER) state = RUNNING, busy = true;
  }
}

template <typename... Types, size_t... AT> void call(void (*kernel)(Types...), void** given, std::index_sequence<AT...>) {
  kernel(*(Types*)given[AT]...);
}

template <typename... Types> void run_grid(void (*kernel)(Types...), unsigned columns, unsigned rows, void** given) {
  body = [=] { call(kernel, given, std::index_sequence_for<Types...>()); };
  for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++) run_block();
}
