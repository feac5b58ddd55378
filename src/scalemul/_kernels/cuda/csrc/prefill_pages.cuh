// The warpgroup that loads from a paged cache for the prefill kernel, by cp.async.
//
// Each warp takes a quarter of a tile's rows, and each of its lanes finds one of those. FP8 codes
// land a step early in a buffer of their own, from which each thread widens what it copied.
#pragma once
#include "paged_cache.cuh"
#include "prefill_memory.cuh"

constexpr int SLABS = DIM / 64, LOADERS_BARRIER = 1 + GROUPS;

// Stands for a key in a page that does not exist. Bytes of 0xFF are NaN in every format.
struct alignas(16) NanRow {
  u32 words[DIM / 2] = {};
  DEVICE constexpr NanRow() {
    for (u32& word : words) word = ~0u;
  }
};
__device__ const NanRow NAN_ROW;

// How the threads share the 16-byte pieces of COUNT rows, whose elements have so many BYTES.
template <int COUNT, int BYTES>
struct Pieces {
  static constexpr int WARP_ROWS = COUNT / 4, ROW_LANES = 4 * BYTES;
  static constexpr int PASS_ROWS = 32 / ROW_LANES, PASSES = WARP_ROWS / PASS_ROWS;
  static_assert(WARP_ROWS <= 32 && WARP_ROWS % 8 == 0);

  static DEVICE int first_row() { return threadIdx.x / 32 % 4 * WARP_ROWS; }
  static DEVICE int row_to_find() { return first_row() + lane_index() % WARP_ROWS; }

  // In a 16-bit tile, from the row of a thread's first piece to that of another.
  static DEVICE constexpr int bytes_ahead(int pass, int slab) {
    return (slab * COUNT + pass * PASS_ROWS) * 128;
  }

  // Where this thread's piece goes in a 16-bit tile. One of codes fills its neighbour too.
  static DEVICE u32 in_tile(int pass, int slab) {
    const u32 row = lane_index() / ROW_LANES, piece = lane_index() % ROW_LANES * 2 / BYTES;
    const u32 own = (first_row() + row) * 128 + (piece ^ row) * 16;
    return (own ^ pass * PASS_ROWS % 8 * 16) + bytes_ahead(pass, slab);
  }

  static DEVICE u32 among_codes(int pass, int slab) {
    return ((pass * SLABS + slab) * LOADERS + threadIdx.x % LOADERS) * 16;
  }

  // `found` is the address of the row that this lane was to find. If unwanted, it comes as zeros.
  static DEVICE void copy(u32 to, const u8* found, bool is_wanted) {
    const u32 wanted = __ballot_sync(~0u, is_wanted) >> lane_index() / ROW_LANES;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int finder = pass * PASS_ROWS + lane_index() / ROW_LANES;
      const u8* from = (const u8*)__shfl_sync(~0u, (u64)found, finder);
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++)
        copy_or_zero(to + (BYTES == 1 ? among_codes(pass, slab) : in_tile(pass, slab)),
                     from + (slab * ROW_LANES + lane_index() % ROW_LANES) * 16,
                     wanted >> pass * PASS_ROWS & 1);
    }
  }
};

using QueryPieces = Pieces<ROWS, 2>;
using KeyPieces = Pieces<KEYS, IS_FP8 ? 1 : 2>;

// Two of a word's codes, in the queries' type. BF16 is the top of FP32, and holds each exactly.
DEVICE u32 as_floats(u32 codes, int first) {
  if constexpr (is_fp16<Float>()) return widened(codes, first);
  const float2 pair = Fp16::unpack(widened(codes, first));
  return permute_bytes(__float_as_uint(pair.x), 0x7632, __float_as_uint(pair.y));
}

// The pieces of a tile of codes that this thread copied.
struct OwnCodes {
  Bytes16 pieces[KeyPieces::PASSES][SLABS];

  DEVICE explicit OwnCodes(u32 codes) {
#pragma unroll
    for (int i = 0; i < KeyPieces::PASSES * SLABS; i++) {
      const int pass = i / SLABS, slab = i % SLABS;
      pieces[pass][slab] = load_shared_bytes16(codes + KeyPieces::among_codes(pass, slab));
    }
  }

  DEVICE void widen_into(u32 tile) const {
#pragma unroll
    for (int i = 0; i < KeyPieces::PASSES * SLABS * 2; i++) {
      const int pass = i / 2 / SLABS, slab = i / 2 % SLABS, half = i % 2;
      const auto pair = [&](int j) {
        return __uint_as_float(as_floats(pieces[pass][slab].word[2 * half + j / 2], j % 2 * 2));
      };
      const u32 first = tile + (KeyPieces::in_tile(0, 0) ^ half * 16);
      store_shared16(first + KeyPieces::bytes_ahead(pass, slab),
                     make_float4(pair(0), pair(1), pair(2), pair(3)));
    }
  }
};

