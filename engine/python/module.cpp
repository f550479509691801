// The module elastic_comm.core._engine. Its types are described in elastic_comm/core/_engine.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <system_error>

#include "base/after_exit.h"
#include "core/engine.h"
#include "python/bindings.h"
#include "python/conversions.h"
#include "python/fast_call.h"
#include "reduce/checksum.h"

namespace nb = nanobind;
using namespace elastic;

namespace {

using Span = std::pair<uintptr_t, size_t>;

constexpr size_t kPlansMax = 4096;

struct Handle {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Operation> operation;

  ~Handle() { cancel_if_pending(*engine, *operation); }
};

// A group with the plans that it has used. The GIL guards it, and orders its calls.
class Caller {
 public:
  Caller(std::shared_ptr<Engine> engine, std::shared_ptr<Generation> generation, uint32_t id,
         int rank, std::vector<int> members, double timeout)
      : engine_(std::move(engine)),
        group_(std::make_shared<RankGroup>(
            RankGroup{std::move(generation), id, rank, std::move(members)})),
        timeout_(timeout) {}

  bool knows(const SignatureFields& signature, int peer) const {
    return plans_.contains(key(to_signature(signature), peer));
  }

  std::vector<int> learn(const SignatureFields& signature, int peer, nb::handle source,
                         size_t slice_bytes, bool by_mailbox) {
    const auto plan = to_plan(source, slice_bytes, group_->rank, group_->members.size());
    if (by_mailbox && group_->collective_lane() != kCollectives)
      throw nb::value_error("only the whole group has mailboxes");
    if (by_mailbox) plan->use_mailboxes(group_->members.size());
    if (plans_.size() == kPlansMax) plans_.clear();
    plans_[key(to_signature(signature), peer)] = plan;
    return plan->peers;
  }

  Handle* submit(const SignatureFields& fields, int peer, Span input, Span output,
                 const std::vector<uint64_t>& lengths, double timeout) {
    const Request request = to_request(fields, peer, input, output, lengths);
    auto operation = std::make_shared<Operation>();
    operation->prepare(group_, request, plans_.at(key(request.signature, peer)), timeout,
                       *engine_->segment);
    engine_->driver.submit(operation);
    return new Handle{engine_, operation};
  }

  // As submit, and says whether the call succeeded.
  bool run(const SignatureFields& fields, int peer, Span input, Span output,
           const std::vector<uint64_t>& lengths, double timeout) {
    const Request request = to_request(fields, peer, input, output, lengths);
    return run_to_end(request, plans_.at(key(request.signature, peer)), timeout);
  }

  std::vector<int> probe() {
    engine_->require_own_process();
    const nb::gil_scoped_release unlocked;
    return engine_->driver.probe(*group_);
  }

  // True once the call has succeeded. False if it was not tried, or the generation has stopped.
  bool fast_call(Collective collective, PyObject* x, PyObject* out, PyObject* op, PyObject* root) {
    if (group_->generation->stopped() || engine_->inherited()) return false;
    Request request;
    if (!parse_fast_call(request, *group_, collective, x, out, op, root)) return false;
    const auto plan = plans_.find(key(request.signature, request.peer));
    return plan != plans_.end() && run_to_end(request, plan->second, timeout_);
  }

 private:
  Request to_request(const SignatureFields& fields, int peer, Span input, Span output,
                     const std::vector<uint64_t>& lengths) const {
    engine_->require_own_process();
    return {to_signature(fields),
            {reinterpret_cast<const std::byte*>(input.first), input.second},
            {reinterpret_cast<std::byte*>(output.first), output.second},
            lengths,
            peer};
  }

  bool run_to_end(const Request& request, const std::shared_ptr<const Plan>& plan, double timeout) {
    auto operation = spare_ ? std::move(spare_) : std::make_shared<Operation>();
    operation->prepare(group_, request, plan, timeout, *engine_->segment);
    if (!(operation->is_by_mailbox() && engine_->driver.try_to_finish(*operation))) {
      engine_->driver.submit(operation);
      wait(*operation);
    }
    engine_->recorder->note_wait(operation->nanoseconds());
    const bool succeeded = operation->state == Operation::kDone;
    spare_ = std::move(operation);
    return succeeded;
  }

