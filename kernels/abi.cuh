// The structures that the host shares with the kernels. elastic_comm/cuda/device/abi.py mirrors
// them.
#pragma once

#include "memory.cuh"

namespace elastic {

constexpr u32 kRanksMax = 16;
constexpr u32 kChannelsMax = 128;
constexpr u32 kThreads = 512;
constexpr u32 kSlotPacks = 16384;
constexpr u32 kLLChannelsMax = 120;  // So that an inbox fits in 2 MiB.
[[maybe_unused]] constexpr u32 kLinesInFlight = 8;
[[maybe_unused]] constexpr u32 kRoundRanksMax = 8;
[[maybe_unused]] constexpr u32 kBulkPacks = 768;  // Each warp's shared memory in a bulk kernel.
constexpr u32 kAxesMax = 8;
constexpr u32 kBatchMax = 16;
constexpr u32 kDurationsKept = 256;

// The unit of the LL protocol: a word of data, and a tag that says which call it belongs to. One
// access moves both, but CUDA does not promise that it stays whole between GPUs on PCIe. So the tag
// is combined with the word, and a new tag beside an old word does not match.
struct alignas(16) LLLine {
  u64 word;
  u64 tag_xor_word;
};

// What a channel tells one peer at the start of a call.
struct CallHeader {
  LLLine digest;  // A digest of the call's number and signature.
  LLLine input;   // This and `output` come from ZeroCopyBuffers.
  LLLine output;
  LLLine phases;
};

// A channel's state is in device memory, so that a graph's replay advances it too.
struct alignas(128) ChannelState {
  u64 flag;     // The epoch in the high half, and a cyclic count of barriers in the low half.
  u64 calls;    // How many calls began in this epoch. One load reads it with the flag.
  u64 running;  // The serial number of the running call, or 0.
};

struct RankState {
  ChannelState channels[kChannelsMax];
  i64 started;  // When the running call started.
  u32 failed;   // Stays set for the rest of the epoch.
  u32 blocks_done;
  u32 first_epoch;  // The generation's first epoch. Only the host writes it.
};

// How far one channel of an inbox's sender has come.
struct alignas(128) Progress {
  u64 flag;         // As in ChannelState.
  u64 ended;        // The tag of the last call that it has ended.
  u32 first_epoch;  // Of the sender's generation. Its host writes it, and clears the rest.
};

// All that a rank polls of one peer. It is in the rank's own memory, and only that peer may write
// it. So a peer that has been removed can spoil nothing that anybody still reads.
struct Inbox {
  Progress progress[kChannelsMax];
  // Each channel has two buffers of each kind.
  CallHeader headers[kChannelsMax * 2];
  LLLine lines[kLLChannelsMax * 2 * kThreads];
};

// What a rank writes for its peers to read. They map it read-only, so they cannot corrupt it.
struct Staging {
  Inbox shared;  // Its header to itself, and the LL lines that it writes once for all readers.
  Pack slots[kChannelsMax * 2 * kSlotPacks];
};

// A rank's device memory. Without peer access, its staging and inboxes are in pinned host memory.
struct Scratch {
  RankState rank_state;
  Staging staging;
};

enum Fault : u64 {
  kNone,
  kRevoked,
  kMismatch,
  kTimeout,
  kStaleGraph,
  kOverlap,
  kStaleWindow,
  kWindowTimeout,
  kWindowRank,
  kWindowChannel,
  kWindowBounds,
};

// This is in host memory, so the host reads and writes it without a CUDA call.
struct Status {
  u64 finished;      // The ticket of the last launch that has ended.
  u64 first_failed;  // The ticket of the first launch of this epoch that failed, or 0.
  u64 fault;         // The first fault of this epoch.
  u64 fault_call_number;
  u32 fault_rank;
  u32 awaited_rank;               // The last rank that kept a channel waiting for long.
  u64 awaited_call;               // The serial number of the call that waited.
  u64 revoked;                    // The only field that the host writes while kernels run.
  u64 halts;                      // If set, a failure ends the CUDA context. See halt_if_asked().
  u64 has_halted;                 // Set just before that.
  i64 durations[kDurationsKept];  // In nanoseconds, by ticket.
};

// A stream of the receiver waits until `posted` or `released` has one of the bits that it expects.
// They are separate words, so that a late post cannot undo a release.
struct alignas(8) StreamSemaphore {
  u32 posted;
  u32 released;
};

struct GroupParams {
  u32 rank;
  u32 size;
  u32 peers;  // A bit for each rank to which there is a link, this one included.
  u32 epoch;  // A rank takes a new epoch for each generation.
  Scratch* own;
  Status* status;
  // By receiver and sender, in memory that the ranks' hosts share.
  StreamSemaphore (*semaphores)[kRanksMax];
  u8 before[kRanksMax];  // The ranks of a ring by their distance upstream, starting with this one.
  // Set if the ranks share an L2. An LL line that is the same for all its readers is then written
  // only once.
  u32 shares_lines;
  u32 epochs[kRanksMax];
  Staging* stagings[kRanksMax];
  const Inbox* inboxes[kRanksMax];
  Inbox* outboxes[kRanksMax];  // Each peer's inbox for this rank.
};

[[maybe_unused]] constexpr u32 kAllPhases = ~0u;

struct Launch {
  u64 call_number;
  u64 serial;  // Identifies the call within this process.
  u64 ticket;  // Counts the host's launches. It is 0 in a graph.
  i64 timeout_nanoseconds;
  u32 first_phase;
  u32 end_phase;       // kAllPhases in the call's last launch.
  u32 semaphore_bits;  // What to write to the stream semaphores at the end, unless it is 0.
};

// A range of an array's bytes, counted as if it were contiguous.
struct Part {
  u64 offset;
  u64 bytes;
};

// `count` ranks from `first` on, wrapping around.
struct Ranks {
  u32 first;
  u32 count;
};

// Parts move piece by piece. A piece fills one cell of a channel's slot.
struct Tiling {
  u32 phases;
  u32 cell_packs;
};

struct KernelPlan {
  u64 digest;  // A digest of the signature.
  Ranks targets;
  Ranks sources;
  Tiling staged;
  Tiling direct;    // Used if all ranks are zero-copy, so that no slot limits a piece.
  u32 cell_stride;  // From one rank's cell to the next. With 0, all ranks read the same cell.
  u16 divisor;
  u16 is_paced;  // Whether ranks advance together, so that L2 serves what several of them read.
  u16 channels;
  u16 hops;      // The phases from staging a piece until it has arrived.
  u16 pairwise;  // Whether only sender and receiver know a part's length.
  u16 is_long;
  u16 root;
  Part sent[kRanksMax];
  Part received[kRanksMax];
};

struct Array {
  u8* base;
  u32 item_bytes;  // The widest access, up to 8 bytes, that is aligned for every element.
  u32 axes;        // 0 if contiguous. Otherwise the innermost axis comes first, and counts bytes.
  u64 shape[kAxesMax];
  i64 strides[kAxesMax];
};

struct KernelCall {
  Array input;
  Array output;
  KernelPlan plan;
};

// A compact form of the commonest small calls, since a kernel pays for each cache line of
// parameters that it reads. Their parts are equal, aligned, whole words, among at most
// kLinesInFlight ranks.
struct DenseCall {
  const u64* input;
  u64* output;
  u64 digest;
  u32 words;  // Of a part.
  u32 divisor;
  u32 input_stride;  // From one rank's part to the next, or 0 if there is only one.
  u32 output_stride;
  u32 targets;  // These two have a bit for each rank.
  u32 sources;
};

// A compact form of an all_reduce of aligned, whole packs that takes one round, among at most
// kRoundRanksMax ranks.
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

[[maybe_unused]] constexpr u64 kNothingToStage = 1;

// For arrays in symmetric memory: where each peer finds its part, in that peer's address space. A
// rank that stages its input has zeros here.
struct ZeroCopyBuffers {
  u64 input[kRanksMax];
  u64 output[kRanksMax];
};

}  // namespace elastic
