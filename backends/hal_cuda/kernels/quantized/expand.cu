// `count` rows of a weight in 16 bits: those at `index`, or with none those from `first` on.
// A warp takes one step of 8 rows.

extern "C" __global__ void __launch_bounds__(WARPS * 32) kernel(
    const char* codes, const char* highs, const Words<SCALE_WORDS>* scales, const float* factors,
    const long long* index, unsigned short* out, int first, int count) {
  launch_dependents();
  wait_for_previous();
  const Matrix matrix = {codes, highs, scales, factors};
  const int quarter = threadIdx.x % 4, step = blockIdx.y * WARPS + threadIdx.x / 32;
  const int target = blockIdx.x * 8 + threadIdx.x % 32 / 4;
  if (target >= count || step >= STEPS) return;
  const int wanted = index ? index[target] : first + target;
  const long long row = (long long)(wanted / OUTPUTS) * PADDED + wanted % OUTPUTS;

  Codes own;
  fetch(own, matrix, row, step, quarter);
  const Words<SCALE_WORDS> words = scales_of(matrix, row, step);
  const float factor = factors[row];
#pragma unroll
  for (int run = 0; run < 16; run += AT_ONCE) {
    const unsigned* group = words.at + run * GROUPS / 16 * (1 + OFFSETS);
    float scale = GROUPS ? half_of(group[0], row & 8) * factor : factor;
    float offset = OFFSETS ? half_of(group[OFFSETS], row & 8) * factor : 0;
    Pairs result;
#pragma unroll
    for (int at = 0; at < AT_ONCE; at++) {
      Pair values = decode(own, run + at);
      result.at[at] = to_pair(to_float(values) * scale + offset, to_float(values >> 16) * scale + offset);
    }
    int channel = step * STEP + channel_of(run, quarter);
    if (is_stored(channel)) *(Pairs*)(out + (long long)target * INPUTS + channel) = result;
  }
}
