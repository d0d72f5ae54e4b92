// A product with few tokens. Codes go from memory to the tensor cores through registers alone.
//
// A block takes TALL tiles of 16 rows, of which half are gate and half up if GATED, and TILES tiles of 8 tokens. Its
// warps take the steps in turn, and add up their sums at the end. With CHOICES experts a token, a block's tokens are
// pairs of a token and one expert: those in its row of `order`, or with no `order` the pair of the block's number.
// The experts' FIRST product reads a row for each token, and their second one for each pair.

enum { PLAIN, SILU, GELU_TANH, RELU2 };  // the values of FUNCTION. PLAIN is SiLU on a gate, and else nothing.

constexpr int TOKENS = TILES * 8, ROWS = TALL * 16, WIDTH = GATED ? ROWS / 2 : ROWS, THREADS = WARPS * 32;
constexpr int RESULTS = (TOKENS * WIDTH + THREADS - 1) / THREADS;  // of a thread

struct Stage {
  Codes codes[TALL][2];
  Words<SCALE_WORDS> scales[TALL];
};

struct Sums { float products[TALL][TILES][4], squares[TILES][4]; };

// How far a block's row is from its first, in the matrix.
__device__ inline int spread(int row) { return row / WIDTH * PADDED + row % WIDTH; }

__device__ inline void fetch(Stage& to, const Matrix& from, long long first, int step, int lane) {
#pragma unroll
  for (int tile = 0; tile < TALL; tile++) {
    long long row = first + spread(tile * 16) + lane / 4;
    fetch(to.codes[tile][0], from, row, step, lane % 4);
    fetch(to.codes[tile][1], from, row + 8, step, lane % 4);
    to.scales[tile] = scales_of(from, row, step);
  }
}

// bfloat16 values, to the three bits that e4m3 has after the point: adding a large enough number drops the others.
__device__ inline Pair rounded(Pair x) {
  Pair power = x & 0x7f80 * BOTH;
  return fma_pair(power, 0xc1c0 * BOTH, fma_pair(power, 0x41c0 * BOTH, x));
}

__device__ inline Pairs pairs_at(const unsigned short* row, int channel) {
  return is_stored(channel) ? *(const Pairs*)(row + channel) : Pairs{};
}

// Where a lane's tokens and the norm's gain start, and its share of one step of them.
struct Inputs {
  const unsigned short *rows[TILES], *gain;
  Pairs values[TILES][16 / AT_ONCE], gains[16 / AT_ONCE];
};

__device__ inline void fetch(Inputs& to, int step, int run, int lane) {
  int channel = step * STEP + channel_of(run * AT_ONCE, lane % 4);
  if constexpr (NORMED) to.gains[run] = pairs_at(to.gain, channel);
#pragma unroll
  for (int some = 0; some < TILES; some++) to.values[some][run] = pairs_at(to.rows[some], channel);
}

__device__ inline void fetch(Inputs& to, int step, int lane) {
#pragma unroll
  for (int run = 0; run < 16 / AT_ONCE; run++) fetch(to, step, run, lane);
}

// If EARLY, `inputs` hold this step already, and each run is replaced by the next step's as soon as it has been used.
__device__ inline void take_step(Sums& sums, const Stage& stage, Inputs& inputs, int step, int lane) {
  constexpr int GROUP_PAIRS = 16 / (GROUPS ? GROUPS : 1);
  if constexpr (!EARLY) fetch(inputs, step, lane);
#pragma unroll
  for (int first = 0; first < 16; first += GROUP_PAIRS) {
    float parts[TALL][TILES][4] = {}, totals[TILES][4] = {};
#pragma unroll
    for (int pair = first; pair < first + GROUP_PAIRS; pair += 2) {
      Pair weights[TALL][4];
#pragma unroll
      for (int at = 0; at < 4 * TALL; at++)
        weights[at / 4][at % 4] = decode(stage.codes[at / 4][at % 2], pair + at % 4 / 2);
#pragma unroll
      for (int some = 0; some < TILES; some++) {
        const unsigned* given = inputs.values[some][pair / AT_ONCE].at + pair % AT_ONCE;
        Pair low = given[0], high = given[1];
        if constexpr (NORMED) {
          mma(sums.squares[some], {low, 0, high, 0}, low, high);  // Its diagonal has each token's sum of squares.
          low = times(low, inputs.gains[pair / AT_ONCE].at[pair % AT_ONCE]);
          high = times(high, inputs.gains[pair / AT_ONCE].at[pair % AT_ONCE + 1]);
        }
        if constexpr (ROUNDS) low = rounded(low), high = rounded(high);
        if constexpr (OFFSETS) mma(totals[some], {ONES, ONES, ONES, ONES}, low, high);
#pragma unroll
        for (int tile = 0; tile < TALL; tile++)
          mma(GROUPS ? parts[tile][some] : sums.products[tile][some], weights[tile], low, high);
      }
      if (EARLY && (pair + 2) % AT_ONCE == 0 && step + WARPS < STEPS) fetch(inputs, step + WARPS, pair / AT_ONCE, lane);
    }
    if constexpr (GROUPS) {
#pragma unroll
      for (int at = 0; at < 4 * TALL * TILES; at++) {
        int tile = at / (4 * TILES), some = at / 4 % TILES, cell = at % 4;
        const unsigned* words = stage.scales[tile].at + first / GROUP_PAIRS * (1 + OFFSETS);
        sums.products[tile][some][cell] += parts[tile][some][cell] * half_of(words[0], cell / 2);
        if constexpr (OFFSETS) sums.products[tile][some][cell] += totals[some][cell] * half_of(words[1], cell / 2);
      }
    }
  }
}

