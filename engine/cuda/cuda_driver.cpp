#include "cuda/cuda_driver.h"

#include <algorithm>
#include <stdexcept>

namespace nb = nanobind;

namespace elastic::cuda {
namespace {

// These mirror cuda.h.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};
constexpr LaunchAttribute kProgrammaticStreamSerialization{6, {1}};
constexpr LaunchAttribute kRemoteMemorySyncDomain{10, {1}};
constexpr unsigned kWaitAtLeast = 0;

struct Driver {
  int (*cuCtxGetCurrent)(Context*);
  int (*cuStreamIsCapturing)(Stream, int*);
  int (*cuStreamGetId)(Stream, uint64_t*);
  int (*cuLaunchKernelEx)(const LaunchConfig*, uintptr_t, uintptr_t, void**);
  int (*cuStreamWaitValue64)(Stream, uintptr_t, uint64_t, unsigned);
  int (*cuLaunchHostFunc)(Stream, void (*)(void*), void*);
  int (*cuMemcpyDtoHAsync)(uintptr_t, uintptr_t, size_t, Stream);
  int (*cuEventSynchronize)(uintptr_t);
  int (*cuStreamWriteValue32)(Stream, uintptr_t, uint32_t, unsigned);
  int (*cuStreamWriteValue64)(Stream, uintptr_t, uint64_t, unsigned);
  int (*cuMemcpyAsync)(uintptr_t, uintptr_t, size_t, Stream);
  int (*cuEventRecord)(Event, Stream);
  int (*cuStreamWaitEvent)(Stream, Event, unsigned);
  nb::handle fail;
} g_driver{};

const Driver& driver() {
  if (!g_driver.fail) throw std::logic_error("CUDA's driver has not been looked up");
  return g_driver;
}

void check(int status) {
  if (status) driver().fail(status);
}

struct Failure {
  int status;
};
thread_local bool t_lacks_gil = false;

// Not a guard object: Python ends a daemon thread here at exit, which no destructor may do.
template <class Function, class... Arguments>
void call_without_gil(Function function, Arguments... arguments) {
  if (t_lacks_gil) {
    if (const int status = function(arguments...)) throw Failure{status};
    return;
  }
  PyThreadState* thread = PyEval_SaveThread();
  const int status = function(arguments...);
  PyEval_RestoreThread(thread);
  check(status);
}

}  // namespace

void use_driver(nb::callable find, nb::callable fail) {
  Driver found{};
  const auto look_up = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(nb::cast<uintptr_t>(find(name)));
  };
  look_up(found.cuCtxGetCurrent, "cuCtxGetCurrent");
  look_up(found.cuStreamIsCapturing, "cuStreamIsCapturing");
  look_up(found.cuStreamGetId, "cuStreamGetId");
  look_up(found.cuLaunchKernelEx, "cuLaunchKernelEx");
  look_up(found.cuStreamWaitValue64, "cuStreamWaitValue64");
  look_up(found.cuLaunchHostFunc, "cuLaunchHostFunc");
  look_up(found.cuMemcpyDtoHAsync, "cuMemcpyDtoHAsync");
  look_up(found.cuEventSynchronize, "cuEventSynchronize");
  look_up(found.cuStreamWriteValue32, "cuStreamWriteValue32");
  look_up(found.cuStreamWriteValue64, "cuStreamWriteValue64");
  look_up(found.cuMemcpyAsync, "cuMemcpyAsync");
  look_up(found.cuEventRecord, "cuEventRecord");
  look_up(found.cuStreamWaitEvent, "cuStreamWaitEvent");
  found.fail = fail.release();
  std::exchange(g_driver, found).fail.dec_ref();
}

Context current_context() {
  Context context = 0;
  return driver().cuCtxGetCurrent(&context) ? 0 : context;
}

bool may_be_capturing(Stream stream) {
  int capture = 0;
  return driver().cuStreamIsCapturing(stream, &capture) || capture;
}

uint64_t id_of(Stream stream) {
  uint64_t id = 0;
  check(driver().cuStreamGetId(stream, &id));
  return id;
}

void launch(const Kernel& kernel, Stream stream, LaunchOptions options) {
  LaunchAttribute attributes[2];
  uint32_t count = 0;
  if (options.starts_early) attributes[count++] = kProgrammaticStreamSerialization;
  if (options.in_remote_domain) attributes[count++] = kRemoteMemorySyncDomain;
  const LaunchConfig config{.grid = {kernel.blocks, 1, 1},
                            .block = {kernel.threads, 1, 1},
                            .shared_bytes = kernel.shared_bytes,
                            .stream = stream,
                            .attributes = attributes,
                            .attribute_count = count};
  call_without_gil(driver().cuLaunchKernelEx, &config, kernel.function, kernel.parameters, nullptr);
}

void wait_until_at_least(Stream stream, uintptr_t address, uint64_t value) {
  call_without_gil(driver().cuStreamWaitValue64, stream, address, value, kWaitAtLeast);
}

void call_on_host(Stream stream, void (*function)(void*), void* argument) {
  call_without_gil(driver().cuLaunchHostFunc, stream, function, argument);
}

void copy_in_bursts(std::span<const CopyToHost> copies, size_t chunk_bytes, size_t burst_bytes,
                    Stream stream, uintptr_t event) {
  call_without_gil([&, &cu = driver()] {
    size_t queued = 0;
    for (auto [source, target, left] : copies) {
      while (left) {
        const size_t bytes = std::min({left, burst_bytes, chunk_bytes - target % chunk_bytes});
        if (queued + bytes > burst_bytes) {
          if (const int status = cu.cuEventRecord(event, stream)) return status;
          if (const int status = cu.cuEventSynchronize(event)) return status;
          queued = 0;
        }
        if (const int status = cu.cuMemcpyDtoHAsync(target, source, bytes, stream)) return status;
        source += bytes, target += bytes, queued += bytes, left -= bytes;
      }
    }
    return 0;
  });
}

void write32(Stream stream, uintptr_t address, uint32_t value) {
  call_without_gil(driver().cuStreamWriteValue32, stream, address, value, 0u);
}

void write64(Stream stream, uintptr_t address, uint64_t value) {
  call_without_gil(driver().cuStreamWriteValue64, stream, address, value, 0u);
}

void copy(Stream stream, uintptr_t target, uintptr_t source, size_t bytes) {
  call_without_gil(driver().cuMemcpyAsync, target, source, bytes, stream);
}

void record(Event event, Stream stream) { call_without_gil(driver().cuEventRecord, event, stream); }

void wait_for(Stream stream, Event event) {
  call_without_gil(driver().cuStreamWaitEvent, stream, event, 0u);
}

void without_gil(const std::function<void()>& work) {
  int status = 0;
  std::exception_ptr error;
  PyThreadState* thread = PyEval_SaveThread();
  t_lacks_gil = true;
  try {
    work();
  } catch (const Failure& failure) {
    status = failure.status;
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  t_lacks_gil = false;
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
  check(status);
}

}  // namespace elastic::cuda
