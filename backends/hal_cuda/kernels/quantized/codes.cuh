// Reading the layout of `layout.py`. Four lanes share a row's step of 128 channels, and each has 16 pairs of them.

enum { INTEGER, E4M3, E2M1 };  // the values of FAMILY

constexpr int STEP = 128, STEPS = (INPUTS + STEP - 1) / STEP;
constexpr int SCALE_WORDS = GROUPS ? GROUPS * (1 + OFFSETS) : 1;
constexpr Pair BOTH = 0x10001, ONES = (BFLOAT16 ? 0x3f80 : 0x3c00) * BOTH, SIGNS = 0x8000 * BOTH;

struct Matrix {
  const char *codes, *highs;
  const Words<SCALE_WORDS>* scales;
  const float* factors;
};

// One lane's codes of one row and step.
struct Codes { unsigned words[BITS == 8 ? 8 : 4], highs[2]; };

__device__ inline void fetch(Codes& to, const Matrix& from, long long row, int step, int quarter) {
  if constexpr (BITS == 8) {
    const char* at = from.codes + (row * STEPS + step) * STEP + quarter * 16;
    stream<4>(to.words, at);
    stream<4>(to.words + 4, at + 64);
  } else {
    long long lane = (((row >> 4) * STEPS + step) * 16 + (row & 15)) * 4 + quarter;
    stream<4>(to.words, from.codes + lane * 16);
    if constexpr (BITS == 6) stream<2>(to.highs, from.highs + lane * 8);
  }
}

// For each group, a word of scales and then any word of offsets. Each has rows r and r + 8 of a tile of 16.
__device__ inline Words<SCALE_WORDS> scales_of(const Matrix& from, long long row, int step) {
  if constexpr (GROUPS) return from.scales[((row >> 4) * STEPS + step) * 8 + (row & 7)];
  return {};
}

__device__ inline float half_of(unsigned word, int upper) { return from_float16(upper ? word >> 16 : word); }

__device__ inline float to_float(unsigned short bits) {
  return BFLOAT16 ? __uint_as_float(unsigned(bits) << 16) : from_float16(bits);
}

// The first channel, within its step, of a lane's pair.
__device__ inline int channel_of(int pair, int quarter) {
  return (pair / (RUN / 2) * 4 + quarter) * RUN + pair % (RUN / 2) * 2;
}

__device__ inline Pair times(Pair a, Pair b) { return fma_pair(a, b, SIGNS); }

// The values of two codes, exactly.
__device__ inline Pair decode(const Codes& codes, int pair) {
  // A float whose last bit is worth one. An integer in its low bits is added to it.
  constexpr Pair BASE = (BFLOAT16 ? 0x4300 : 0x6400) * BOTH;
  if constexpr (BITS == 8) {
    unsigned both = spread_bytes(codes.words[pair / 2], pair % 2);
    if constexpr (FAMILY == INTEGER)
      return fma_pair(and_or(both, 0x7f * BOTH, BASE), ONES, and_or(both, 0x80 * BOTH, BASE | SIGNS));
    // A small float's bits, at the low end of a wider one's exponent, are its value over a power of two.
    if constexpr (BFLOAT16) return times(both << 4 & 0x87f0 * BOTH, 0x7b80 * BOTH);
    return times(both << 7 & 0xbf80 * BOTH, 0x5c00 * BOTH);
  } else if constexpr (FAMILY == E2M1) {
    constexpr int LAST = BFLOAT16 ? 6 : 9;  // where a magnitude's last bit must go
    constexpr Pair MAGNITUDES = (7 << LAST) * BOTH;
    const unsigned word = codes.words[pair / 4];
    const int up = LAST - (0x9036 >> pair % 4 * 4 & 15), sign_up = 0x1230 >> pair % 4 * 4 & 15;  // see `_e2m1_words`
    const unsigned moved = up < 0 ? word >> -up : word << up;
    Pair small = up == sign_up ? moved & (MAGNITUDES | SIGNS) : and_or(moved, MAGNITUDES, word << sign_up & SIGNS);
    return times(small, (BFLOAT16 ? 0x7e80 : 0x7400) * BOTH);
  } else {
    Pair raised = and_or(codes.words[pair / 4] >> pair % 4 * 4, 0xf * BOTH, BASE);
    if constexpr (BITS == 6) raised = and_or(codes.highs[pair / 8] >> pair % 8 * 2 << 4, 0x30 * BOTH, raised);
    return fma_pair(raised, ONES, BASE | SIGNS | (1 << (BITS - 1)) * BOTH);
  }
}

// Pairs come and go in runs of at most 16 bytes.
constexpr int AT_ONCE = RUN == 4 ? 2 : 4;
typedef Words<AT_ONCE> Pairs;

__device__ inline bool is_stored(int channel) { return INPUTS % STEP == 0 || channel < INPUTS; }