  // All calls with one key have the same plan.
  static uint64_t key(const Signature& signature, int peer) {
    static_assert(kCollectiveCount <= 64, "the key has six bits for the collective");
    const uint64_t bytes = signature.elements * item_bytes(signature.dtype);
    return uint64_t{signature.root + static_cast<uint32_t>(peer)} << 32 |
           std::bit_width(bytes) << 16 | static_cast<unsigned>(signature.dtype) << 8 |
           (signature.counts_digest != 0) << 7 | (signature.reduction == Reduction::kAvg) << 6 |
           static_cast<unsigned>(signature.collective);
  }

  void wait(const Operation& operation) {
    for (auto since = operation.entered_at();
         !wait_until(*engine_, operation, after(kSignalCheckSeconds, since));
         since = Clock::now()) {
      if (PyErr_CheckSignals() == 0) continue;
      cancel(*engine_, operation);
      throw nb::python_error();
    }
  }

  const std::shared_ptr<Engine> engine_;
  const std::shared_ptr<const RankGroup> group_;
  const double timeout_;
  std::map<uint64_t, std::shared_ptr<const Plan>> plans_;
  std::shared_ptr<Operation> spare_;
};

// Bound without nanobind, whose dispatch would be a twentieth of a small call's time.
PyObject* fast_call(PyObject* caller, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != 5 || !PyLong_Check(arguments[0])) {
      PyErr_SetString(PyExc_TypeError,
                      "fast_call takes a collective's number, x, out, op and root");
      return nullptr;
    }
    int overflow;
    const auto number = static_cast<size_t>(PyLong_AsLongAndOverflow(arguments[0], &overflow));
    const auto collective = static_cast<Collective>(std::min(number, kCollectiveCount));
    return PyBool_FromLong(nb::inst_ptr<Caller>(caller)->fast_call(
        collective, arguments[1], arguments[2], arguments[3], arguments[4]));
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

nb::object bind_fast_call(nb::pointer_and_handle<Caller> caller) {
  static PyMethodDef definition{
      "fast_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fast_call)),
      METH_FASTCALL, nullptr};
  return nb::steal(PyCFunction_New(&definition, caller.h.ptr()));
}

// Symmetric memory, which peers unmap once Python drops it.
struct SharedMemory {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Region> region;

