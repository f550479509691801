// The kernels that every CPU of the architecture runs: SSE2 or NEON, and single elements.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "reduce/reduce_kernels.h"

namespace elastic::simd {
namespace {

#ifdef __aarch64__
struct Baseline : Portable<16> {
  static constexpr bool kConvertsHalves = true;

  ELASTIC_INLINE static float32x4_t load_halves(const std::byte* from) {
    return vcvt_f32_f16(load_unaligned<float16x4_t>(from));
  }
  ELASTIC_INLINE static void store_halves(std::byte* to, float32x4_t value) {
    store_unaligned(to, vcvt_f16_f32(value));
  }
};
#else
using Baseline = Portable<16>;
#endif

}  // namespace

constinit const KernelTable kScalar = make_table<Portable<0>>();
constinit const KernelTable kBaseline = make_table<Baseline>();

}  // namespace elastic::simd
