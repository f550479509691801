#include "cuda/pipeline_launch.h"

#include <cstddef>

#include "proxy/counters.h"

namespace elastic {
namespace {

constexpr uint32_t kThreads = 512;
constexpr size_t kMovesMax = 32, kOperandsMax = 72, kRowsMax = UINT16_MAX;
constexpr double kKernelGraceSeconds = 5, kPatienceSecondsMax = 1e9;

// As in kernels/pipeline.cu.
struct Program {
  struct Step {
    uint32_t end_round;
    uint8_t first_move, end_move, first_block, blocks;
  };
  struct Move {
    Extent extent;
    uint32_t divisor;
    uint16_t rows;
    uint8_t first_operand, end_operand;
  };
  struct Operand {
    uint64_t address, stride, pitch;
    uint32_t count;
    uint16_t depth, shift;
  };

  uintptr_t counters;
  int64_t patience_nanoseconds;
  uint32_t first_round, is_resident;
  Step steps[Schedule::kStepsMax];
  Move moves[kMovesMax];
  Operand operands[kOperandsMax];
};

class ProgramWriter {
 public:
  bool has_room_for(const Move& move) const {
    return moves_ < kMovesMax && operands_ + 1 + move.sources.size() <= kOperandsMax;
  }

  void begin_step(const Step& step) {
    program.steps[steps_++] = {step.rounds, moves_, moves_, blocks,
                               static_cast<uint8_t>(step.blocks)};
    blocks += step.blocks;
  }

  void add(const Move& move, const PipelineLaunch& launch) {
    if (!has_room_for(move) || move.rows > kRowsMax)
      throw std::invalid_argument("a move does not fit a kernel");
    const uint8_t first = operands_;
    const auto add_operand = [&](const Place& place) {
      program.operands[operands_++] = {launch.bases.at(place.area) + place.offset,
                                       place.stride,
                                       place.pitch,
                                       place.count,
                                       static_cast<uint16_t>(place.depth),
                                       static_cast<uint16_t>(place.shift)};
    };
    add_operand(move.target);
    std::ranges::for_each(move.sources, add_operand);
    program.moves[moves_++] = {move.extent, move.divisor, static_cast<uint16_t>(move.rows), first,
                               operands_};
    program.steps[steps_ - 1].end_move = moves_;
  }

  bool has_bytes_in(uint32_t round) const {
    return std::any_of(program.moves, program.moves + moves_,
                       [&](const Program::Move& move) { return move.extent.bytes(round) > 0; });
  }

  void run(const PipelineLaunch& launch, cuda::Stream stream) {
    const uintptr_t parameters[] = {launch.layouts, reinterpret_cast<uintptr_t>(&program)};
    cuda::launch({launch.function, blocks, kThreads, 0, reinterpret_cast<uintptr_t>(parameters)},
                 stream);
  }

  Program program{};
  uint8_t blocks = 0;

 private:
  uint8_t steps_ = 0, moves_ = 0, operands_ = 0;
};

// As where a rank's own block is in its place already. That array may be read-only.
bool copies_onto_itself(const Move& move, const PipelineLaunch& launch) {
  const Place &to = move.target, &from = move.sources.at(0);
  return !move.divisor && move.rows == 1 && !to.depth && !from.depth &&
         launch.bases.at(to.area) + to.offset == launch.bases.at(from.area) + from.offset;
}

// One step's work, sorted once for all its rounds.
class StepWork {
 public:
  StepWork(const Step& step, const PipelineLaunch& launch) : launch_(launch) {
    for (const Move& move : step.moves) {
      if (copies_onto_itself(move, launch)) continue;
      const uint64_t ends = launch.bases[move.target.area] | launch.bases[move.sources[0].area];
      if (step.uses_copy_engine && !(ends & PipelineLaunch::kStrided)) {
        copies_.push_back(&move);
        continue;
      }
      if (kernels_.empty() || !kernels_.back().has_room_for(move)) {
        kernels_.emplace_back().begin_step(step);
        kernels_.back().program.counters = launch.ticket ? 0 : launch.counters;
      }
      kernels_.back().add(move, launch);
    }
  }