struct PagedLoader {
  const Addresses& at;
  const Sizes& sizes;
  Memory memory;
  const int* table;
  int first_key, length, steps, kv_head;
  Place next[2];  // of this lane's key, and of its value, in the step that each copies next

  DEVICE void begin(const Tile& tile, const Sequence& sequence) {
    table = at.table + sequence.index * sizes.table_row;
    first_key = tile.first_key + KeyPieces::row_to_find();
    length = tile.length, steps = tile.steps;
    kv_head = tile.head / FOLD;
    next[0] = next[1] = find(0);
    if constexpr (IS_FP8) fetch_codes<false>(0), fetch_codes<true>(0);
  }

  DEVICE Place find(int step) const {
    return Place::of(sizes, table, PAGE_SIZE, first_key + step * KEYS, length);
  }

  DEVICE void load_queries(const Tile& tile, const Sequence&) {
    const int row = QueryPieces::row_to_find();
    const u8* found = at.q + tile.token_of(row) * sizes.q.token + tile.head_of(row) * sizes.q.head;
    QueryPieces::copy(memory.q.data(), found, row < tile.rows);
    barrier::arrive_after_copies(memory.q.full());
    memory.q.turn++;
  }

  DEVICE void load_keys(int step) { load_step<false>(memory.k, step); }
  DEVICE void load_values(int step) { load_step<true>(memory.v, step); }

  template <bool IS_VALUES>
  DEVICE void load_step(Buffers<STAGES, KEY_BYTES>& to, int step) {
    if constexpr (IS_FP8) {
      // Keys and values alternate, but a tile begins with two of keys and ends with two of values.
      const bool is_latest = IS_VALUES ? step && step + 1 == steps : step == 1;
      is_latest ? wait_for_batches<0>() : wait_for_batches<1>();
      const OwnCodes own(codes<IS_VALUES>());
      to.wait_until_empty();
      own.widen_into(to.data());
      tma::publish_shared();
      barrier::arrive(to.full());
      to.turn++;
      fetch_codes<IS_VALUES>(step + 1);
    } else {
      to.wait_until_empty();
      copy_step<IS_VALUES>(to.data(), step);
      barrier::arrive_after_copies(to.full());
      to.turn++;
    }
  }

  template <bool IS_VALUES>
  DEVICE u32 codes() const {
    return memory.at(Memory::CODES_AT + IS_VALUES * CODE_BYTES);
  }

  template <bool IS_VALUES>
  DEVICE void fetch_codes(int step) {
    if (step < steps) {
      if (!IS_VALUES && lane_index() < KeyPieces::WARP_ROWS) copy_scales();
      copy_step<IS_VALUES>(codes<IS_VALUES>(), step);
    }
    end_batch_of_copies();
  }

  template <bool IS_VALUES>
  DEVICE void copy_step(u32 to, int step) {
    const Place place = next[IS_VALUES];
    const u8* found = (IS_VALUES ? at.v : at.k) + offset_of(place, IS_VALUES ? sizes.v : sizes.k);
    next[IS_VALUES] = find(step + 1);
    KeyPieces::copy(to, place.exists(sizes) ? found : (const u8*)&NAN_ROW, place.is_wanted());
  }

  // In the order that gives a multiplier's lane four of its columns in one load.
  DEVICE void copy_scales() const {
    const int key = KeyPieces::row_to_find();
    const int order = key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
    const u32 to = memory.scales() + order * 4;
    const bool exists = next[0].exists(sizes);
    copy_word_or_zero(to, at.k_scales + offset_of(next[0], sizes.k_scales), exists);
    copy_word_or_zero(to + KEYS * 4, at.v_scales + offset_of(next[0], sizes.v_scales), exists);
  }

  DEVICE i64 offset_of(Place place, const Strides& strides) const {
    const u32 page = place.page, slot = place.slot, head = kv_head;  // signs would cost more
    return page * strides.page + slot * strides.token + head * strides.head;
  }

  DEVICE int from_first_thread(int number) const {
    const u32 place = memory.at(Memory::NUMBER_AT);
    if (threadIdx.x % LOADERS == 0) store_shared4(place, __int_as_float(number));
    sync_threads(LOADERS_BARRIER, LOADERS);
    number = load_shared4(place);
    sync_threads(LOADERS_BARRIER, LOADERS);
    return number;
  }
};
