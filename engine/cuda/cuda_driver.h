// The few functions of CUDA's driver that queueing a call needs. Python looks them up, so the
// engine builds and runs without CUDA. The caller holds the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <functional>
#include <span>

namespace elastic::cuda {

using Context = uintptr_t;
using Stream = uintptr_t;
using Event = uintptr_t;

struct Kernel {
  uintptr_t function;
  uint32_t blocks, threads, shared_bytes;
  uintptr_t parameters;  // The address of an array of pointers, which the launch reads through.
};

struct CopyToHost {
  uintptr_t source, target, bytes;
};

// `find(name)` gives a function's address, and `fail(status)` raises that status as an error.
void use_driver(nanobind::callable find, nanobind::callable fail);

Context current_context();
// Also true if the query fails, as it does when another stream's capture forbids this one's use.
bool may_be_capturing(Stream stream);
// Unlike its handle, this never names another stream later.
uint64_t id_of(Stream stream);

// The rest may wait for room in the stream, and release the GIL meanwhile.

// Both need Hopper or a later GPU.
struct LaunchOptions {
  // The kernel's fences then do not wait for the writes of the model's kernels, nor theirs for its.
  bool in_remote_domain = false;
  // The kernel itself waits for the one before it, which hides its launch.
  bool starts_early = false;
};

void launch(const Kernel& kernel, Stream stream, LaunchOptions options = {});
void wait_until_at_least(Stream stream, uintptr_t address, uint64_t value);
void call_on_host(Stream stream, void (*function)(void*), void* argument);
// Waits for each burst but the last, on `event`. No copy crosses a multiple of `chunk_bytes` on the
// host. A thread that took the GIL for each of many copies would hold the others up as often.
void copy_in_bursts(std::span<const CopyToHost> copies, size_t chunk_bytes, size_t burst_bytes,
                    Stream stream, uintptr_t event);
// The driver puts a fence before these two, so whoever sees the value sees the stream's earlier
// work.
void write32(Stream stream, uintptr_t address, uint32_t value);
void write64(Stream stream, uintptr_t address, uint64_t value);
void copy(Stream stream, uintptr_t target, uintptr_t source, size_t bytes);
void record(Event event, Stream stream);
void wait_for(Stream stream, Event event);

// Releases the GIL only once for all the calls above that `work` makes.
void without_gil(const std::function<void()>& work);

}  // namespace elastic::cuda
