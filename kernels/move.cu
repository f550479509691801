// The kernels for broadcast, all_gather, all_to_all, gather and scatter, which differ only in their
// plans, and for copies between any layout and a contiguous one.
#include "dense.cuh"
#include "phases.cuh"
#include "ring.cuh"

using namespace elastic;

namespace {

__device__ __forceinline__ void move_ll(const GroupParams& group, const Launch& launch,
                                        const KernelCall& call, PeerHeaders& peer_headers,
                                        u32 position, bool is_alone) {
  const KernelPlan& plan = call.plan;
  run_ll(group, launch, call, peer_headers, position, [&](const Channel& channel, u64 own) {
    const auto word_from = [&](u32 rank) { return Word(call.output, plan.received[rank], plan); };
    u32 wanted = 0;
#pragma unroll 1
    for (u32 k = 0; k < plan.sources.count; ++k) {
      const u32 source = rank_at(plan.sources, k, group.size);
      if (!word_from(source).is_empty()) wanted |= 1 << source;
    }
    const u32 others = wanted & ~(1 << group.rank);
#pragma unroll 1
    for (u32 first = 0; first < group.size; first += kLinesInFlight) {
      u64 words[kLinesInFlight] = {};
      if (!receive(channel, group, shares_lines(group, plan), first, others >> first, words))
        return;
      if (is_alone && first + kLinesInFlight >= group.size) channel.admit_next_kernel();
#pragma unroll
      for (u32 k = 0; k < kLinesInFlight; ++k) {
        if (wanted >> (first + k) & 1)
          word_from(first + k).store(first + k == group.rank ? own : words[k]);
      }
    }
  });
}

// The FirstHop of Phases. Only a broadcast may have two hops: each other rank fetches a share from
// the root, and the rest collect it from there.
template <class MoverType>
class Fetcher {
 public:
  using Mover = MoverType;
  static constexpr bool kHasSecondHop = Mover::kIsBulk;

  __device__ Fetcher(const GroupParams& group, const KernelCall& call)
      : plan_(call.plan),
        rank_(group.rank),
        peer_(call.output, has_two_hops() ? Ranks{rank_, 1} : plan_.sources, group.size),
        own_(call.input) {}

  __device__ __forceinline__ void seek(u32 round, u32 cell_packs) {
    peer_.seek(plan_.received, round, cell_packs);
    if (is_own()) own_.seek(plan_.sent[rank_], round, cell_packs);
  }

  __device__ __forceinline__ void consume(const Round& round, bool direct, Pack* shared,
                                          Mover& mover) {
    if (is_own()) {
      peer_.piece.copy_from(own_, peer_.team, mover);
      own_.advance();
    } else if (has_two_hops() && !direct) {
      fetch_and_share(round.from(plan_.root), shared);
    } else {
      peer_.piece.copy_from(round.from(has_two_hops() ? plan_.root : peer_.rank), peer_.team,
                            mover);
    }
    peer_.piece.advance();
  }

 private:
  __device__ bool has_two_hops() const { return kHasSecondHop && plan_.hops == 2; }

  __device__ bool is_own() const {
    return Mover::kIsBulk && !has_two_hops() && peer_.rank == rank_;
  }

  // The share crosses the link once. The output is copied from the slot.
  __device__ __forceinline__ void fetch_and_share(const Pack* from, Pack* shared) const {
    const Piece& piece = peer_.piece;
    copy<InSlot, InSlot>({}, from, shared, piece.packs());
    __syncthreads();
    piece.copy_from(shared);
  }

  const KernelPlan& plan_;
  const u32 rank_;
  PeerPiece peer_;
  Piece own_;
};

}  // namespace

ELASTIC_KERNEL(elastic_comm_move_ll, const __grid_constant__ KernelCall call) {
  prefetch<4>(group, launch, call);
  run_kernel(group, launch, [&](PeerHeaders& peer_headers) {
    move_ll(group, launch, call, peer_headers, 0, true);
  });
}

ELASTIC_KERNEL(elastic_comm_move_dense, const __grid_constant__ DenseCall call) {
  run_dense(group, launch, call, [&](u32 index, const u64(&words)[kLinesInFlight]) {
#pragma unroll
    for (u32 rank = 0; rank < kLinesInFlight; ++rank) {
      if (call.sources >> rank & 1) call.output[rank * call.output_stride + index] = words[rank];
    }
  });
}

ELASTIC_KERNEL(elastic_comm_move_batch, const __grid_constant__ Batch batch) {
  run_kernel(group, launch, [&](PeerHeaders& peer_headers) {
    run_batch(batch, [&](const KernelCall& call, u32 at) {
      move_ll(group, launch, call, peer_headers, at, false);
    });
  });
}

ELASTIC_KERNEL(elastic_comm_move_phases, const __grid_constant__ KernelCall call,
               const __grid_constant__ ZeroCopyBuffers zero_copy) {
  run_phases(group, launch, call, zero_copy, Fetcher<ByLoads>(group, call));
}

ELASTIC_KERNEL(elastic_comm_move_bulk, const __grid_constant__ KernelCall call,
               const __grid_constant__ ZeroCopyBuffers zero_copy) {
  run_phases(group, launch, call, zero_copy, Fetcher<InBulk>(group, call));
}

// What a rank stages travels round the ring, and each rank takes its own cell out of it.
ELASTIC_KERNEL(elastic_comm_move_ring, const __grid_constant__ KernelCall call) {
  const KernelPlan& plan = call.plan;
  const u32 cell_packs = plan.staged.cell_packs;
  run_ring(group, launch, plan, [&](const Channel& channel, u32 round, u32 hop) {
    if (hop == 0) {
      PeerPiece peer(call.input, plan.targets, group.size);
      peer.seek(plan.sent, round, cell_packs);
      peer.piece.copy_to(channel.own_slot(peer.rank * plan.cell_stride), peer.team);
      return;
    }
    const u32 source = rank_before(group, hop);
    const Pack* const arrived = channel.slot_of(rank_before(group, 1));
    if (hop < plan.hops) {
      pass_on(arrived, channel.own_slot(), (group.size - 1) * plan.cell_stride + cell_packs);
    }
    if (contains(plan.sources, source, group.size)) {
      Piece(call.output, plan.received[source], round, cell_packs)
          .copy_from(arrived + group.rank * plan.cell_stride);
    }
  });
}

// Each block copies kThreads packs.
extern "C" __global__ void __launch_bounds__(kThreads)
    elastic_comm_move_pack(const __grid_constant__ Array array, Part part, Pack* packed) {
  Piece(array, part, 0, kThreads).copy_to(packed + blockIdx.x * kThreads);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    elastic_comm_move_unpack(const __grid_constant__ Array array, Part part, const Pack* packed) {
  Piece(array, part, 0, kThreads).copy_from(packed + blockIdx.x * kThreads);
}
