// The protocol for small messages. Each word travels with a tag that shows when it has arrived, so
// a call needs no barrier and no fence. A thread handles one word of each part.
#pragma once

#include "lane.cuh"
#include "pieces.cuh"

namespace elastic {

constexpr u32 kWordBytes = sizeof(u64);

// This thread's word of a part, which may be short or empty.
class Word {
 public:
  __device__ Word(const Array& array, Part part, const Plan& plan) : array_(array) {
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

// Reads this thread's word of a cell from rank `first` + k, for each bit k of `wanted`. The hellos
// are heard in the same wait, so that one round trip serves both.
__device__ __forceinline__ bool receive(const Lane& lane, const Group& group, u32 cell, u32 first,
                                        u32 wanted, u64 (&words)[kPacketsInFlight]) {
  const u32 index = lane.packet_index(cell);
  // Worked out while the packets travel. The own hello stands in for those that are not wanted,
  // so that a poll has no branches.
  const Packet* const hello = kept(&lane.hello().digest);
  const Packet* from[kPacketsInFlight];
  u64 tags[kPacketsInFlight];
#pragma unroll
  for (u32 k = 0; k < kPacketsInFlight; ++k) {
    const bool is_wanted = wanted >> k & 1;
    from[k] =
        kept(is_wanted ? group.scratches[first + k]->packets + index : &lane.own_hello().digest);
    tags[k] = kept(lane.tag_of(is_wanted ? group.epochs[first + k] : group.epoch));
  }
  return lane.wait_for([&] {
    const Pack digest = load_whole(hello);
    Pack packets[kPacketsInFlight];
#pragma unroll
    for (u32 k = 0; k < kPacketsInFlight; ++k) packets[k] = load_whole(from[k]);
    u32 missing = kNobody;
#pragma unroll
    for (u32 k = 0; k < kPacketsInFlight; ++k) {
      words[k] = packets[k].x;
      if (packets[k].y != tags[k]) missing = first + k;
    }
    return min(missing, lane.missing_hello(digest));
  });
}

// Sends the targets their words. `take(lane, own)` then receives, given the word of this rank's own
// part.
template <class Take>
__device__ __forceinline__ void run_packets(const Group& group, const Launch& launch,
                                            const Call& call, Heard& heard, u32 position,
                                            Take take) {
  const Plan& plan = call.plan;
  Lane lane(group, launch, Terms{plan.digest}, heard, position);
  // Asked for first, so that it arrives while the lane enters.
  const u64 own = Word(call.input, plan.sent[group.rank], plan).load();
  if (!lane.enter()) return;
#pragma unroll 1
  for (u32 k = 0; k < plan.targets.count; ++k) {
    const u32 target = rank_at(plan.targets, k, group.size);
    const Word word(call.input, plan.sent[target], plan);
    if (word.is_empty()) continue;
    Packet& packet = group.own->packets[lane.packet_index(target * plan.cell_stride)];
    lane.send(packet, target == group.rank ? own : word.load());
  }
  lane.say_hello();
  take(lane, own);
  lane.leave();
}

// Calls of a batch run one after the other, just as if each had a launch of its own. A block takes
// part in those that have its lane.
template <class Run>
__device__ __forceinline__ void run_batch(const Batch& batch, Run run) {
#pragma unroll 1
  for (u32 position = 0; position < batch.count; ++position) {
    const Call& call = batch.calls[position];
    if (blockIdx.x < call.plan.lanes) run(call, position);
    __syncthreads();
  }
}

}  // namespace elastic
