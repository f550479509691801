// The bindings that elastic_comm/telemetry reads.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "python/bindings.h"
#include "telemetry/dump_server.h"

namespace nb = nanobind;

namespace elastic {
namespace {

double seconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) * 1e-9; }

auto collectives(const Recorder& recorder) {
  std::map<std::pair<std::string, std::string>, std::tuple<uint64_t, double, uint64_t, double>> all;
  for (const auto& [key, total] : recorder.totals()) {
    all[{key.first, key.second ? "cuda" : "cpu"}] = {total.calls, seconds(total.nanoseconds),
                                                     total.bytes, total.bus_bytes};
  }
  return all;
}

// A forked child lacks the thread, so there the dump server is neither closed nor destroyed.
struct OwnedDumpServer {
  DumpServer* const dump_server;

  ~OwnedDumpServer() {
    if (!dump_server->inherited()) delete dump_server;
  }
};

}  // namespace

std::vector<std::tuple<int, uint64_t, uint64_t>> receive_stats(const Generation& generation) {
  std::vector<std::tuple<int, uint64_t, uint64_t>> all;
  for (const auto& link : generation.links()) {
    if (link->is_shared_memory()) continue;
    all.emplace_back(generation.rank_of(link->peer_id), link->bytes_expected,
                     link->receive_nanoseconds);
  }
  return all;
}

void bind_telemetry(nb::module_& m) {
  nb::class_<Recorder>(m, "Recorder")
      .def_prop_rw(
          "enabled", [](Recorder& r) { return r.enabled.load(); },
          [](Recorder& r, bool on) { r.enabled = on; })
      .def("begin_step", &Recorder::begin_step)
      .def("end_step",
           [](Recorder& r, uint32_t generation, uint64_t index, bool committed) {
             return seconds(r.end_step(generation, index, committed));
           })
      .def("settle", &Recorder::settle)
      .def("times",
           [](Recorder& r) {
             const auto [blocked, hidden] = r.times();
             return std::tuple(seconds(nanoseconds_of(Clock::now())), seconds(blocked),
                               seconds(hidden));
           })
      .def("collectives", &collectives)
      .def("traffic", [](const Recorder& r) { return r.traffic(); })
      .def("oldest_pending",
           [](Recorder& r, uint32_t generation) -> std::optional<nb::bytes> {
             const auto entry = r.oldest_pending(generation);
             return entry ? std::optional(nb::bytes(&*entry, sizeof *entry)) : std::nullopt;
           })
      .def("entries", [](Recorder& r) {
        const std::string entries = r.entries();
        return nb::bytes(entries.data(), entries.size());
      });
  nb::class_<OwnedDumpServer>(m, "DumpServer")
      .def("__init__",
           [](OwnedDumpServer* self, std::shared_ptr<Recorder> recorder, int listener,
              const CipherKey& key, int stacks, int signal) {
             new (self) OwnedDumpServer{new DumpServer(recorder, listener, key, stacks, signal)};
           })
      .def("note_python_runs", [](OwnedDumpServer& h) { h.dump_server->note_python_runs(); })
      .def("close", [](OwnedDumpServer& h) { h.dump_server->close(); });
}

}  // namespace elastic