// Here and in the clamps, a NaN stays one.
__device__ inline float activated(float x, float slope) {
  if constexpr (FUNCTION == RELU2) return x < 0 ? 0 : x * x;
  if constexpr (FUNCTION == GELU_TANH) return x / (1 + __expf(-1.5957691216f * (x + 0.044715f * x * x * x)));
  if constexpr (FUNCTION == SILU) return x / (1 + __expf(-slope * x));
  return GATED ? x / (1 + __expf(-x)) : x;
}

// Reads past the processor's own cache, which may be stale until `wait_for_previous`.
__device__ inline int settled(const volatile int* at) { return *at; }

// The row of `y` that a block's token has, or -1.
__device__ inline int row_of(int token, const int* order, int tokens) {
  int at = blockIdx.x * TOKENS + token;
  if constexpr (CHOICES) return order ? order[at] : token ? -1 : blockIdx.x;
  return at < tokens ? at : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) kernel(
    const char* codes, const char* highs, const Words<SCALE_WORDS>* scales, const float* factors,
    const unsigned short* x, const unsigned short* gain, const unsigned short* bias, const unsigned short* residual,
    const int* chosen, const int* order, unsigned short* y, int tokens, float eps,
    float slope, float limit, float shift) {
  const Matrix matrix = {codes, highs, scales, factors};
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = threadIdx.x % WIDTH;
  long long first = blockIdx.y * WIDTH;
  int lead = blockIdx.x * TOKENS;
  if constexpr (CHOICES) {
    // The second product starts only once the first has waited for the choice, so it may read that at once.
    if constexpr (FIRST) wait_for_previous(), launch_dependents();
    if ((lead = order ? settled(order + blockIdx.x * TOKENS) : blockIdx.x) < 0) return;
    const long long expert = settled(chosen + lead);
    first += expert * (1 + GATED) * PADDED;
    if (bias) bias += expert * (1 + GATED) * OUTPUTS;
  }
  Stage ring[AHEAD];
#pragma unroll
  for (int at = 0; at < AHEAD; at++)
    if (warp + at * WARPS < STEPS) fetch(ring[at], matrix, first, warp + at * WARPS, lane);
  const float factor = factors[first + column], up_factor = GATED ? factors[first + PADDED + column] : 0;
  if constexpr (!FIRST) {  // Weights never change, so their first loads need not wait for the kernel before.
    launch_dependents();
    wait_for_previous();
  }

  Inputs inputs;
  inputs.gain = gain;
#pragma unroll
  for (int some = 0; some < TILES; some++) {
    int row = row_of(some * 8 + lane / 4, order, tokens);
    inputs.rows[some] = x + (long long)((row < 0 ? lead : row) / (FIRST ? CHOICES : 1)) * INPUTS;
  }
  if (EARLY && warp < STEPS) fetch(inputs, warp, lane);
  const int output = blockIdx.y * WIDTH + column;
  int targets[RESULTS];
  unsigned short carried[RESULTS] = {};
#pragma unroll
  for (int at = 0; at < RESULTS; at++) {
    int token = (at * THREADS + threadIdx.x) / WIDTH;
    targets[at] = token < TOKENS && output < OUTPUTS ? row_of(token, order, tokens) : -1;
    if (residual && targets[at] >= 0) carried[at] = residual[(long long)targets[at] * OUTPUTS + output];
  }

  Sums sums = {};
#pragma unroll 1
  for (int start = warp; start < STEPS; start += AHEAD * WARPS) {
#pragma unroll
    for (int at = 0; at < AHEAD; at++) {
      int step = start + at * WARPS;
      if (step >= STEPS) break;
      take_step(sums, ring[at], inputs, step, lane);
      if (step + AHEAD * WARPS < STEPS) fetch(ring[at], matrix, first, step + AHEAD * WARPS, lane);
    }
  }

  __shared__ float parts[WARPS][TOKENS][ROWS + 4];  // the rows, the sum of squares, and padding that keeps banks apart
#pragma unroll
  for (int at = 0; at < 4 * TALL * TILES; at++) {
    int tile = at / (4 * TILES), some = at / 4 % TILES, cell = at % 4, token = lane % 4 * 2 + cell % 2;
    parts[warp][some * 8 + token][tile * 16 + cell / 2 * 8 + lane / 4] = sums.products[tile][some][cell];
    if (NORMED && tile == 0 && cell < 2 && token == lane / 4)
      parts[warp][some * 8 + token][ROWS] = sums.squares[some][cell];
  }
  __syncthreads();
#pragma unroll
  for (int at = 0; at < RESULTS; at++) {
    if (targets[at] < 0) continue;
    float value = 0, up = 0, squares = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++) {
      const float* part = parts[from][(at * THREADS + threadIdx.x) / WIDTH];
      value += part[column];
      if constexpr (GATED) up += part[WIDTH + column];
      if constexpr (NORMED) squares += part[ROWS];
    }
    float norm = NORMED ? rsqrtf(squares / INPUTS + eps) : 1;
    value = value * factor * norm + (bias ? to_float(bias[output]) : 0);
    if constexpr (GATED) up = up * up_factor * norm + (bias ? to_float(bias[OUTPUTS + output]) : 0);
    if constexpr (GATED && FUNCTION != PLAIN) {
      value = value > limit ? limit : value;
      up = (up > limit ? limit : up < -limit ? -limit : up) + shift;
    }
    value = GATED ? activated(value, slope) * up : activated(value, slope);
    y[(long long)targets[at] * OUTPUTS + output] = to_pair(value + to_float(carried[at]), 0);
  }
}
