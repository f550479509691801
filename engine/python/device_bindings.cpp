// The bindings of cuda/.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>

#include "cuda/device_queue.h"
#include "cuda/host_reduction.h"
#include "python/bindings.h"
#include "python/conversions.h"

namespace nb = nanobind;

namespace elastic {
namespace {

// Of a ctypes structure, whose memory never moves.
std::byte* memory_of(nb::handle structure) {
  Py_buffer view;
  if (PyObject_GetBuffer(structure.ptr(), &view, PyBUF_WRITABLE)) throw nb::python_error();
  auto* memory = static_cast<std::byte*>(view.buf);
  PyBuffer_Release(&view);
  return memory;
}

void bind_jobs(nb::module_& m) {
  m.def("use_cuda_driver", &cuda::use_driver);
  m.def("copy_in_bursts", [](uintptr_t rows, size_t count, size_t chunk_bytes, size_t burst_bytes,
                             cuda::Stream stream, uintptr_t event) {
    const std::span copies(reinterpret_cast<const cuda::CopyToHost*>(rows), count);
    cuda::copy_in_bursts(copies, chunk_bytes, burst_bytes, stream, event);
  });
  nb::class_<cuda::Kernel>(m, "Kernel")
      .def(nb::init<uintptr_t, uint32_t, uint32_t, uint32_t, uintptr_t>())
      .def("launch", [](const cuda::Kernel& k, cuda::Stream s) { cuda::launch(k, s); });
  nb::class_<DeviceJob>(m, "DeviceJob")
      .def(
          "__init__",
          [](DeviceJob* job, const SignatureFields& fields, std::optional<cuda::Kernel> kernel,
             std::shared_ptr<Generation> generation, uint32_t lane, int peer_rank, size_t size) {
            new (job) DeviceJob{to_signature(fields), kernel, generation, lane, peer_rank, size};
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def_ro("kernel", &DeviceJob::kernel);
}

void bind_call(nb::module_& m) {
  nb::class_<DeviceCall>(m, "DeviceCall")
      .def(
          "__init__",
          [](DeviceCall* call, nb::object tracker, nb::object arrays) {
            new (call) DeviceCall{std::move(tracker), std::move(arrays)};
          },
          nb::arg(), nb::arg().none())
      .def_rw("overlapped", &DeviceCall::overlapped)
      .def_rw("failed", &DeviceCall::failed)
      .def_rw("entry", &DeviceCall::entry)
      .def_ro("is_copy", &DeviceCall::is_copy)
      .def_ro("call_number", &DeviceCall::call_number)
      .def_ro("serial", &DeviceCall::serial)
      .def_ro("ticket", &DeviceCall::ticket)
      .def_ro("deadline", &DeviceCall::deadline)
      .def("run_ahead",
           [](DeviceCall& call) {
             if (!call.is_copy && !call.arrays.is_none()) call.arrays = nb::tuple();
             return !call.is_copy;
           })
      .def("done",
           [](DeviceCall& call) {
             if (!call.arrays.is_none()) call.tracker.attr("poll")();
             return call.arrays.is_none();
           })
      .def("wait", [](nb::pointer_and_handle<DeviceCall> self, double seconds) {
        return self.p->tracker.attr("wait_until")(self.h.attr("done"), seconds);
      });
}

void bind_queue(nb::module_& m) {
  nb::class_<DeviceQueue>(m, "DeviceQueue")
      .def(
          "__init__",
          [](DeviceQueue* queue, nb::handle status, size_t durations_offset, size_t durations) {
            const std::byte* memory = memory_of(status);
            const auto* first = reinterpret_cast<const int64_t*>(memory + durations_offset);
            new (queue)
                DeviceQueue(reinterpret_cast<const DeviceStatus*>(memory), {first, durations});
          },
          nb::keep_alive<1, 2>())
      .def_ro_static("PENDING_MAX", &DeviceQueue::kPendingMax)
      .def(
          "open",
          [](DeviceQueue& queue, nb::handle launch, cuda::Context context, uintptr_t finished,
             bool is_hopper_or_later) {
            auto* terms = reinterpret_cast<DeviceLaunch*>(memory_of(launch));
            queue.open(context, terms, finished, is_hopper_or_later);
          },
          nb::keep_alive<1, 2>())
      .def("close", &DeviceQueue::close)
      .def("repeat",
           [](DeviceQueue& queue, const DeviceJob& job, nb::handle tracker, nb::handle arrays,
              cuda::Stream stream, double timeout, bool overlapped) {
             nb::object call = queue.repeat(job, tracker, arrays, stream, timeout, overlapped);
             return call ? std::move(call) : nb::none();
           })
      .def_static("id_of", &cuda::id_of)
      .def("is_taken", &DeviceQueue::is_taken)
      .def("enter", [](DeviceQueue& queue, nb::pointer_and_handle<DeviceCall> call,
                       const DeviceJob& job, double timeout) { queue.enter(call.h, job, timeout); })
      .def("follow_last_call", &DeviceQueue::follow_last_call)
      .def("launch", &DeviceQueue::launch)
      .def("set_terms", &DeviceQueue::set_terms)
      .def("seal", &DeviceQueue::seal)
      .def("capture", &DeviceQueue::capture)
      .def("retire", &DeviceQueue::retire)
      .def("retire_successes", &DeviceQueue::retire_successes)
      .def_rw("ticket", &DeviceQueue::ticket)
      .def_rw("follows_internode_calls", &DeviceQueue::follows_internode_calls)
      .def("__len__", [](const DeviceQueue& queue) { return queue.pending().size(); })
      .def("oldest",
           [](const DeviceQueue& queue) {
             return queue.pending().empty() ? nb::none() : queue.pending().front();
           })
      .def("pending", [](const DeviceQueue& queue) {
        nb::list calls;
        for (const nb::object& call : queue.pending()) calls.append(call);
        return calls;
      });
}

}  // namespace

void bind_device_queue(nb::module_& m) {
  bind_jobs(m);
  bind_call(m);
  bind_queue(m);
  bind_host_reduction(m);
}

}  // namespace elastic
