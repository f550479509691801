// One rank's calls on the GPU, from queueing to their end: their numbers, their tickets, their
// order across streams and the arrays that they hold.
// elastic_comm/cuda/intranode/kernel_launcher.py and completions.py build on it, and handle every
// failure. The GIL guards it.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <deque>
#include <optional>
#include <span>

#include "core/generation.h"
#include "cuda/cuda_driver.h"

namespace elastic {

// The start of `Status` and of `Launch` in kernels/abi.cuh.
struct DeviceStatus {
  std::atomic<uint64_t> finished, first_failed, fault;
};
struct DeviceLaunch {
  uint64_t call_number, serial, ticket;
  int64_t timeout_nanoseconds;
};

// What all calls of one kind on the same arrays have in common.
struct DeviceJob {
  Signature signature;
  std::optional<cuda::Kernel> kernel;  // None for a call that runs no kernel of ours.
  std::shared_ptr<Generation> generation;
  uint32_t lane;
  int peer_rank;
  size_t group_size;
};

struct DeviceCall {
  static constexpr uint64_t kUnqueued = UINT64_MAX;

  nanobind::object tracker;
  nanobind::object arrays;  // Kept alive while the GPU uses them, and None afterwards.
  bool overlapped = false, failed = false, is_copy = false;
  uint64_t call_number = 0;  // With its lane, as id_of gives it.
  uint64_t serial = 0;
  uint64_t ticket = kUnqueued;  // Of its last launch, once all are queued.
  uint64_t entry = 0;           // In the audit, if there is one.
  double deadline = 0;          // On the monotonic clock.
  size_t record = Recorder::kNoSlot;
};

class DeviceQueue {
 public:
  static constexpr size_t kPendingMax = 1024;

  DeviceQueue(const DeviceStatus* status, std::span<const volatile int64_t> durations);
  DeviceQueue(const DeviceQueue&) = delete;
  ~DeviceQueue() { close(); }

  // `finished_address` is where the GPU sees the status.
  void open(cuda::Context context, DeviceLaunch* launch, uintptr_t finished_address,
            bool is_hopper_or_later);
  void close();

  // All the steps below, for a call that is one launch. If the call needs more than that, it does
  // nothing and returns null.
  nanobind::object repeat(const DeviceJob& job, nanobind::handle tracker, nanobind::handle arrays,
                          cuda::Stream stream, double timeout, bool overlapped);

  // Whether another rank of the group has a call on that stream, which this one's would never pass.
  bool is_taken(const DeviceJob& job, uint64_t stream_id) const;
  // Numbers and records a call. The first since `seal` sets the call number and timeout of the
  // launches that follow.
  void enter(nanobind::handle call, const DeviceJob& job, double timeout);
  // Calls share the scratch, so one on another stream waits for the one before.
  void follow_last_call(cuda::Stream stream, uint64_t stream_id);
  void launch(const cuda::Kernel& kernel, cuda::Stream stream, bool is_whole_call);
  // For launches that belong to no pending call. They take a new serial number.
  void set_terms(uint64_t call_number, double timeout);
  // Gives the calls that have entered the last ticket.
  void seal();

  // Launches into a CUDA graph. Its completion is not tracked.
  void capture(const DeviceJob& job, cuda::Stream stream, double timeout);

  // Ends the calls up to that ticket. Copies from call number `void_from` on, unless that is 0,
  // have failed, and are left pending unless `ends_void`.
  void retire(uint64_t finished, uint64_t first_failed, uint64_t void_from, bool ends_void);
  // False if there has been a failure. That is left to the completion tracker, which also decides
  // the outcome of all copies.
  bool retire_successes();

  const std::deque<nanobind::object>& pending() const { return pending_; }

  uint64_t ticket = 0;  // Of the last launch.
  // Whether a peer's input may be the output of an internode call. That call's failure passes
  // through no kernel, so a result then counts only while the generation is known to run.
  bool follows_internode_calls = false;

 private:
  bool is_busy() const { return status_->finished.load(std::memory_order_acquire) < ticket; }
  uint64_t duration_of(const DeviceCall& call) const;

  const DeviceStatus* const status_;
  const std::span<const volatile int64_t> durations_;
  cuda::Context context_ = 0;
  DeviceLaunch* launch_ = nullptr;
  uintptr_t finished_address_ = 0;
  bool is_hopper_or_later_ = false;
  std::shared_ptr<Generation> generation_;  // Of the last call that was recorded.
  std::deque<nanobind::object> pending_;
  size_t unsealed_ = 0;
  uint64_t serial_ = 0;
  std::optional<uint64_t> stream_id_;
};

}  // namespace elastic
