// For your own kernels: the arrays of a window, puts, signals, a barrier and the abort check.
//
// Take an `elastic::Window` by value, and pass `window.handle` for it. When a method returns false,
// the generation has failed and the host knows why: return from the kernel. A rank, a channel or an
// offset that the window does not have fails the generation too. Blocks that wait for each other
// must all be running at once.
#pragma once

#include "faults.cuh"
#include "window_abi.cuh"

namespace elastic {

class Window {
 public:
  __device__ u32 rank() const { return handle_.rank; }

  __device__ u32 size() const { return handle_.size; }

  // That rank's array, to read and to write. It is null for a rank on another host.
  template <class T>
  __device__ T* array(u32 rank) const {
    if (rank >= size()) return nullptr;
    return reinterpret_cast<T*>(handle_.queue ? handle_.mapped[rank] : handle_.arrays[rank]);
  }

  // Copies `count` elements into any rank's array, from element `offset` on. The source may change
  // once it returns. Any thread may call it.
  template <class T>
  __device__ bool put(u32 rank, u64 offset, const T* source, u64 count) const {
    return fits<T>(rank, offset, count) &&
           put_bytes(rank, offset * sizeof(T), source, count * sizeof(T), OneThread());
  }

  // The same, for all threads of a block, which pass the same arguments and share the copy. It
  // begins and ends with a __syncthreads().
  template <class T>
  __device__ bool put_block(u32 rank, u64 offset, const T* source, u64 count) const {
    __syncthreads();
    return __syncthreads_and(
        fits<T>(rank, offset, count) &&
        put_bytes(rank, offset * sizeof(T), source, count * sizeof(T), WholeBlock()));
  }

  // Call it from one thread. Whoever takes the signal sees this thread's earlier writes and puts,
  // and those that a __syncthreads() has ordered before it. Each channel, from 0 to
  // kSignalChannels - 1, has its own count.
  __device__ void signal(u32 rank, u32 channel = 0) const {
    if (has_rank(rank) && has_channel(channel)) send(rank, channel);
  }

  // Takes one signal of that rank. Only one thread at a time may wait on each channel.
  __device__ bool wait_signal(u32 rank, u32 channel = 0) const {
    return has_rank(rank) && has_channel(channel) && take(rank, channel);
  }

  // Call it from all threads of a block. It waits for the block of each rank that names the same
  // channel, and afterwards sees what those wrote and put before.
  __device__ bool barrier(u32 channel) const {
    const WholeBlock block;
    __syncthreads();
    bool met = has_channel(channel);
    for (u32 rank = block.thread(); met && rank < size(); rank += block.threads()) {
      send(rank, kSignalChannels + channel);
    }
    for (u32 rank = block.thread(); met && rank < size(); rank += block.threads()) {
      met = take(rank, kSignalChannels + channel);
    }
    return __syncthreads_and(met);
  }

  // Whether the window's generation is over. It reads host memory, which takes 1 to 2 us.
  __device__ bool aborted() const {
    if (load_relaxed(&handle_.rank_state->failed)) return true;
    if (load_relaxed(&handle_.rank_state->first_epoch) != handle_.epoch) {
      return !fail(kStaleWindow, 0);
    }
    return load_relaxed(&handle_.status->revoked) && !fail(kRevoked, 0);
  }

 private:
  struct OneThread {
    __device__ u32 thread() const { return 0; }
    __device__ u32 threads() const { return 1; }
    __device__ void sync() const {}
    __device__ u64 from_first(u64 value) const { return value; }
  };

  struct WholeBlock {
    __device__ u32 thread() const {
      return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    }
    __device__ u32 threads() const { return blockDim.x * blockDim.y * blockDim.z; }
    __device__ void sync() const { __syncthreads(); }
    // A sync must come before the next call.
    __device__ u64 from_first(u64 value) const {
      __shared__ u64 shared;
      if (thread() == 0) shared = value;
      __syncthreads();
      return shared;
    }
  };

  __device__ bool fail(Fault fault, u32 rank) const {
    return report(*handle_.rank_state, *handle_.status, fault, handle_.call_number, rank);
  }

  __device__ bool has_rank(u32 rank) const { return rank < size() || fail(kWindowRank, rank); }

  __device__ bool has_channel(u32 channel) const {
    return channel < kSignalChannels || fail(kWindowChannel, channel);
  }

  template <class T>
  __device__ bool fits(u32 rank, u64 offset, u64 count) const {
    const u64 elements = handle_.bytes / sizeof(T);
    return has_rank(rank) &&
           ((offset <= elements && count <= elements - offset) || fail(kWindowBounds, rank));
  }

  // False once the generation has failed. At the timeout it fails, and blames `awaited()`.
  template <class Condition, class Awaited, class OnCheck>
  __device__ bool poll(Condition is_met, Awaited awaited, OnCheck on_check) const {
    i64 start = 0;
    for (u32 polls = 1; !is_met(); ++polls) {
      if (polls % kPollsBetweenChecks != 0) continue;
      if (start == 0) start = nanoseconds();
      if (aborted()) return false;
      on_check();
      if (nanoseconds() - start >= handle_.timeout_nanoseconds) {
        return fail(kWindowTimeout, awaited());
      }
    }
    return true;
  }

