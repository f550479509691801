#include "cuda/host_reduction.h"

#include <nanobind/stl/vector.h>

#include <memory>
#include <stdexcept>

#include "base/os.h"
#include "cuda/cuda_driver.h"
#include "reduce/reduce.h"

namespace nb = nanobind;

namespace elastic {
namespace {

// A stream may come to a reduction after its communicator has gone, so each keeps its memory.
struct HostMemory {
  std::shared_ptr<const Mapping> mapping;
};

struct Task {
  std::shared_ptr<const Mapping> mapping;
  std::byte* target;
  std::vector<const std::byte*> sources;
  size_t elements;
  DType dtype;
  Reduction reduction;
  uint32_t divisor;
};

struct HostReduction {
  std::shared_ptr<const Task> task;
};

HostReduction prepare(const HostMemory& memory, size_t target, const std::vector<size_t>& sources,
                      size_t elements, uint8_t dtype, uint8_t reduction, uint32_t divisor) {
  const auto at = [&](size_t offset) {
    if (!memory.mapping->contains(offset, elements * item_bytes(DType{dtype})))
      throw std::invalid_argument("the reduction does not fit its memory");
    return memory.mapping->data() + offset;
  };
  Task task{memory.mapping, at(target), {}, elements, DType{dtype}, Reduction{reduction}, divisor};
  for (const size_t source : sources) task.sources.push_back(at(source));
  return {std::make_shared<const Task>(std::move(task))};
}

void run(void* queued) {
  const std::unique_ptr<HostReduction> owner(static_cast<HostReduction*>(queued));
  const Task& task = *owner->task;
  if (task.reduction == Reduction::kAvg && is_narrow_float(task.dtype)) {
    // Any other divisor is that of a partial average.
    const std::vector<uint32_t> weights(task.sources.size(), 1);
    average(task.target, task.sources, weights, task.elements, task.dtype,
            task.divisor == weights.size());
  } else {
    reduce(task.target, task.sources, task.elements, task.dtype, task.reduction, task.divisor);
  }
}

void queue(const HostReduction& reduction, cuda::Stream stream) {
  auto queued = std::make_unique<HostReduction>(reduction);
  cuda::call_on_host(stream, &run, queued.get());
  queued.release();
}

}  // namespace

void bind_host_reduction(nb::module_& m) {
  nb::class_<HostMemory>(m, "HostMemory").def(nb::new_([](int descriptor) {
    return HostMemory{std::make_shared<const Mapping>(descriptor, Mapping::kWritable, 1)};
  }));
  nb::class_<HostReduction>(m, "HostReduction").def(nb::new_(&prepare)).def("queue", &queue);
}

}  // namespace elastic
