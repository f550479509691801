// The LL (low-latency) protocol, for small messages. Each word travels with a tag that shows when
// it has arrived, so a call needs no barrier and no fence. A thread handles one word of each part.
#pragma once

#include "channel.cuh"
#include "pieces.cuh"

namespace elastic {

constexpr u32 kWordBytes = sizeof(u64);

// This thread's word of a part, which may be short or empty.
class Word {
 public:
  __device__ Word(const Array& array, Part part, const KernelPlan& plan) : array_(array) {
    const u32 words = plan.staged.cell_packs, bytes = static_cast<u32>(part.bytes);
    const u32 start = min((blockIdx.x * words + threadIdx.x) * kWordBytes, bytes);
    offset_ = part.offset + start;
    bytes_ = threadIdx.x < words ? min(bytes - start, kWordBytes) : 0;
  }

  __device__ bool is_empty() const { return bytes_ == 0; }

  __device__ __forceinline__ u64 load() const {
    return is_dense() ? *address() : load_items(array_, offset_, bytes_).x;
  }

  __device__ __forceinline__ void store(u64 word) const {
    if (is_dense()) {
      *address() = word;
    } else {
      store_items(array_, offset_, bytes_, Pack{word, 0});
    }
  }

 private:
  __device__ u64* address() const { return reinterpret_cast<u64*>(array_.base + offset_); }

  __device__ bool is_dense() const {
    return bytes_ == kWordBytes && array_.axes == 0 &&
           reinterpret_cast<u64>(address()) % kWordBytes == 0;
  }

  const Array& array_;
  u64 offset_;
  u32 bytes_;
};

// Reads this thread's word from rank `first` + k, for each bit k of `wanted`. The same wait
// receives the headers.
__device__ __forceinline__ bool receive(const Channel& channel, const GroupParams& group,
                                        bool is_shared, u32 first, u32 wanted,
                                        u64 (&words)[kLinesInFlight]) {
  const u32 index = channel.line_index();
  // The addresses are computed while the data travels.
  const LLLine* const header = in_register(&channel.header().digest);
  const LLLine* from[kLinesInFlight];
  u64 tags[kLinesInFlight];
  Pack lines[kLinesInFlight];
#pragma unroll
  for (u32 k = 0; k < kLinesInFlight; ++k) {
    const Inbox* const inbox =
        is_shared ? &group.stagings[first + k]->shared : group.inboxes[first + k];
    from[k] = in_register(inbox->lines + index);
    tags[k] = in_register(channel.tag_of(group.epochs[first + k]));
    lines[k] = {0, wanted >> k & 1 ? 0 : tags[k]};
  }
  const bool has_all = channel.wait_for([&] {
    const Pack digest = load_whole(header);
#pragma unroll
    for (u32 k = 0; k < kLinesInFlight; ++k) {
      if (tag_in(lines[k]) != tags[k]) lines[k] = load_whole(from[k]);
    }
    u32 missing = kNobody;
#pragma unroll
    for (u32 k = 0; k < kLinesInFlight; ++k) {
      if (tag_in(lines[k]) != tags[k]) missing = first + k;
    }
    return min(missing, channel.missing_header(digest));
  });
#pragma unroll
  for (u32 k = 0; k < kLinesInFlight; ++k) words[k] = lines[k].x;
  return has_all;
}

__device__ __forceinline__ bool shares_lines(const GroupParams& group, const KernelPlan& plan) {
  return group.shares_lines && plan.cell_stride == 0;
}

// Sends the targets their words. `consume(channel, own)` then receives, given the word of this
// rank's own part.
template <class Consume>
__device__ __forceinline__ void run_ll(const GroupParams& group, const Launch& launch,
                                       const KernelCall& call, PeerHeaders& peer_headers,
                                       u32 position, Consume consume) {
  const KernelPlan& plan = call.plan;
  Channel channel(group, launch, CallInfo{plan.digest}, peer_headers, position);
  // This is loaded first, so that it arrives while the channel enters the call.
  const Word own_word(call.input, plan.sent[group.rank], plan);
  const u64 own = call.input.base ? own_word.load() : 0;
  if (!channel.enter([] {})) return;
  const u32 index = channel.line_index();
  if (shares_lines(group, plan)) {
    LLLine& line = group.stagings[group.rank]->shared.lines[index];
    if (plan.targets.count && !own_word.is_empty()) channel.send(line, own);
  } else {
#pragma unroll 1
    for (u32 k = 0; k < plan.targets.count; ++k) {
      const u32 target = rank_at(plan.targets, k, group.size);
      const Word word(call.input, plan.sent[target], plan);
      if (word.is_empty()) continue;
      LLLine& line = group.outboxes[target]->lines[index];
      channel.send(line, plan.cell_stride ? word.load() : own);
    }
  }
  channel.send_header();
  consume(channel, own);
  channel.leave();
}

// The calls of a batch run one after the other, just as if each had its own launch. A block takes
// part in the calls that use its channel.
template <class Run>
__device__ __forceinline__ void run_batch(const Batch& batch, Run run) {
#pragma unroll 1
  for (u32 position = 0; position < batch.count; ++position) {
    const KernelCall& call = batch.calls[position];
    if (blockIdx.x < call.plan.channels) run(call, position);
    __syncthreads();
  }
}

}  // namespace elastic
