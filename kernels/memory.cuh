// Loads, stores and fences with the ordering spelled out. All are at system scope, because the
// other side is another GPU, another process or the host.
//
// The kernels include no header of the toolkit, so NVRTC alone can compile them.
#pragma once

namespace elastic {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The unit in which data moves.
using Pack = ulonglong2;
[[maybe_unused]] constexpr u32 kPackBytes = sizeof(Pack);

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Keeps a value in registers. The compiler would otherwise recompute it at each use, and a short
// call spends as much time on instructions as on memory.
__device__ __forceinline__ u64 in_register(u64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

__device__ __forceinline__ u32 in_register(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T* in_register(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

__device__ __forceinline__ bool rarely(bool condition) { return __builtin_expect(condition, 0); }

template <class T>
__device__ __forceinline__ T load_relaxed(const T* from) {
  return *static_cast<const volatile T*>(from);
}

template <class T>
__device__ __forceinline__ void store_relaxed(T* to, T value) {
  *static_cast<volatile T*>(to) = value;
}

__device__ __forceinline__ Pack load_relaxed(const Pack* from) {
  Pack pack;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pack.x), "=l"(pack.y)
               : "l"(from)
               : "memory");
  return pack;
}

// These two move 16 bytes in one access, which a pair of 8-byte words does not guarantee.
__device__ __forceinline__ Pack load_whole(const void* from) {
  Pack pack;
  asm volatile("{ .reg .b128 t; ld.relaxed.sys.global.b128 t, [%2]; mov.b128 {%0, %1}, t; }"
               : "=l"(pack.x), "=l"(pack.y)
               : "l"(from)
               : "memory");
  return pack;
}

__device__ __forceinline__ void store_whole(void* to, Pack pack) {
  asm volatile("{ .reg .b128 t; mov.b128 t, {%1, %2}; st.relaxed.sys.global.b128 [%0], t; }"
               :
               : "l"(to), "l"(pack.x), "l"(pack.y)
               : "memory");
}

__device__ __forceinline__ u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ __forceinline__ void store_release(u64* to, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}

__device__ __forceinline__ void add_release(u32* to, u32 value) {
  asm volatile("red.release.sys.global.add.u32 [%0], %1;" : : "l"(to), "r"(value) : "memory");
}

__device__ __forceinline__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Keeps earlier loads before later accesses, without waiting for stores as a full fence does.
__device__ __forceinline__ void fence_acquire() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.sys;" ::: "memory");
#else
  fence_system();
#endif
}

// Device scope is enough between the blocks of one kernel.
__device__ __forceinline__ void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// From Hopper on, the host lets a kernel start while the previous one is still ending. This waits
// until the previous kernel's writes are visible, so it must come before any access to memory.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once all blocks have called this, the next kernel of the stream may take up multiprocessors.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Ends all work of the CUDA context, which then fails every call.
__device__ __forceinline__ void trap() { __trap(); }

// Bulk copies between global and shared memory, which the tensor memory accelerator (TMA) makes
// from Hopper on. One thread starts a copy of whole, aligned packs. Only the host knows whether the
// GPU has the shared memory for them, since an old NVRTC compiles for Hopper on any later GPU.
#if __CUDA_ARCH__ >= 900 && !defined(ELASTIC_WITHOUT_TMA)
#define ELASTIC_HAS_TMA

__device__ __forceinline__ u32 shared_address(const void* address) {
  return static_cast<u32>(__cvta_generic_to_shared(address));
}

// TMA is another proxy than loads and stores, and only this orders the two in global memory.
__device__ __forceinline__ void fence_bulk() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// `arrivals` counts the bytes of one batch of loads after another.
__device__ __forceinline__ void bulk_prepare(u64* arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(
                   shared_address(arrivals))
               : "memory");
}

__device__ __forceinline__ void bulk_expect(u64* arrivals, u32 packs) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(shared_address(arrivals)), "r"(packs * kPackBytes)
               : "memory");
}

__device__ __forceinline__ bool bulk_has_arrived(u64* arrivals, u32 batch) {
  u32 has_arrived;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; "
      "}"
      : "=r"(has_arrived)
      : "r"(shared_address(arrivals)), "r"(batch % 2)
      : "memory");
  return has_arrived;
}

// L2 evicts streaming data first.
__device__ __forceinline__ u64 cache_policy(bool is_streaming) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_streaming ? first : normal;
}

__device__ __forceinline__ void bulk_load(Pack* buffer, const Pack* from, u32 packs, u64* arrivals,
                                          bool is_streaming) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(buffer)), "l"(from), "r"(packs * kPackBytes),
        "r"(shared_address(arrivals)), "l"(cache_policy(is_streaming))
      : "memory");
}

__device__ __forceinline__ void bulk_store(Pack* to, const Pack* buffer, u32 packs,
                                           bool is_streaming) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
      "cp.async.bulk.commit_group;"
      :
      : "l"(to), "r"(shared_address(buffer)), "r"(packs * kPackBytes),
        "l"(cache_policy(is_streaming))
      : "memory");
}

// Waits until this thread's bulk stores have read their buffers.
__device__ __forceinline__ void bulk_await_buffers() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Waits until they have also been written.
__device__ __forceinline__ void bulk_await_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
#endif

__device__ __forceinline__ i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace elastic
