// Attention over e4m3 pages for a few rows, which are (token, query head) pairs of one request and KV head.
// Keys and values go from memory to the tensor cores through registers alone, as float16.
//
// A block's warps take tiles of 16 keys in turn, and merge at the end. The scores are queries times keys, and the
// result is the values' transpose times the weights', so each product leaves its result where the next wants it.

constexpr int SIZE = 128, ROWS = WIDTH * GROUP, KEY_BYTES = KV_HEADS * SIZE;
constexpr unsigned WARP = 0xffffffff;

__device__ inline float widened(unsigned short bits) {
  return BFLOAT16_QUERIES ? __uint_as_float(unsigned(bits) << 16) : from_float16(bits);
}

// Where a row starts, in the queries and in the result.
__device__ inline long long start_of(int row) {
  return (((long long)(blockIdx.y * WIDTH + row / GROUP) * KV_HEADS + blockIdx.x) * GROUP + row % GROUP) * SIZE;
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 16 / WARPS) kernel(
    const unsigned short* queries, const char* keys, const char* values, const int* table, const int* lengths,
    unsigned short* out, int blocks, float scale, float value_scale) {
  launch_dependents();
  wait_for_previous();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = lane / 4, quarter = lane % 4;
  table += (long long)blockIdx.y * blocks;
  const int length = lengths[blockIdx.y], seen = length - WIDTH + 1 + (row < ROWS ? row / GROUP : 0);
  int block = warp * 16 / BLOCK_SIZE < blocks ? table[warp * 16 / BLOCK_SIZE] : 0;

  Pair query[16] = {};  // A lane has the 16 channels from 16 * quarter on, in each half of the head.
  if (row < ROWS) {
#pragma unroll
    for (int part = 0; part < 4; part++) {
      auto given = *(const Words<4>*)(queries + start_of(row) + part / 2 * 64 + quarter * 16 + part % 2 * 8);
#pragma unroll
      for (int at = 0; at < 4; at++) query[part * 4 + at] = to_pair(widened(given.at[at]), widened(given.at[at] >> 16));
    }
  }

  // A finite start keeps a warp that sees no key free of NaN.
  float top = -1e30f, mass = 0, mixed[8][4] = {};
  for (int first = warp * 16; first < length; first += WARPS * 16) {
    const long long tile = ((long long)block * BLOCK_SIZE + first % BLOCK_SIZE) * KEY_BYTES + blockIdx.x * SIZE;
    unsigned key[2][8], value[4][4] = {};  // What lies past the length may be NaN, so those values stay zero.
#pragma unroll
    for (int at = 0; at < 4; at++)
      stream<4>(key[at / 2] + at % 2 * 4, keys + tile + (at / 2 * 8 + row) * KEY_BYTES + at % 2 * 64 + quarter * 16);
#pragma unroll
    for (int at = 0; at < 4; at++) {
      int place = at / 2 * 8 + quarter * 2 + at % 2;
      if (first + place < length) stream<4>(value[at], values + tile + place * KEY_BYTES + row * 16);
    }
    if (first + WARPS * 16 < length) block = table[(first + WARPS * 16) / BLOCK_SIZE];

    float products[2][4] = {}, scores[4], new_top = top;
#pragma unroll
    for (int at = 0; at < 16; at++) {
      unsigned word = key[at % 2][at / 2];
      mma(products[at % 2], {query[at / 2 * 2], 0, query[at / 2 * 2 + 1], 0}, from_e4m3(word), from_e4m3(word >> 16));
    }
#pragma unroll
    for (int at = 0; at < 4; at++) {
      bool visible = first + at / 2 * 8 + quarter * 2 + at % 2 < seen;
      scores[at] = visible ? products[at / 2][at % 2] * scale : __uint_as_float(0xff800000);
      new_top = fmaxf(new_top, scores[at]);
    }
    new_top = fmaxf(new_top, __shfl_sync(WARP, new_top, lane ^ 1));
    new_top = fmaxf(new_top, __shfl_sync(WARP, new_top, lane ^ 2));
    const float fade = exp2f(top - new_top);
    top = new_top, mass *= fade;
#pragma unroll
    for (int at = 0; at < 4; at++) mass += scores[at] = exp2f(scores[at] - top);

    // Of `mixed`, a lane has rows 2 * quarter and the next, and the 16 channels from 16 * row on.
    const float fades[2] = {__shfl_sync(WARP, fade, quarter * 8), __shfl_sync(WARP, fade, quarter * 8 + 4)};
#pragma unroll
    for (int at = 0; at < 8; at++) {
#pragma unroll
      for (int cell = 0; cell < 4; cell++) mixed[at][cell] *= fades[cell % 2];
      unsigned early = __byte_perm(value[0][at / 2], value[1][at / 2], at % 2 ? 0x7362 : 0x5140);
      unsigned late = __byte_perm(value[2][at / 2], value[3][at / 2], at % 2 ? 0x7362 : 0x5140);
      mma(mixed[at], {from_e4m3(early), from_e4m3(early >> 16), from_e4m3(late), from_e4m3(late >> 16)},
          to_pair(scores[0], scores[1]), to_pair(scores[2], scores[3]));
    }
  }
  mass += __shfl_sync(WARP, mass, lane ^ 1);
  mass += __shfl_sync(WARP, mass, lane ^ 2);

  __shared__ float parts[WARPS][ROWS][8][17], tops[WARPS][8], masses[WARPS][8];  // 17 keeps banks apart
  if (quarter == 0) tops[warp][row] = top, masses[warp][row] = mass;
#pragma unroll
  for (int at = 0; at < 32; at++)
    if (quarter * 2 + at % 2 < ROWS) parts[warp][quarter * 2 + at % 2][row][at / 2] = mixed[at / 4][at % 4];
  __syncthreads();
  for (int at = threadIdx.x; at < ROWS * SIZE; at += WARPS * 32) {
    const int own = at / SIZE, channel = at % SIZE;
    float highest = -1e30f, sum = 0, total = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++) highest = fmaxf(highest, tops[from][own]);
#pragma unroll
    for (int from = 0; from < WARPS; from++) {
      float weight = exp2f(tops[from][own] - highest);
      sum += weight * parts[from][own][channel / 16][channel % 16], total += weight * masses[from][own];
    }
    float result = sum * value_scale / fmaxf(total, 1e-30f);
    out[start_of(own) + channel] = BFLOAT16_QUERIES ? to_bfloat16(result) : to_pair(result, 0);
  }
}
