#include "cuda/device_queue.h"

#include <algorithm>
#include <vector>

namespace nb = nanobind;

namespace elastic {
namespace {

// Never destroyed, since a queue may outlive the statics.
std::vector<const DeviceQueue*>& open_queues() {
  static auto* queues = new std::vector<const DeviceQueue*>;
  return *queues;
}

DeviceCall& call_in(nb::handle object) { return *nb::inst_ptr<DeviceCall>(object); }

}  // namespace

DeviceQueue::DeviceQueue(const DeviceStatus* status, std::span<const volatile int64_t> durations)
    : status_(status), durations_(durations) {}

void DeviceQueue::open(cuda::Context context, DeviceLaunch* launch, uintptr_t finished_address,
                       bool is_hopper_or_later) {
  context_ = context;
  launch_ = launch;
  finished_address_ = finished_address;
  is_hopper_or_later_ = is_hopper_or_later;
  open_queues().push_back(this);
}

void DeviceQueue::close() { std::erase(open_queues(), this); }

nb::object DeviceQueue::repeat(const DeviceJob& job, nb::handle tracker, nb::handle arrays,
                               cuda::Stream stream, double timeout, bool overlapped) {
  if (!job.kernel || job.generation->stopped()) return {};
  if (!retire_successes() || pending_.size() >= kPendingMax) return {};
  if (cuda::current_context() != context_ || cuda::may_be_capturing(stream)) return {};
  const uint64_t stream_id = cuda::id_of(stream);
  if (is_taken(job, stream_id)) return {};
  nb::object call = nb::cast(DeviceCall{nb::borrow(tracker), nb::borrow(arrays), overlapped});
  enter(call, job, timeout);
  try {
    follow_last_call(stream, stream_id);
    launch(*job.kernel, stream, true);
  } catch (const std::exception&) {
    seal();
    throw;
  }
  seal();
  return call;
}

bool DeviceQueue::is_taken(const DeviceJob& job, uint64_t stream_id) const {
  return std::ranges::any_of(open_queues(), [&](const DeviceQueue* other) {
    const Generation *ours = job.generation.get(), *theirs = other->generation_.get();
    return other != this && other->stream_id_ == stream_id && other->context_ == context_ &&
           other->is_busy() && ours && theirs && theirs->rank != ours->rank &&
           theirs->peer_ids == ours->peer_ids;
  });
}

void DeviceQueue::set_terms(uint64_t call_number, double timeout) {
  launch_->call_number = call_number;
  launch_->serial = ++serial_;
  launch_->timeout_nanoseconds = static_cast<int64_t>(timeout * 1e9);
}

void DeviceQueue::enter(nb::handle object, const DeviceJob& job, double timeout) {
  DeviceCall& call = call_in(object);
  const auto now = Clock::now();
  if (generation_ != job.generation) generation_ = job.generation;
  const Call numbered = generation_->enter(job.lane, job.peer_rank, job.signature);
  call.call_number = id_of(numbered);
  call.record = generation_->recorder->begin(generation_->number, numbered, job.peer_rank,
                                             job.group_size, Recorder::Entry::kOnDevice, now);
  if (unsealed_++ == 0) {
    set_terms(call.call_number, timeout);
  } else {
    ++serial_;
  }
  call.serial = serial_;
  call.is_copy = !job.kernel;
  call.deadline = static_cast<double>(nanoseconds_of(now)) * 1e-9 + timeout;
  pending_.push_back(nb::borrow(object));
}

void DeviceQueue::follow_last_call(cuda::Stream stream, uint64_t stream_id) {
  // Unlike an event, this needs nothing of the other stream, which may be gone.
  if (stream_id != stream_id_ && is_busy()) {
    cuda::wait_until_at_least(stream, finished_address_, ticket);
  }
  stream_id_ = stream_id;
}

void DeviceQueue::launch(const cuda::Kernel& kernel, cuda::Stream stream, bool is_whole_call) {
  launch_->ticket = ticket + 1;
  cuda::launch(kernel, stream, {is_hopper_or_later_, is_hopper_or_later_ && is_whole_call});
  ++ticket;
}

void DeviceQueue::seal() {
  for (; unsealed_; --unsealed_) call_in(pending_[pending_.size() - unsealed_]).ticket = ticket;
}

void DeviceQueue::capture(const DeviceJob& job, cuda::Stream stream, double timeout) {
  const cuda::Kernel& kernel = job.kernel.value();
  set_terms(id_of(job.generation->enter(job.lane, job.peer_rank, job.signature)), timeout);
  launch_->ticket = 0;
  cuda::launch(kernel, stream, {is_hopper_or_later_, is_hopper_or_later_});
}

// 0 if it is not known.
uint64_t DeviceQueue::duration_of(const DeviceCall& call) const {
  // Calls that shared a launch leave its time to the last of them.
  const bool is_shared = !pending_.empty() && call_in(pending_.front()).ticket == call.ticket;
  if (call.is_copy || call.failed || is_shared) return 0;
  const int64_t nanoseconds = durations_[call.ticket % durations_.size()];
  // The read comes before the check that no later launch has taken its place.
  std::atomic_thread_fence(std::memory_order_acquire);
  return status_->finished - call.ticket < durations_.size() - 1 ? nanoseconds : 0;
}

void DeviceQueue::retire(uint64_t finished, uint64_t first_failed, uint64_t void_from,
                         bool ends_void) {
  while (!pending_.empty()) {
    DeviceCall& call = call_in(pending_.front());
    const bool is_void = call.is_copy && void_from && void_from <= call.call_number;
    if (call.ticket > finished || (is_void && !ends_void)) return;
    if (follows_internode_calls) {
      const bool is_doubtful = generation_->neighbour_gave_up();
      if (generation_->stopped()) {
        call.failed = true;
      } else if (is_doubtful) {
        return;  // A notice is about to say why.
      }
    }
    const nb::object held = std::move(pending_.front());
    pending_.pop_front();
    call.failed = call.failed || is_void || (first_failed && first_failed <= call.ticket);
    if (call.record != Recorder::kNoSlot) {
      generation_->recorder->end_on_device(call.record, duration_of(call), call.failed,
                                           call.overlapped);
    }
    // Last, since freeing an array may run any Python code, in this thread or another.
    const nb::object arrays = std::exchange(call.arrays, nb::none());
  }
}

bool DeviceQueue::retire_successes() {
  // A kernel reports its failure before it writes the ticket.
  const uint64_t finished = status_->finished.load(std::memory_order_acquire);
  if (status_->fault.load(std::memory_order_acquire)) return false;
  retire(finished, 0, 1, false);
  return true;
}

}  // namespace elastic