  void queue(uint32_t round, cuda::Stream stream) {
    for (const Move* move : copies_) {
      const auto address = [&](const Place& place, uint32_t row) {
        return launch_.bases[place.area] + place.offset_in(round) + row * place.pitch;
      };
      const uint64_t bytes = move->extent.bytes(round);
      for (uint32_t row = 0; bytes && row < move->rows; ++row)
        cuda::copy(stream, address(move->target, row), address(move->sources[0], row), bytes);
    }
    for (ProgramWriter& kernel : kernels_) {
      kernel.program.first_round = round;
      if (kernel.has_bytes_in(round)) kernel.run(launch_, stream);
    }
  }

 private:
  const PipelineLaunch& launch_;
  std::vector<const Move*> copies_;
  std::vector<ProgramWriter> kernels_;
};

void queue_resident(const Schedule& schedule, const PipelineLaunch& launch) {
  ProgramWriter kernel;
  kernel.program.counters = launch.counters;
  kernel.program.is_resident = true;
  kernel.program.patience_nanoseconds = static_cast<int64_t>(
      std::min(launch.timeout + kKernelGraceSeconds, kPatienceSecondsMax) * 1e9);
  for (const Step& step : schedule.steps) {
    kernel.begin_step(step);
    for (const Move& move : step.moves) {
      if (!copies_onto_itself(move, launch)) kernel.add(move, launch);
    }
  }
  if (kernel.blocks) kernel.run(launch, launch.streams[0]);
}

// At tick t, a step works on round t minus its level.
void queue_rounds(const Schedule& schedule, const PipelineLaunch& launch) {
  std::vector<StepWork> work;
  uint32_t ticks = 0, streams = 1;
  for (const Step& step : schedule.steps) {
    work.emplace_back(step, launch);
    ticks = std::max(ticks, step.level + step.rounds);
    streams = std::max(streams, step.stream + 1);
  }
  // The engine's gates order the streams only while the generation runs. Events always do.
  if (streams > 1) cuda::record(launch.events.at(0), launch.streams[0]);
  for (uint32_t i = 1; i < streams; ++i) cuda::wait_for(launch.streams.at(i), launch.events[0]);
  for (uint32_t tick = 0; tick < ticks; ++tick) {
    const auto for_each_due = [&](auto&& act) {
      for (size_t i = 0; i < work.size(); ++i) {
        const Step& step = schedule.steps[i];
        if (tick >= step.level && tick - step.level < step.rounds)
          act(i, launch.streams[step.stream], tick - step.level);
      }
    };
    // They depend only on earlier ticks. So those that share a stream can run with no wait between
    // them, at which the GPU would switch to another process.
    for_each_due([&](size_t i, cuda::Stream stream, uint32_t round) {
      const uintptr_t gate = offsetof(Counters::Page, gates) + i * sizeof(Counters::Gate);
      if (schedule.steps[i].is_gated)
        cuda::wait_until_at_least(stream, launch.counters + gate, round + 1);
    });
    for_each_due(
        [&](size_t i, cuda::Stream stream, uint32_t round) { work[i].queue(round, stream); });
    for_each_due([&](size_t i, cuda::Stream stream, uint32_t round) {
      const uintptr_t done = offsetof(Counters::Page, done) + i * sizeof Counters::Page::done[0];
      cuda::write32(stream, launch.counters + done, round + 1);
    });
  }
  for (uint32_t i = 1; i < streams; ++i) {
    cuda::record(launch.events.at(i), launch.streams[i]);
    cuda::wait_for(launch.streams[0], launch.events[i]);
  }
}

}  // namespace

bool fits_one_kernel(const Schedule& schedule) {
  size_t moves = 0, operands = 0;
  for (const Step& step : schedule.steps) {
    moves += step.moves.size();
    for (const Move& move : step.moves) operands += 1 + move.sources.size();
  }
  return moves <= kMovesMax && operands <= kOperandsMax;
}

void queue_pipeline(const Schedule& schedule, const PipelineLaunch& launch) {
  const cuda::Stream stream = launch.streams.at(0);
  const uintptr_t start = launch.counters + offsetof(Counters::Page, start);
  cuda::write64(stream, launch.counters + offsetof(Counters::Page, turn), launch.token);
  cuda::wait_until_at_least(stream, start, 1);
  schedule.is_resident ? queue_resident(schedule, launch) : queue_rounds(schedule, launch);
  cuda::write32(stream, start, 0);
  if (launch.ticket)
    cuda::write64(stream, launch.counters + offsetof(Counters::Page, left), launch.ticket);
}

}  // namespace elastic
