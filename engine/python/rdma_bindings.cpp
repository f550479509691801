// The bindings of transport/rdma/.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "python/bindings.h"
#include "transport/rdma/rdma_link.h"

namespace elastic {
namespace {

namespace nb = nanobind;

using EndpointFields = std::tuple<uint32_t, uint32_t, uint16_t, int, uint64_t, uint32_t, bool>;

}  // namespace

void bind_rdma(nb::module_& m) {
  nb::class_<Held<VerbsDevice>>(m, "RdmaDevice")
      .def_static(
          "open",
          [](const std::string& name) {
            return Held<VerbsDevice>{std::make_shared<VerbsDevice>(name)};
          },
          Released());
  nb::class_<Held<DeviceRegion>>(m, "DeviceRegion")
      .def(nb::new_([](uintptr_t address, size_t bytes) {
        return Held<DeviceRegion>{
            std::make_shared<DeviceRegion>(reinterpret_cast<std::byte*>(address), bytes)};
      }))
      .def_prop_ro("bytes_sent",
                   [](Held<DeviceRegion>& region) { return region->bytes_sent.load(); })
      .def(
          "register",
          [](Held<DeviceRegion>& region, Held<VerbsDevice>& device, int dma_buf) {
            auto registration = std::make_unique<Registration>(device.it, *region.it, dma_buf);
            region->registered[device.it.get()] = std::move(registration);
          },
          Released())
      .def(
          "deregister", [](Held<DeviceRegion>& region) { region->registered.clear(); }, Released());
  nb::class_<Held<Rail>>(m, "Rail")
      .def_prop_ro("endpoint",
                   [](Held<Rail>& rail) {
                     const auto& [number, sequence, lid, mtu, address, key, needs_gid] =
                         rail->endpoint();
                     return EndpointFields{number, sequence, lid, mtu, address, key, needs_gid};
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
            const auto& [number, sequence, lid, mtu, address, key, needs_gid] = peer;
            rail->connect({number, sequence, lid, mtu, address, key, needs_gid}, gid, same_subnet);
          },
          Released())
      .def("begin_proof", [](Held<Rail>& rail) { rail->begin_proof(); })
      .def("begin_trial", [](Held<Rail>& rail, Held<DeviceRegion>& region,
                             size_t offset) { rail->begin_trial(*region.it, offset); })
      .def("proof_has_ended", [](Held<Rail>& rail) { return rail->proof_has_ended(); });
  nb::class_<Held<RdmaLinkState>>(m, "RdmaLinkState")
      .def(nb::new_([] { return Held<RdmaLinkState>{std::make_shared<RdmaLinkState>()}; }))
      .def_prop_ro("closed",
                   [](Held<RdmaLinkState>& link_state) { return link_state->closed.load(); })
      .def_prop_ro(
          "tcp_bytes_sent",
          [](Held<RdmaLinkState>& link_state) { return link_state->tcp_bytes_sent.load(); })
      .def_prop_ro("last_proof",
                   [](Held<RdmaLinkState>& link_state) {
                     return nb::bytes(link_state->rings->in() + Rings::kBytes, Rings::kProofBytes);
                   })
      .def(
          "create_rail",
          [](Held<RdmaLinkState>& link_state, Held<VerbsDevice>& device, uint32_t id, uint8_t port,
             uint8_t gid_index, uint8_t service_level, uint8_t traffic_class, uint8_t timeout) {
            const Rail::Options options{id, port, gid_index, service_level, traffic_class, timeout};
            return Held<Rail>{std::make_shared<Rail>(device.it, link_state->rings, options)};
          },
          Released())
      .def("hand_over", [](Held<RdmaLinkState>& link_state,
                           Held<Rail>& rail) { link_state->hand_over(rail.it); })
      .def("attach", [](Held<RdmaLinkState>& link_state, Engine& engine, uint64_t peer_id,
                        int side_fd, int data_fd, bool may_use_tcp) {
        return engine.attach(std::make_shared<RdmaLink>(peer_id, side_fd, data_fd, link_state.it,
                                                        engine.segment, may_use_tcp));
      });
}

}  // namespace elastic
