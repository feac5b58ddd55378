// Copies a prepared weight into the standard layout. A block takes 16 rows by BLOCK_BYTES.
//
// config.cuh gives the Operand, BLOCK_BYTES, and HAS_BYTE_SCALES: FP32 ones need no restoring.
#include "stored.cuh"
#include "config.cuh"

struct Restored {
  u8 *codes, *scales;
};

// A warp reads 64 bytes from each of 8 tiles, and writes 128 to each of 4 rows.
constexpr int STEP_BYTES = stored::THREADS, STEPS = BLOCK_BYTES / STEP_BYTES;
constexpr int BLOCK_SCALES = BLOCK_BYTES * Operand::PER_BYTE / Operand::BLOCK;  // of a row
constexpr int SCALE_STEPS = 16 * BLOCK_SCALES / stored::THREADS;

extern "C" __global__ void __launch_bounds__(stored::THREADS)
    KERNEL_NAME(const __grid_constant__ Operand w, const __grid_constant__ Restored to) {
  const u32 width = w.width(), across = ceil_div(width, BLOCK_BYTES);
  const u32 top = blockIdx.x / across * 16, nth = blockIdx.x % across;
  const u32 row = top + threadIdx.x / 8 % 16;
  const u32 left = nth * BLOCK_BYTES + (threadIdx.x / 128 * 8 + threadIdx.x % 8) * 16;
  const u32 blocks = w.k / Operand::BLOCK, block = nth * BLOCK_SCALES + threadIdx.x % BLOCK_SCALES;
  const auto scale_row = [&](int i) {
    return top + (i * stored::THREADS + threadIdx.x) / BLOCK_SCALES;
  };
  stored::begin_pass();

  // Every load comes before the first store, and repeats the last column rather than branch.
  Bytes16 lines[STEPS];
  u8 scales[SCALE_STEPS];
#pragma unroll
  for (int i = 0; i < STEPS; i++) lines[i] = w.line(row, min(left + i * STEP_BYTES, width - 16));
#pragma unroll
  for (int i = 0; i < SCALE_STEPS * HAS_BYTE_SCALES; i++)
    scales[i] = w.scale(scale_row(i), min(block, blocks - 1));
#pragma unroll
  for (int i = 0; i < STEPS; i++)
    if (const u32 at = left + i * STEP_BYTES; at < width)
      *(Bytes16*)(to.codes + u64{row} * width + at) = lines[i];
#pragma unroll
  for (int i = 0; i < SCALE_STEPS * HAS_BYTE_SCALES; i++)
    if (block < blocks) to.scales[u64{scale_row(i)} * blocks + block] = scales[i];
}