  __device__ void send(u32 rank, u32 channel) const {
    if (!handle_.queue) {
      add_release(handle_.signals[rank] + channel * size() + handle_.rank, 1);
    } else if (const u64 ticket = take_ticket()) {
      post(ticket, rank, channel, 0);
    }
  }

  __device__ bool take(u32 rank, u32 channel) const {
    const u32 index = channel * size() + rank, taken = load_relaxed(handle_.taken + index);
    const u32* arrived = handle_.arrived + index;
    const auto has_arrived = [=] { return load_relaxed(arrived) != taken; };
    // The host knows whether that rank has discarded its step, and so will never send the signal.
    const auto tell_host = [&] {
      store_relaxed(&handle_.status->awaited_call, kAwaitsSignal | rank);
    };
    if (!poll(
            has_arrived, [=] { return rank; }, tell_host))
      return false;
    // Pairs with the release of the sender, or of the engine.
    fence_acquire();
    store_relaxed(handle_.taken + index, taken + 1);
    return true;
  }

  // Waits until the ticket's request and slot are free. It is 0 after a failure.
  __device__ u64 take_ticket() const {
    if (load_relaxed(&handle_.rank_state->failed)) return 0;
    WindowTickets& tickets = *handle_.tickets;
    const WindowQueue& queue = *handle_.queue;
    const u64 ticket = atomicAdd(&tickets.taken, u64{1}) + 1;
    u64 finished = 0;
    const auto has_room = [&] {
      finished = load_acquire(&tickets.finished);
      // Thousands of threads may wait here, so only those that are next read host memory.
      if (ticket > finished + kWindowRequests && ticket <= finished + kWindowRequests + kPollers) {
        finished = load_acquire(&queue.finished);
        fence_system();
        atomicMax(&tickets.finished, finished);
      }
      return ticket <= finished + kWindowRequests;
    };
    const auto oldest = [&] {
      return load_relaxed(&queue.requests[(finished + 1) % kWindowRequests].rank);
    };
    return poll(has_room, oldest, [] {}) ? ticket : 0;
  }

  __device__ void post(u64 ticket, u32 rank, u64 offset, u32 bytes) const {
    WindowRequest& request = handle_.queue->requests[ticket % kWindowRequests];
    store_relaxed(&request.offset, offset);
    store_relaxed(&request.rank, rank);
    store_relaxed(&request.bytes, bytes);
    store_release(&request.ticket, ticket);
  }

  template <class Team>
  __device__ bool put_bytes(u32 rank, u64 offset, const void* source, u64 bytes, Team team) const {
    const u8* from = static_cast<const u8*>(source);
    if (u8* const target = array<u8>(rank)) {
      copy(target + offset, from, bytes, team);
      return true;
    }
    for (u64 done = 0; done < bytes; done += handle_.slot_bytes) {
      const u64 ticket = team.from_first(team.thread() == 0 ? take_ticket() : 0);
      if (ticket == 0) return false;
      const u32 piece = bytes - done < handle_.slot_bytes ? bytes - done : handle_.slot_bytes;
      copy(handle_.slots + ticket % kWindowRequests * handle_.slot_bytes, from + done, piece, team);
      team.sync();
      if (team.thread() == 0) post(ticket, rank, offset + done, piece);
    }
    return true;
  }

  template <class Team>
  __device__ static void copy(u8* to, const u8* from, u64 bytes, Team team) {
    // The caller has accessed these bytes as another type.
    asm volatile("" ::: "memory");
    const u64 addresses = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from);
    const u64 done = addresses % sizeof(Pack) == 0  ? copy_units<Pack>(to, from, bytes, team)
                     : addresses % sizeof(u32) == 0 ? copy_units<u32>(to, from, bytes, team)
                                                    : 0;
    copy_units<u8>(to + done, from + done, bytes - done, team);
    asm volatile("" ::: "memory");
  }

  // Returns the bytes that make whole units.
  template <class Unit, class Team>
  __device__ static u64 copy_units(u8* to, const u8* from, u64 bytes, Team team) {
    const u64 units = bytes / sizeof(Unit);
    Unit* target = reinterpret_cast<Unit*>(to);
    const Unit* source = reinterpret_cast<const Unit*>(from);
    const u64 step = team.threads();
    u64 unit = team.thread();
    for (; unit + (kLoadsInFlight - 1) * step < units; unit += kLoadsInFlight * step) {
      Unit loaded[kLoadsInFlight];
#pragma unroll
      for (u32 k = 0; k < kLoadsInFlight; ++k) loaded[k] = source[unit + k * step];
#pragma unroll
      for (u32 k = 0; k < kLoadsInFlight; ++k) target[unit + k * step] = loaded[k];
    }
    for (; unit < units; unit += step) target[unit] = source[unit];
    return units * sizeof(Unit);
  }

  static constexpr u32 kPollers = 4, kLoadsInFlight = 4;
  // With a rank, in place of a call's serial number. As in elastic_comm/cuda/device/window_abi.py.
  static constexpr u64 kAwaitsSignal = u64{1} << 63;

  WindowHandle handle_;
};

}  // namespace elastic
