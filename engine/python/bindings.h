// What the files that define the module elastic_comm.core._engine share.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <tuple>
#include <vector>

#include "core/engine.h"

namespace elastic {

using Released = nanobind::call_guard<nanobind::gil_scoped_release>;

// How long a blocking call goes without letting Python run its signal handlers.
constexpr double kSignalCheckSeconds = 0.02;

// Engine threads drop their pointers without the GIL, so Python shares these objects and never
// owns them.
template <typename T>
struct Held {
  std::shared_ptr<T> it;
  T* operator->() const { return it.get(); }
};

// Waits without the GIL, and returns whether the operation has ended.
inline bool wait_until(Engine& engine, const Operation& operation, Clock::time_point until) {
  engine.require_own_process();
  // Not a guard object: Python ends a daemon thread here at exit, which no destructor may do.
  PyThreadState* thread = PyEval_SaveThread();
  const bool ended = engine.driver.wait(operation, until);
  PyEval_RestoreThread(thread);
  return ended;
}

inline bool wait_for(Engine& engine, const Operation& operation, double seconds) {
  return wait_until(engine, operation, after(seconds));
}

// A half-done call cannot be undone, so this revokes its generation. It returns once the call no
// longer uses its arrays.
inline void cancel(Engine& engine, const Operation& operation) {
  operation.generation().revoke_as_culprit(Fault::kInterrupted, operation.call());
  while (!engine.driver.wait(operation, after(kSignalCheckSeconds))) {
  }
}

// An interrupt can come between any two lines of Python, and so drop the handle of a running call.
inline void cancel_if_pending(Engine& engine, const Operation& operation) {
  if (operation.state == Operation::kPending && !engine.inherited()) cancel(engine, operation);
}

// Binds a class that has an `operation`, with the methods that report its state.
template <class Handle>
nanobind::class_<Handle> bind_handle(nanobind::module_& m, const char* name) {
  return nanobind::class_<Handle>(m, name)
      .def_prop_ro("failed", [](Handle& h) { return h.operation->state == Operation::kFailed; })
      .def_prop_ro("call_id", [](Handle& h) { return id_of(h.operation->call()); })
      .def("done", [](Handle& h) { return h.operation->state != Operation::kPending; });
}

// For each network link: the peer's rank, the bytes expected from it, and their nanoseconds.
std::vector<std::tuple<int, uint64_t, uint64_t>> receive_stats(const Generation& generation);

void bind_device_queue(nanobind::module_& m);
void bind_proxy(nanobind::module_& m);
void bind_rdma(nanobind::module_& m);
void bind_relays(nanobind::module_& m);
void bind_telemetry(nanobind::module_& m);

}  // namespace elastic