  ~SharedMemory() { engine->unshare(region->id); }
};

void bind_faults(nb::module_& m) {
  nb::enum_<Fault::Kind>(m, "FaultKind")
      .value("NONE", Fault::kNone)
      .value("DIED", Fault::kDied)
      .value("CLOSED", Fault::kClosed)
      .value("SILENT", Fault::kSilent)
      .value("LEFT", Fault::kLeft)
      .value("MOVED_ON", Fault::kMovedOn)
      .value("TIMEOUT", Fault::kTimeout)
      .value("REVOKED", Fault::kRevoked)
      .value("ABORTED", Fault::kAborted)
      .value("MISMATCH", Fault::kMismatch)
      .value("OUT_OF_MEMORY", Fault::kOutOfMemory)
      .value("TOLD", Fault::kTold)
      .value("SKIPPED", Fault::kSkipped)
      .value("INTERRUPTED", Fault::kInterrupted)
      .value("NO_RAIL", Fault::kNoRail)
      .value("STRAY_REQUEST", Fault::kStrayRequest);
  nb::class_<Fault>(m, "Fault")
      .def_ro("kind", &Fault::kind)
      .def_ro("culprit", &Fault::culprit)
      .def_ro("witness", &Fault::witness)
      .def_prop_ro("call_number", [](const Fault& f) { return f.call.number; })
      .def_prop_ro("signature", [](const Fault& f) { return to_fields(f.call.signature); })
      .def_prop_ro("in_whole_group", [](const Fault& f) { return f.call.lane == kCollectives; });
}

void bind_generation(nb::module_& m) {
  nb::class_<Generation>(m, "Generation")
      .def_prop_ro("stopped", &Generation::stopped)
      .def_prop_ro("fault", &Generation::fault)
      .def("set_discarding", [](Generation& g, bool on) { g.discarding = on; })
      .def("pause", [](Generation& g, uint64_t votes) { g.pause(Notice::kPause, votes); })
      .def("paused_before", &Generation::paused_before)
      .def("mark_absent", &Generation::mark_absent)
      .def("linked",
           [](Generation& g) {
             std::map<int, bool> shares_memory;
             for (const auto& link : g.links())
               shares_memory[g.rank_of(link->peer_id)] = link->is_shared_memory();
             return shares_memory;
           })
      .def("neighbour_gave_up", &Generation::neighbour_gave_up)
      .def("check_for_departed_peers", &Generation::check_for_departed_peers)
      .def(
          "enter",
          [](Generation& g, const SignatureFields& fields, bool on_device, uint32_t lane) {
            const Call call = g.enter(lane, -1, to_signature(fields));
            if (on_device) {
              g.recorder->begin(g.number, call, -1, g.peer_ids.size(), Recorder::Entry::kOnDevice,
                                Clock::now());
            }
            return id_of(call);
          },
          nb::arg("signature"), nb::arg("on_device") = false, nb::arg("lane") = 0)
      .def("leave",
           [](Generation& g, uint64_t id, uint64_t nanoseconds, bool failed, bool overlapped) {
             g.recorder->end_on_device(g.number, id, nanoseconds, failed, overlapped);
           })
      .def_prop_ro("entered", &Generation::entered)
      .def("entered_by_lane", &Generation::entered_by_lane)
      .def("note_kernel_wait",
           [](Generation& g, uint64_t id, std::vector<int> members) {
             const auto is_no_rank = [&](int rank) { return size_t(rank) >= g.peer_ids.size(); };
             if (std::ranges::any_of(members, is_no_rank)) throw nb::value_error("no such rank");
             if (const auto call = g.recall(id >> 32, static_cast<uint32_t>(id), -1))
               g.note_kernel_wait({*call, std::move(members)});
           })
      .def("has_voted_against",
           [](const Generation& g, size_t rank) {
             const auto link = rank < g.peer_ids.size() ? g.shared_link(rank) : nullptr;
             return link && link->health.against == (uint64_t{g.number} << 32 | (g.entered() + 1));
           })
      .def("yet_to_enter", &Generation::yet_to_enter)
      .def("receive_stats", &receive_stats)
      .def(
          "revoke",
          [](Generation& g, Fault::Kind kind, int culprit, uint64_t id) {
            const Call call =
                g.recall(id >> 32, static_cast<uint32_t>(id), culprit).value_or(Call{});
            if (kind == Fault::kMismatch) return g.report_mismatch(call, culprit, std::nullopt);
            g.revoke({kind, culprit, g.rank, call});
          },
          nb::arg("kind"), nb::arg("culprit"), nb::arg("call_number") = 0)
      .def("share_mismatch", [](Generation& g) {
        std::map<int, SignatureFields> calls;
        for (const auto& [rank, signature] : g.share_mismatch()) calls[rank] = to_fields(signature);
        return calls;
      });
}

void bind_engine(nb::module_& m) {
  nb::class_<SharedMemory>(m, "SharedMemory")
      .def_prop_ro("address", [](const SharedMemory& memory) {
        return reinterpret_cast<uintptr_t>(memory.region->memory.data());
      });
  nb::class_<Engine>(m, "Engine")
      .def(nb::new_([] { return Engine::create(); }))
      .def_prop_ro("segment_fd", [](Engine& e) { return e.segment->fd(); })
      .def_prop_ro("doorbell_fd", [](Engine& e) { return e.segment->doorbell().fd(); })
      .def_prop_ro("events_fd", [](Engine& e) { return e.events->doorbell.fd(); })
      .def_prop_ro("recorder", [](Engine& e) { return e.recorder; })
      .def("take_link_failures",
           [](Engine& e) {
             std::vector<std::pair<uint64_t, Fault::Kind>> failures;
             for (const auto& [peer_id, kind] : e.events->take())
               failures.emplace_back(peer_id, kind);
             return failures;
           })
      .def("begin", &Engine::begin, Released())
      .def("attach_shm",
           [](Engine& e, uint64_t peer_id, int side, int own_ring, int peer_ring, int peer_segment,
              int peer_doorbell) {
             return e.attach_shm(peer_id, {side, own_ring, peer_ring, peer_segment, peer_doorbell});
           })
      .def("attach_tcp", &Engine::attach_tcp)
      .def("start", [](Engine& e) { e.driver.start(); })
      .def("share",
           [](std::shared_ptr<Engine> e, size_t bytes) {
             return new SharedMemory{e, e->share(bytes)};
           })
      .def("forget", &Engine::forget, Released())
      .def("close", &Engine::close, Released())
      .def("release", &Engine::release, Released());
  m.def("create_ring",
        [] { return Descriptor::shared_memory("elastic-comm-ring", sizeof(Ring)).release(); });
}

void bind_calls(nb::module_& m) {
  bind_handle<Handle>(m, "Operation")
      .def("announce", [](Handle& h) { h.operation->announce = true; })
      .def("wait", [](Handle& h, double seconds) {
        const auto began = Clock::now();
        const bool ended = wait_for(*h.engine, *h.operation, seconds);
        h.engine->recorder->note_wait(nanoseconds_of(Clock::now()) - nanoseconds_of(began));
        return ended;
      });
  nb::class_<Caller>(m, "Caller")
      .def(nb::init<std::shared_ptr<Engine>, std::shared_ptr<Generation>, uint32_t, int,
                    std::vector<int>, double>())
      .def("knows", &Caller::knows)
      .def("learn", &Caller::learn)
      .def("submit", &Caller::submit)
      .def("run", &Caller::run)
      .def("probe", &Caller::probe)
      .def_prop_ro("fast_call", &bind_fast_call);
  m.def("learn_numpy", &learn_numpy);
  m.def("learn_dtype", &learn_dtype);
}

std::vector<const std::byte*> to_pointers(const std::vector<uintptr_t>& addresses) {
  std::vector<const std::byte*> pointers;
  for (uintptr_t address : addresses)
    pointers.push_back(reinterpret_cast<const std::byte*>(address));
  return pointers;
}

void bind_reductions(nb::module_& m) {
  m.def("instruction_set", &instruction_set);
  m.def("use_instruction_set", &use_instruction_set);
  m.def(
      "reduce",
      [](uintptr_t target, const std::vector<uintptr_t>& addresses, size_t elements, uint8_t dtype,
         uint8_t reduction, uint32_t divisor) {
        reduce(reinterpret_cast<std::byte*>(target), to_pointers(addresses), elements, DType{dtype},
               Reduction{reduction}, divisor);
      },
      Released());
  m.def(
      "checksum",
      [](uintptr_t address, size_t bytes, uint64_t first_index) {
        return checksum(reinterpret_cast<const std::byte*>(address), bytes, first_index);
      },
      Released());
  m.def(
      "average",
      [](uintptr_t target, const std::vector<uintptr_t>& addresses,
         const std::vector<uint32_t>& weights, size_t elements, uint8_t dtype, bool is_final) {
        average(reinterpret_cast<std::byte*>(target), to_pointers(addresses), weights, elements,
                DType{dtype}, is_final);
      },
      Released());
}

}  // namespace

NB_MODULE(_engine, m) {
  // A communicator that lives until exit is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const std::system_error& e) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(e.code().value(), e.what()).ptr());
    }
  });
  m.attr("PROTOCOL_VERSION") = kProtocolVersion;
  m.def("run_after_failure", &run_after_failure);
  m.def("fail_at_exit", &fail_at_exit);
  bind_faults(m);
  bind_generation(m);
  bind_telemetry(m);
  bind_engine(m);
  bind_calls(m);
  bind_reductions(m);
  bind_rdma(m);
  bind_device_queue(m);
  bind_proxy(m);
  bind_relays(m);
}
