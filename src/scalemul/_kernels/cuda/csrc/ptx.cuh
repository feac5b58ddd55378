// Memory access and launch ordering, shared by every kernel.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(16) Bytes16 {
  u32 word[4];
};

template <bool FIRST, class A, class B>
struct Choice { using Type = B; };
template <class A, class B>
struct Choice<true, A, B> { using Type = A; };
template <bool FIRST, class A, class B>
using Either = typename Choice<FIRST, A, B>::Type;

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// For numbers under SMALL, in a fifth of the instructions that `/` takes.
constexpr u32 SMALL = 1 << 16;
DEVICE int small_quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// Unlike fminf and fmaxf, these pass a NaN on.
DEVICE float smaller_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float larger_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
DEVICE int lane_index() { return threadIdx.x % 32; }

// Rather than give an address a register, the compiler would work it out again in every loop turn.
DEVICE u32 worked_out_once(u32 value) { return __shfl_sync(~0u, value, lane_index()); }

template <class T>
DEVICE const T* worked_out_once(const T* address) {
  return (const T*)__shfl_sync(~0u, (u64)address, lane_index());
}

// Programmatic dependent launch: a kernel starts while the one before it still runs. That one may
// be writing any operand, so until wait_for_previous_kernel() we may prefetch to L2 and nothing
// else, unless we know that kernel, as a layer's second product does. Loads from global memory are
// volatile so that the compiler cannot lift them above the wait.
#if __CUDA_ARCH__ >= 900
constexpr bool STARTS_EARLY = true;
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
constexpr bool STARTS_EARLY = false;
DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}
#endif

// Drops what L1 holds, which may be older than what an earlier kernel wrote.
DEVICE void see_earlier_writes() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

constexpr int LINE_BYTES = 128;

DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE void prefetch_bytes(const void* address, u32 count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(count));
#endif
}

// An L2 policy. Data that is read once should leave first, and not push out what was prefetched.
// Other data gets a plain load's, not evict_normal, with which a shared weight loads far slower.
DEVICE u64 eviction_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

DEVICE Bytes16 load_past_l1(const void* address, u64 policy) {
  Bytes16 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address), "l"(policy));
  return v;
}

DEVICE Bytes16 load_bytes16(const void* address) {
  Bytes16 v;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address));
  return v;
}

DEVICE float load_float(const float* address) {
  float v;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(address));
  return v;
}

DEVICE int load_int(const int* address) {
  return __float_as_int(load_float((const float*)address));
}

DEVICE u16 load_u16(const u16* address) {
  u16 v;
  asm volatile("ld.global.u16 %0, [%1];" : "=h"(v) : "l"(address));
  return v;
}

// The bytes as a number.
template <int BYTES>
DEVICE u32 load_bytes(const u8* address) {
  u32 v;
  asm volatile("ld.global.u%2 %0, [%1];" : "=r"(v) : "l"(address), "n"(BYTES * 8));
  return v;
}

// Given an `if`, the compiler would branch around each store's address.
DEVICE void store_if(bool is_wanted, void* to, u32 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(to),
               "r"(v), "r"(u32{is_wanted}) : "memory");
}

// Shared memory is addressed by 32-bit offsets throughout.
template <int BYTES>
DEVICE u32 load_shared_bytes(u32 address) {
  u32 v;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(v) : "r"(address), "n"(BYTES * 8));
  return v;
}

DEVICE Bytes16 load_shared_bytes16(u32 address) {
  Bytes16 v;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(address));
  return v;
}

// These move four 8x8 fragments. Lane i addresses row i % 8 of fragment i / 8.
DEVICE void load_fragments(u32* v, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(address));
}

DEVICE void load_transposed(u32* v, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(address));
}

DEVICE u32 transposed(u32 fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// Copies COUNT words in the background, with no register.
template <int COUNT = 1>
DEVICE void copy_to_shared(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(COUNT * 4)
               : "memory");
}

// 16 bytes past L1, or zeros without reading.
DEVICE void copy_or_zero(u32 to, const void* from, bool is_inside) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
               "cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(to), "l"(from),
               "r"(u32{is_inside}) : "memory");
}

DEVICE void copy_or_zero(u32 to, const void* from, bool is_inside, u64 policy) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
               "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3; }" ::"r"(to),
               "l"(from), "r"(u32{is_inside}), "l"(policy) : "memory");
}

DEVICE void copy_word_or_zero(u32 to, const void* from, bool is_inside) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
               "cp.async.ca.shared.global [%0], [%1], 4, skip; }" ::"r"(to), "l"(from),
               "r"(u32{is_inside}) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void end_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// These keep a thread's own array in memory, where the compiler would give it registers.
DEVICE float4 load_local(const float4& from) {
  float4 v;
  asm volatile("ld.local.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(__cvta_generic_to_local(&from)) : "memory");
  return v;
}

DEVICE void store_local(float4& to, float4 v) {
  asm volatile("st.local.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_local(&to)), "f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

// (bits & mask) | set. Given two constants, the compiler would take two instructions.
DEVICE u32 and_or(u32 bits, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// Unlike __byte_perm, this honours bit 3 of a selector, which fills a byte with its source's sign.
DEVICE u32 permute_bytes(u32 bytes, u32 selectors, u32 more_bytes = 0) {
  u32 v;
  asm("prmt.b32 %0, %1, %3, %2;" : "=r"(v) : "r"(bytes), "r"(selectors), "r"(more_bytes));
  return v;
}

// One half in both. A paired multiplication that uses it does this for nothing.
DEVICE u32 repeat_half(u32 halves, int half) {
  if (half) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(halves));
  else asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(halves));
  return halves;
}
