// What the host and the kernels share. elastic_comm/cuda/abi.py mirrors it.
#pragma once

#include "memory.cuh"

namespace elastic {

constexpr u32 kRanksMax = 16;
constexpr u32 kLanesMax = 128;
constexpr u32 kThreads = 1024;
constexpr u32 kSlotPacks = 16384;
constexpr u32 kAxesMax = 8;

// The epoch in the high half, and in the low half a cyclic count of the barriers reached.
struct alignas(128) Flag {
  u64 value;
};

// A call's number and signature.
struct alignas(16) Header {
  u64 call_number;
  u64 elements;
  u32 kind;  // Collective, type and reduction.
  u32 root;
  u32 counts_digest;
  u32 barrier;  // The first of the call, so that an old header never passes for a new one.
};

struct Control {
  Flag flags[kLanesMax];
  Header headers[2];
  u64 running;         // The serial number of the call under way, or 0.
  u32 failed;          // Stays set for the rest of the epoch.
  u32 blocks_done[2];  // Of a launch by the host, and of one replayed from a graph.
};

// A rank's device memory. Its peers map it read-only, so they can spoil nothing in it.
struct Window {
  Control control;
  Pack slots[kLanesMax][2][kSlotPacks];
};

enum Fault : u64 { kNone, kRevoked, kMismatch, kTimeout, kStaleGraph, kOverlap };

// In the host's memory, where the host reads and writes it without a CUDA call.
struct Status {
  u64 finished;      // The ticket of the last launch that has ended.
  u64 first_failed;  // The ticket of the first launch of this epoch that failed, or 0.
  u64 fault;         // The first of this epoch.
  u64 fault_call_number;
  u32 fault_rank;
  u32 awaited_rank;  // The last that kept a lane waiting for long,
  u64 awaited_call;  // and the serial number of that call.
  u32 revoked;       // The only field that the host writes while kernels run.
};

// A stream of the receiver stands still until `opened` or `released` has a bit that it waits for.
// Each has a byte of its own, so that a late signal cannot undo a release.
struct alignas(4) Gate {
  u8 opened;
  u8 unused[2];
  u8 released;
};

struct Group {
  Window* windows[kRanksMax];
  u32 epochs[kRanksMax];  // A rank takes a new epoch for each generation.
  Status* status;
  Gate (*gates)[kRanksMax];  // By receiver and sender, in memory that the ranks' hosts share.
  u32 rank;
  u32 size;
};

struct Launch {
  u64 call_number;
  u64 serial;  // Names the call within this process.
  u64 ticket;  // Counts launches by the host. It is 0 in a graph.
  i64 timeout_nanoseconds;
  u32 first_step;
  u32 end_step;
  u32 gate_bits;  // What to write to the gates at the end, unless 0.
};

// A range of an array's bytes, counted as if it were contiguous.
struct Part {
  u64 offset;
  u64 bytes;
};

// `count` ranks from `first` on, going round.
struct Ranks {
  u32 first;
  u32 count;
};

// Parts move piece by piece. A piece fills one cell of a lane's slot.
struct Plan {
  Header header;
  Part sent[kRanksMax];
  Part received[kRanksMax];
  Ranks targets;
  Ranks sources;
  u32 steps;
  u32 cell_packs;
  u32 cell_stride;  // From one rank's cell to the next. With 0, all read the same.
  u32 divisor;
};

struct Array {
  u8* base;
  u32 item_bytes;  // The widest access, up to 8 bytes, that is aligned for every element.
  u32 axes;        // 0 if contiguous. Otherwise the innermost comes first, and counts bytes.
  u64 shape[kAxesMax];
  i64 strides[kAxesMax];
};

}  // namespace elastic
