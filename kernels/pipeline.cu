// The GPU's half of a call between hosts: copies and sums, round by round.
//
// A launch runs either one round of one step, or as a resident kernel all rounds of all steps. Each
// step then has blocks of its own, which wait at its gate. engine/cuda/pipeline_launch.cpp has the
// same structures.

#include "abi.cuh"
#include "elements.cuh"
#include "faults.cuh"

namespace elastic {

constexpr u32 kStepsMax = 24, kStepBlocksMax = 16, kMovesMax = 32, kOperandsMax = 72;

// As in engine/proxy/counters.h.
struct Counters {
  struct alignas(64) Gate {
    u64 count;  // The high half is not 0 once the generation has stopped.
  };
  Gate gates[kStepsMax];
  u32 done[kStepsMax][kStepBlocksMax];
  alignas(64) u64 turn;
  Gate start;
  RankState* rank_state;
  Status* status;
};

// An address with this bit is an offset in a non-contiguous array, and the next bit says which.
constexpr u64 kStrided = u64{1} << 62, kInOutput = kStrided >> 1;

struct Layouts {
  Array input, output;
};

struct Operand {
  u64 address, stride, pitch;
  u32 count;
  u16 depth, shift;

  __device__ u64 in(u32 round) const { return address + (depth ? round % depth : round) * stride; }
};

// Its first operand is its target.
struct Move {
  u64 left, stride, piece;
  u32 divisor;  // 0 in a copy.
  u16 rows;
  u8 first_operand, end_operand;
};

struct Step {
  u32 end_round;
  u8 first_move, end_move, first_block, blocks;
};

struct Program {
  Counters* counters;  // Null if the kernel need not look at them.
  i64 patience_nanoseconds;
  u32 first_round, is_resident;
  Step steps[kStepsMax];
  Move moves[kMovesMax];
  Operand operands[kOperandsMax];
};

// Reads or writes up to a pack in any array, at any alignment.
__device__ __noinline__ Pack access_slowly(const Layouts& layouts, u64 at, u32 bytes, bool writes,
                                           Pack pack) {
  const Array& array = at & kInOutput ? layouts.output : layouts.input;
  const u64 multiples = at | bytes | 8 | (at & kStrided ? array.item_bytes : 0);
  const u32 unit = multiples & -multiples;
  for (u32 i = 0; i < bytes; i += unit) {
    u8* address = reinterpret_cast<u8*>(at + i);
    if (at & kStrided) {
      address = array.base;
      u64 rest = at % kInOutput + i;
      for (u32 axis = 0; axis < array.axes; rest /= array.shape[axis++])
        address += i64(rest % array.shape[axis]) * array.strides[axis];
    }
    const auto access = [&](auto* item) {
      if (writes) return void(*item = (i < 8 ? pack.x : pack.y) >> i % 8 * 8);
      const u64 bits = u64{load_relaxed(item)} << i % 8 * 8;
      pack = i < 8 ? Pack{pack.x | bits, pack.y} : Pack{pack.x, pack.y | bits};
    };
    unit == 8   ? access(reinterpret_cast<u64*>(address))
    : unit == 4 ? access(reinterpret_cast<u32*>(address))
    : unit == 2 ? access(reinterpret_cast<u16*>(address))
                : access(address);
  }
  return pack;
}

// With kIsPlain, every access is to a whole and aligned pack.
template <bool kIsPlain>
struct Access {
  const Layouts& layouts;

  __device__ __forceinline__ Pack load(u64 at, u32 bytes) const {
    if (kIsPlain || is_plain(at, bytes)) return load_relaxed(reinterpret_cast<const Pack*>(at));
    return access_slowly(layouts, at, min(bytes, kPackBytes), false, {});
  }

  __device__ __forceinline__ void store(u64 at, u32 bytes, Pack pack) const {
    if (kIsPlain || is_plain(at, bytes)) return void(*reinterpret_cast<Pack*>(at) = pack);
    access_slowly(layouts, at, min(bytes, kPackBytes), true, pack);
  }

