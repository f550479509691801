// The collectives that only move bytes, and the copies between any layout and a contiguous one.
#include "pieces.cuh"

using namespace elastic;

// broadcast, all_gather, all_to_all, gather and scatter. They differ only in their plans.
extern "C" ELASTIC_COLLECTIVE(elastic_comm_move) {
  Lane lane(group, launch, plan);
  lane.run([&](u32 step) {
    if (step + 1 < plan.steps) stage(lane, group, plan, input, step);
    if (step >= 1) collect(lane, group, plan, output, step - 1, [&](u32) { return group.rank; });
  });
}

// Each block copies kThreads packs.
extern "C" __global__ void __launch_bounds__(kThreads)
    elastic_comm_pack(const __grid_constant__ Array array, Part part, Pack* packed) {
  Piece(array, part, 0, kThreads).copy_to(packed + blockIdx.x * kThreads, {threadIdx.x, kThreads});
}

extern "C" __global__ void __launch_bounds__(kThreads)
    elastic_comm_unpack(const __grid_constant__ Array array, Part part, const Pack* packed) {
  Piece(array, part, 0, kThreads)
      .copy_from(packed + blockIdx.x * kThreads, {threadIdx.x, kThreads});
}
