// Chooses the kernels for this CPU, and runs them in the default floating-point mode.
#include "reduce/reduce.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

#include "reduce/reduce_table.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace elastic {
namespace {

struct InstructionSet {
  const char* name;
  const simd::KernelTable* table;
  bool (*available)();
};

#ifdef __x86_64__

bool has_avx2() {
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;  // Older Clangs' __builtin_cpu_supports does not know F16C.
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

bool has_avx512() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

constexpr uint64_t kUnusualFloatModes = 0xe040;  // MXCSR: flush to zero, rounding, denormals are 0.
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }

#elif defined(__aarch64__)

constexpr uint64_t kUnusualFloatModes = 0x5c00000;  // FPCR: other fp16, flush to zero, rounding.
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

#else
#error "elastic-comm supports x86-64 and aarch64"
#endif

// Best first.
constexpr InstructionSet kInstructionSets[] = {
#ifdef __x86_64__
    {"avx512", &simd::kAvx512, has_avx512},
    {"avx2", &simd::kAvx2, has_avx2},
#endif
    {"baseline", &simd::kBaseline, [] { return true; }},
};

const InstructionSet* best_instruction_set() {
  const InstructionSet* set = kInstructionSets;
  while (!set->available()) ++set;
  return set;
}

std::atomic<const InstructionSet*> current_set{best_instruction_set()};

// torch.set_flush_denormal, or loading a library built with -ffast-math, changes a thread's mode.
// A rank that reduced in such a mode would get other bits than its peers.
class DefaultFloatMode {
 public:
  explicit DefaultFloatMode(bool needed) : callers_(needed ? float_mode() : 0) {
    if (callers_ & kUnusualFloatModes) set_float_mode(callers_ & ~kUnusualFloatModes);
  }
  ~DefaultFloatMode() {
    if (callers_ & kUnusualFloatModes) set_float_mode(callers_);
  }

 private:
  const uint64_t callers_;
};

void run(const simd::Operands& operands, DType dtype, Reduction reduction) {
  const DefaultFloatMode mode(dtype >= DType::kFloat16);
  const auto kernel_in = [&](const simd::KernelTable& table) {
    return table.kernels[static_cast<size_t>(dtype)][static_cast<size_t>(reduction)];
  };
  const simd::KernelTable& vectors = *current_set.load(std::memory_order_relaxed)->table;
  const bool fills_vector = operands.elements * item_bytes(dtype) >= vectors.vector_bytes;
  const size_t done = fills_vector ? kernel_in(vectors)(operands, 0) : 0;
  if (done < operands.elements) kernel_in(simd::kScalar)(operands, done);
}

float rounded_up(uint64_t weight) { return static_cast<float>(std::bit_ceil(weight)); }

}  // namespace

void reduce(std::byte* target, std::span<const std::byte* const> sources, size_t elements,
            DType dtype, Reduction reduction, uint32_t divisor) {
  const size_t bytes = elements * item_bytes(dtype);
  if (sources.size() == 1 && divisor == 1) {
    if (bytes != 0 && target != sources[0]) std::memcpy(target, sources[0], bytes);
    return;
  }
  run({target, sources.data(), sources.size(), elements, divisor}, dtype,
      reduction == Reduction::kAvg ? Reduction::kSum : reduction);
}

void average(std::byte* target, std::span<const std::byte* const> sources,
             std::span<const uint32_t> weights, size_t elements, DType dtype, bool is_final) {
  const uint64_t total = std::reduce(weights.begin(), weights.end(), uint64_t{0});
  // A sum of bf16 could overflow even fp32. Scaling it down loses nothing, since fp32 has 16 more
  // bits below the lowest of a bf16.
  const float scale = 0.5f / rounded_up(total);
  thread_local std::vector<float> factors;
  factors.clear();
  for (const uint32_t weight : weights) factors.push_back(rounded_up(weight) * scale);
  const float denominator = (is_final ? static_cast<float>(total) : rounded_up(total)) * scale;
  const bool has_partials = total > weights.size();
  run({target, sources.data(), sources.size(), elements, 1, factors.data(), denominator,
       has_partials},
      dtype, Reduction::kAvg);
}

const char* instruction_set() { return current_set.load()->name; }

bool use_instruction_set(std::string_view name) {
  for (const InstructionSet& set : kInstructionSets) {
    if (name == set.name && set.available()) {
      current_set.store(&set);
      return true;
    }
  }
  return false;
}

}  // namespace elastic