  static __device__ bool is_plain(u64 at, u32 bytes) {
    return !(at & (kStrided | (kPackBytes - 1))) && bytes >= kPackBytes;
  }
};

constexpr u32 kRowBytes = kThreads * kPackBytes;  // What a block moves with one instruction.
constexpr u32 kCopiedRows = 8, kSummedRows = 2, kSummandsInFlight = 4;

template <u32 kRows, class Access>
__device__ __forceinline__ void copy_tile(Access access, u64 to, u64 from, u32 bytes) {
#pragma unroll 1
  for (u32 first = threadIdx.x * kPackBytes; first < bytes; first += kRows * kRowBytes) {
    Pack held[kRows];
#pragma unroll
    for (u32 k = 0, at = first; k < kRows; ++k, at += kRowBytes) {
      if (at < bytes) held[k] = access.load(from + at, bytes - at);
    }
#pragma unroll
    for (u32 k = 0, at = first; k < kRows; ++k, at += kRowBytes) {
      if (at < bytes) access.store(to + at, bytes - at, held[k]);
    }
  }
}

// Reduces packs in the order in which they come, and rounds once at the end.
template <class Format, Reduction kReduction>
struct Total {
  using Item = typename Format::Item;
  using Value = typename Format::Value;
  static constexpr u32 kItems = kPackBytes / sizeof(Item);
  struct Items {
    Item at[kItems];
  };

  // A partial average of narrow floats was divided by 2 to the `shift`: see engine/reduce/reduce.h.
  __device__ __forceinline__ void add(Pack pack, u32 shift, bool is_first) {
    const auto items = bit_cast<Items>(pack);
#pragma unroll
    for (u32 i = 0; i < kItems; ++i) {
      Value value = Format::widen(items.at[i]);
      if constexpr (kReduction == kSum && sizeof(Item) < 4 && Value(0.5) != 0)
        value = Format::product(value, Value(1u << shift));
      values[i] = is_first              ? value
                  : kReduction == kSum  ? Format::sum(values[i], value)
                  : kReduction == kProd ? Format::product(values[i], value)
                  : kReduction == kMin  ? Format::least(values[i], value)
                                        : Format::greatest(values[i], value);
    }
  }

  __device__ __forceinline__ Pack finish(u32 divisor) {
    if (kReduction == kSum && (Format::kIsScaled || divisor != 1)) {
#pragma unroll
      for (u32 i = 0; i < kItems; ++i) values[i] = Format::divide(values[i], divisor);
    }
    Items items;
#pragma unroll
    for (u32 i = 0; i < kItems; ++i) items.at[i] = Format::narrow(values[i]);
    return bit_cast<Pack>(items);
  }

