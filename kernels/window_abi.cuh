// The structures of a window. elastic_comm/cuda/device/window_abi.py mirrors them, and
// engine/relay/window_relay.h the queue.
#pragma once

#include "abi.cuh"

namespace elastic {

constexpr u32 kSignalChannels = 1024;
constexpr u32 kWindowRequests = 64;

// A put of the bytes in the request's slot, or without bytes a signal.
struct alignas(64) WindowRequest {
  u64 offset;  // In bytes. For a signal, its channel.
  u32 rank;
  u32 bytes;
  u64 ticket;  // From 1. It is written last.
};

// What kernels ask of the engine. It is in host memory.
struct WindowQueue {
  u64 finished;  // All requests up to this ticket have arrived. Only the engine writes it.
  WindowRequest requests[kWindowRequests];
};

// In device memory, since atomics on host memory need not work over PCIe.
struct WindowTickets {
  u64 taken;
  u64 finished;  // As last read from the queue.
};

struct WindowHandle {
  u32 rank;
  u32 size;
  u64 epoch;
  u64 call_number;  // The number of the call that made the window.
  i64 timeout_nanoseconds;
  RankState* rank_state;
  Status* status;
  u64 bytes;  // Of each rank's array.
  // This rank's counts of signals, by channel and then by sender. Barriers have a second set of
  // channels.
  u32* arrived;
  u32* taken;

  // For a window whose ranks all map each other's device memory.
  u8* arrays[kRanksMax];
  u32* signals[kRanksMax];  // Each rank's `arrived`.

  // For any other window.
  WindowQueue* queue;
  u8* slots;
  u64 slot_bytes;
  WindowTickets* tickets;
  u8* const* mapped;  // The arrays by rank, with null for those of other hosts.
};

}  // namespace elastic
