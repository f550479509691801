// The bindings of transport/rdma/.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "python/bindings.h"
#include "transport/rdma/rdma_link.h"

namespace elastic {
namespace {

namespace nb = nanobind;

using EndpointFields =
    std::tuple<uint32_t, uint32_t, uint16_t, int, uint64_t, uint32_t, bool, uint32_t>;

// Where the system refuses, the thread stays where it may run now.
void bind_driver(Engine& engine, const std::vector<int>& cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  pthread_setaffinity_np(engine.driver.native_thread(), sizeof set, &set);
}

}  // namespace

void bind_rdma(nb::module_& m) {
  m.def("bind_driver", &bind_driver);
  nb::class_<Held<VerbsDevice>>(m, "RdmaDevice")
      .def_static(
          "open",
          [](const std::string& name, bool relaxed_ordering) {
            return Held<VerbsDevice>{std::make_shared<VerbsDevice>(name, relaxed_ordering)};
          },
          Released())
      .def_prop_ro("failures_fd",
                   [](Held<VerbsDevice>& device) { return device->rail_failed.fd(); })
      .def("clear_failures", [](Held<VerbsDevice>& device) { device->rail_failed.clear(); });
  using Memory = Held<RegisteredMemory>;
  nb::class_<Memory>(m, "RegisteredMemory")
      .def(nb::new_([](uintptr_t address, size_t bytes, bool is_on_device) {
        return Memory{std::make_shared<RegisteredMemory>(reinterpret_cast<std::byte*>(address),
                                                         bytes, is_on_device)};
      }))
      .def("note_file", [](Memory& memory, int file) { memory->file = Descriptor::copy_of(file); })
      .def_prop_ro("bytes_sent", [](Memory& memory) { return memory->bytes_sent.load(); })
      .def_prop_ro("device_count", [](Memory& memory) { return memory->registered.size(); })
      .def_prop_ro("bytes_received", [](Memory& memory) { return memory->bytes_received.load(); })
      .def(
          "register",
          [](Memory& memory, Held<VerbsDevice>& device, int dma_buf) {
            auto registration = std::make_unique<Registration>(
                device.it, memory->data, memory->bytes, Registration::kInbox, dma_buf);
            memory->registered[device->id] = std::move(registration);
          },
          Released())
      .def(
          "deregister",
          [](Memory& memory) {
            memory->registered.clear();
            memory->file = Descriptor();
          },
          Released())
      .def(
          "deregister_from",
          [](Memory& memory, Held<VerbsDevice>& device) { memory->registered.erase(device->id); },
          Released());
  m.attr("FENCED") = Rail::kFenced;
  nb::class_<Held<Rail>>(m, "Rail")
      .def_prop_ro("endpoint",
                   [](Held<Rail>& rail) {
                     const auto& [number, sequence, lid, mtu, address, key, needs_gid, device] =
                         rail->endpoint();
                     return EndpointFields{number,  sequence, lid,       mtu,
                                           address, key,      needs_gid, device};
                   })
      .def_prop_ro("failure",
                   [](Held<Rail>& rail) {
                     const char* cause = rail->failure;
                     return cause ? cause : "";
                   })
      .def_prop_ro("bytes_sent", [](Held<Rail>& rail) { return rail->bytes_sent.load(); })
      .def(
          "connect",
          [](Held<Rail>& rail, EndpointFields peer, std::array<uint8_t, 16> gid, bool same_subnet) {
            const auto& [number, sequence, lid, mtu, address, key, needs_gid, device] = peer;
            rail->connect({number, sequence, lid, mtu, address, key, needs_gid, device}, gid,
                          same_subnet);
          },
          Released())
      .def("allow_sending", [](Held<Rail>& rail) { rail->may_send = true; })
      .def("give_up", [](Held<Rail>& rail) { rail->given_up = true; })
      .def("begin_proof", [](Held<Rail>& rail) { rail->begin_proof(); })
      .def("begin_trial", [](Held<Rail>& rail, Memory& memory,
                             size_t offset) { rail->begin_trial(*memory.it, offset); })
      .def("proof_has_ended", [](Held<Rail>& rail) { return rail->proof_has_ended(); });
  nb::class_<Held<RdmaLinkState>>(m, "RdmaLinkState")
      .def(nb::new_([](size_t ring_bytes) {
        return Held<RdmaLinkState>{std::make_shared<RdmaLinkState>(ring_bytes)};
      }))
      .def_prop_ro("closed",
                   [](Held<RdmaLinkState>& link_state) { return link_state->closed.load(); })
      .def_prop_ro(
          "tcp_bytes_sent",
          [](Held<RdmaLinkState>& link_state) { return link_state->tcp_bytes_sent.load(); })
      .def_prop_ro("last_proof",
                   [](Held<RdmaLinkState>& link_state) {
                     return nb::bytes(link_state->rings->in() + link_state->rings->bytes,
                                      Rings::kProofBytes);
                   })
      .def("set_next_proof",
           [](Held<RdmaLinkState>& link_state, const nb::bytes& data) {
             std::memcpy(link_state->rings->out() + link_state->rings->bytes, data.c_str(),
                         std::min(data.size(), Rings::kProofBytes));
           })
      .def(
          "create_rail",
          [](Held<RdmaLinkState>& link_state, Held<VerbsDevice>& device, uint32_t id, uint8_t port,
             uint8_t gid_index, uint8_t service_level, uint8_t traffic_class, uint8_t timeout,
             uint16_t partition, bool is_standby) {
            const Rail::Options options{id,      port,      gid_index, service_level, traffic_class,
                                        timeout, partition, is_standby};
            return Held<Rail>{std::make_shared<Rail>(device.it, link_state->rings, options)};
          },
          Released())
      .def("hand_over", [](Held<RdmaLinkState>& link_state,
                           Held<Rail>& rail) { link_state->hand_over(rail.it); })
      .def("attach", [](Held<RdmaLinkState>& link_state, Engine& engine, uint64_t peer_id,
                        int side_fd, int data_fd, bool may_use_tcp, double outage_seconds) {
        return engine.attach(std::make_shared<RdmaLink>(
            peer_id, side_fd, data_fd, link_state.it, engine.segment, may_use_tcp, outage_seconds));
      });
}

}  // namespace elastic
