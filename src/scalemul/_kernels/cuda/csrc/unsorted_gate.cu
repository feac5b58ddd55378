// An expert layer's first product, for so few tokens that sorting them would cost more than it
// saves. The grid is (tiles of rows, slots), and y has a row for each slot.
#include "decode_block.cuh"
#include "slots.cuh"

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Product p, const __grid_constant__ Slots slots) {
  const int slot = blockIdx.y, token = slot / TOP_K;
  wait_for_previous_kernel();
  const int expert = slots.expert(p, token, slot % TOP_K);
  if (expert < 0) return;
  Product own = p.part(expert, slot, 1);
  own.stack.first_token = token;
  multiply_rows(own, blockIdx.x * ROWS);
}
