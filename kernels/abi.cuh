// What the host and the kernels share. elastic_comm/cuda/device/abi.py mirrors it.
#pragma once

#include "memory.cuh"

namespace elastic {

constexpr u32 kRanksMax = 16;
constexpr u32 kChannelsMax = 128;
[[maybe_unused]] constexpr u32 kThreads = 512;
constexpr u32 kSlotPacks = 16384;
constexpr u32 kLinesPerChannel = 1024;
[[maybe_unused]] constexpr u32 kLinesInFlight = 8;
[[maybe_unused]] constexpr u32 kRoundRanksMax = 8;
constexpr u32 kAxesMax = 8;
constexpr u32 kBatchMax = 16;
constexpr u32 kSignalChannels = 1024;
constexpr u32 kDurationsKept = 256;

// A word, and a tag that says which call it belongs to. The two travel in one access.
struct alignas(16) LLLine {
  u64 word;
  u64 tag;
};

// What a lane tells one peer at the start of a call.
struct CallHeader {
  LLLine digest;  // Of the call's number and signature.
  LLLine input;   // From Loans.
  LLLine output;
  LLLine phases;
};

// A lane's state lives in device memory, so that graphs replay.
struct alignas(128) ChannelState {
  u64 flag;     // The epoch in the high half, and in the low half a cyclic count of barriers.
  u64 calls;    // Begun in this epoch. It is read in one with the flag.
  u64 running;  // The serial number of the call under way, or 0.
};

struct RankState {
  ChannelState channels[kChannelsMax];
  i64 started;  // When the call under way did.
  u32 failed;   // Stays set for the rest of the epoch.
  u32 blocks_done;
  u32 first_epoch;  // Of the generation. Only the host writes it.
};

// A rank's device memory. Its peers map it read-only, so they can spoil nothing in it.
struct Scratch {
  RankState rank_state;
  // Each lane has two buffers of each kind.
  CallHeader headers[kChannelsMax * 2 * kRanksMax];
  LLLine lines[kChannelsMax * 2 * kLinesPerChannel];
  Pack slots[kChannelsMax * 2 * kSlotPacks];
};

enum Fault : u64 { kNone, kRevoked, kMismatch, kTimeout, kStaleGraph, kOverlap, kStaleWindow };

// In the host's memory, where the host reads and writes it without a CUDA call.
struct Status {
  u64 finished;      // The ticket of the last launch that has ended.
  u64 first_failed;  // The ticket of the first launch of this epoch that failed, or 0.
  u64 fault;         // The first of this epoch.
  u64 fault_call_number;
  u32 fault_rank;
  u32 awaited_rank;               // The last that kept a lane waiting for long,
  u64 awaited_call;               // and the serial number of that call.
  u64 revoked;                    // The only field that the host writes while kernels run.
  i64 durations[kDurationsKept];  // In nanoseconds, by ticket.
};

// A stream of the receiver stands still until `posted` or `released` has a bit that it waits for.
// Each is a word of its own, so that a late signal cannot undo a release.
struct alignas(8) StreamSemaphore {
  u32 posted;
  u32 released;
};

struct GroupParams {
  u32 rank;
  u32 size;
  u32 peers;  // A bit for each rank whose scratch is mapped, this one included.
  u32 epoch;  // A rank takes a new one for each generation.
  Scratch* own;
  Status* status;
  StreamSemaphore (
      *semaphores)[kRanksMax];  // By receiver and sender, in memory that the ranks' hosts share.
  Scratch* scratches[kRanksMax];
  u32 epochs[kRanksMax];
  u8 before[kRanksMax];  // The ranks of a ring by their distance upstream, from this one on.
};

[[maybe_unused]] constexpr u32 kAllPhases = ~0u;

struct Launch {
  u64 call_number;
  u64 serial;  // Names the call within this process.
  u64 ticket;  // Counts launches by the host. It is 0 in a graph.
  i64 timeout_nanoseconds;
  u32 first_phase;
  u32 end_phase;       // kAllPhases in the call's last launch.
  u32 semaphore_bits;  // What to write to the gates at the end, unless 0.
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
struct Tiling {
  u32 phases;
  u32 cell_packs;
};

struct KernelPlan {
  u64 digest;  // Of the signature.
  Ranks targets;
  Ranks sources;
  Tiling staged;
  Tiling direct;    // For when all ranks lend their arrays, so that no slot limits a piece.
  u32 cell_stride;  // From one rank's cell to the next. With 0, all read the same.
  u16 divisor;
  u16 is_paced;  // Whether ranks keep in step, so that L2 serves what several of them read.
  u16 channels;
  u16 hops;      // Steps from staging a piece until it has arrived.
  u16 pairwise;  // Whether only sender and receiver know a part's length.
  u16 is_long;
  Part sent[kRanksMax];
  Part received[kRanksMax];
};

struct Array {
  u8* base;
  u32 item_bytes;  // The widest access, up to 8 bytes, that is aligned for every element.
  u32 axes;        // 0 if contiguous. Otherwise the innermost comes first, and counts bytes.
  u64 shape[kAxesMax];
  i64 strides[kAxesMax];
};

struct KernelCall {
  Array input;
  Array output;
  KernelPlan plan;
};

// The commonest small call in few bytes, since a kernel pays for each line of parameters that it
// reads: an all_reduce of aligned, whole words among at most kLinesInFlight ranks.
struct DenseCall {
  const u64* input;
  u64* output;
  u64 digest;
  u32 words;
  u32 divisor;
};

// Likewise for an all_reduce of aligned, whole packs in one round, among at most kRoundRanksMax.
struct RoundCall {
  const Pack* input;
  Pack* output;
  u64 digest;
  u32 packs;
  u32 share_packs;  // From one rank's share to the next, or 0 for one-shot.
  u32 cell_packs;
  u32 divisor;
};

struct Batch {
  u64 count;
  KernelCall calls[kBatchMax];
};

// Counters of a one-sided window, by channel and by the rank at the other end.
struct Signals {
  u32 arrived[2 * kSignalChannels][kRanksMax];  // Peers add to these. Barriers have the upper half.
  u32 taken[2 * kSignalChannels][kRanksMax];
};

struct WindowHandle {
  u32 rank;
  u32 size;
  u64 epoch;
  u64 call_number;  // Of the call that made the window.
  i64 timeout_nanoseconds;
  RankState* rank_state;
  Status* status;
  u8* arrays[kRanksMax];
  Signals* signals[kRanksMax];
};

[[maybe_unused]] constexpr u64 kNothingToStage = 1;

// For arrays in symmetric memory: where each peer finds its part, in that peer's address space.
// A rank that lends nothing has zeros here, and stages.
struct ZeroCopyBuffers {
  u64 input[kRanksMax];
  u64 output[kRanksMax];
};

}  // namespace elastic