  Value values[kItems];
};

template <class Total, u32 kRows, u32 kSummands, class Access>
__device__ __forceinline__ void sum_tile(Access access, const Program& program, const Move& move,
                                         u32 round, u64 offset, u32 bytes) {
#pragma unroll 1
  for (u32 first = threadIdx.x * kPackBytes; first < bytes; first += kRows * kRowBytes) {
    Total totals[kRows] = {};
    u32 operand = move.first_operand + 1, index = 0;
#pragma unroll 1
    for (bool is_first = true; operand < move.end_operand; is_first = false) {
      Pack held[kSummands][kRows] = {};
      u32 shifts[kSummands], count = 0;
#pragma unroll
      for (u32 s = 0; s < kSummands; ++s) {
        if (operand == move.end_operand) break;
        const Operand& source = program.operands[operand];
        const u64 from = source.in(round) + index * source.pitch + offset;
#pragma unroll
        for (u32 k = 0, at = first; k < kRows; ++k, at += kRowBytes) {
          if (at < bytes) held[s][k] = access.load(from + at, bytes - at);
        }
        shifts[s] = source.shift;
        ++count;
        if (++index == source.count) ++operand, index = 0;
      }
#pragma unroll
      for (u32 s = 0; s < kSummands; ++s) {
        if (s == count) break;
#pragma unroll
        for (u32 k = 0; k < kRows; ++k) totals[k].add(held[s][k], shifts[s], is_first && s == 0);
      }
    }
    const u64 to = program.operands[move.first_operand].in(round) + offset;
#pragma unroll
    for (u32 k = 0, at = first; k < kRows; ++k, at += kRowBytes) {
      if (at < bytes) access.store(to + at, bytes - at, totals[k].finish(move.divisor));
    }
  }
}

// The tiles of all of a step's moves are dealt to its blocks in turn. `skipped` counts those that
// come before this block's next.
template <class Total>
__device__ __forceinline__ void run_move(const Layouts& layouts, const Program& program,
                                         const Move& move, u32 round, u32 blocks, u32& skipped) {
  const u64 bytes = min(move.left - min(move.left, round * move.stride), move.piece);
  const u32 tile_bytes = (move.divisor ? kSummedRows : kCopiedRows) * kRowBytes;
  const u32 row_tiles = (bytes + tile_bytes - 1) / tile_bytes, tiles = row_tiles * move.rows;
  if (skipped >= tiles) return void(skipped -= tiles);
  u64 multiples = 0;
  for (u32 i = move.first_operand; i < move.end_operand; ++i)
    multiples |= program.operands[i].in(round) | program.operands[i].pitch;
  const bool is_aligned = Access<true>::is_plain(multiples, kPackBytes);
  for (; skipped < tiles; skipped += blocks) {
    const u32 row = skipped / row_tiles;
    const u64 offset = u64{skipped % row_tiles} * tile_bytes;
    const u32 all = min(bytes - offset, u64{tile_bytes});
    const u32 plain = is_aligned ? all / kPackBytes * kPackBytes : 0;
    const Access<true> fast{layouts};
    const Access<false> slow{layouts};
    if (move.divisor) {
      // The sums of one-byte types fill the registers.
      constexpr u32 kRows = Total::kItems > 8 ? 1 : kSummedRows;
      sum_tile<Total, kRows, kSummandsInFlight>(fast, program, move, round, offset, plain);
      sum_tile<Total, 1, 1>(slow, program, move, round, offset + plain, all - plain);
    } else {
      const Operand &target = program.operands[move.first_operand], &source = (&target)[1];
      const u64 to = target.in(round) + row * target.pitch + offset;
      const u64 from = source.in(round) + row * source.pitch + offset;
      copy_tile<kCopiedRows>(fast, to, from, plain);
      copy_tile<1>(slow, to + plain, from + plain, all - plain);
    }
  }
  skipped -= tiles;
}

// Returns how many rounds may run, or 0 to give up. The engine ends the wait at the call's
// deadline, so the kernel's own matters only if its process is frozen. No host can then mark the
// output as undefined, so this fails the kernels and messages that would pass it on.
__device__ __forceinline__ u32 await_gate(const Counters& counters, u32 step, u32 round,
                                          i64 patience) {
  __shared__ u32 allowed;
  const Counters::Gate& gate = counters.gates[step];
  __syncthreads();
  if (threadIdx.x == 0) {
    const i64 start = nanoseconds();
    u64 count;
    while ((count = load_relaxed(&gate.count)) <= round && nanoseconds() - start < patience) {
    }
    fence_acquire();
    if (count <= round) report(*counters.rank_state, *counters.status, kRevoked, 0, 0);
    allowed = count >> 32 || count <= round ? 0 : count;
  }
  __syncthreads();
  return allowed;
}

template <class Total>
__device__ __forceinline__ void run_pipeline(const Layouts& layouts, const Program& program) {
  u32 index = 0;
  while (blockIdx.x >= program.steps[index].first_block + program.steps[index].blocks) ++index;
  const Step& step = program.steps[index];
  const u32 block = blockIdx.x - step.first_block;
  Counters* const counters = program.counters;
  // The graph of an earlier generation must touch nothing: its peers' memory may be gone.
  if (counters && !program.is_resident && load_relaxed(&counters->start.count) >> 32) return;
  u32 allowed = program.is_resident ? 0 : step.end_round;
  for (u32 round = program.first_round; round < step.end_round; ++round) {
    if (round >= allowed &&
        !(allowed = await_gate(*counters, index, round, program.patience_nanoseconds))) {
      return;
    }
    u32 skipped = block;
    for (u32 move = step.first_move; move < step.end_move; ++move)
      run_move<Total>(layouts, program, program.moves[move], round, step.blocks, skipped);
    if (!program.is_resident) return;
    __syncthreads();
    if (threadIdx.x == 0) {
      fence_system();
      store_relaxed(&counters->done[index][block], round + 1);
    }
  }
}

}  // namespace elastic

#define ELASTIC_PIPELINE(name, Format, reduction)                                                 \
  extern "C" __global__ void __launch_bounds__(elastic::kThreads, 1)                              \
      name##_run(const __grid_constant__ elastic::Layouts layouts,                                \
                 const __grid_constant__ elastic::Program program) {                              \
    elastic::run_pipeline<elastic::Total<elastic::Format, elastic::reduction>>(layouts, program); \
  }

#ifdef ELASTIC_VARIANT
ELASTIC_VARIANT
#else
ELASTIC_PIPELINE(elastic_comm_pipeline_sum_Float32, Float32, kSum)
ELASTIC_PIPELINE(elastic_comm_pipeline_sum_ScaledBfloat16, ScaledBfloat16, kSum)
ELASTIC_PIPELINE(elastic_comm_pipeline_max_Int8, Int8, kMax)
#endif
