// Follows a call between hosts, whose outcome the engine decides and no kernel of its own.
#include "faults.cuh"

using namespace elastic;

// `verified` and kReleased are those of engine/proxy/counters.h.
extern "C" __global__ void elastic_comm_halt_check(const u64* verified, Status* status) {
  constexpr u64 kReleased = u64{1} << 62;
  if (load_acquire(verified) >= kReleased) halt_as_revoked(*status);
}
