#include "python/rdma_bindings.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "core/engine.h"
#include "transport/rdma/rdma_link.h"

namespace elastic {
namespace {

namespace nb = nanobind;
using Released = nb::call_guard<nb::gil_scoped_release>;
using EndpointFields = std::tuple<uint32_t, uint32_t, uint16_t, int, uint64_t, uint32_t, bool>;

}  // namespace

void bind_rails(nb::module_& m) {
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
  nb::class_<Held<VerbsRail>>(m, "Rail")
      .def_prop_ro("endpoint",
                   [](Held<VerbsRail>& rail) {
                     const auto& [number, sequence, lid, mtu, address, key, needs_gid] =
                         rail->endpoint();
                     return EndpointFields{number, sequence, lid, mtu, address, key, needs_gid};
                   })
      .def_prop_ro("failure",
                   [](Held<VerbsRail>& rail) {
                     const char* cause = rail->failure;
                     return cause ? cause : "";
                   })
      .def_prop_ro("bytes_sent", [](Held<VerbsRail>& rail) { return rail->bytes_sent.load(); })
      .def(
          "connect",
          [](Held<VerbsRail>& rail, EndpointFields peer, std::array<uint8_t, 16> gid,
             bool same_subnet) {
            const auto& [number, sequence, lid, mtu, address, key, needs_gid] = peer;
            rail->connect({number, sequence, lid, mtu, address, key, needs_gid}, gid, same_subnet);
          },
          Released())
      .def("begin_proof", [](Held<VerbsRail>& rail) { rail->begin_proof(); })
      .def("begin_trial", [](Held<VerbsRail>& rail, Held<DeviceRegion>& region,
                             size_t offset) { rail->begin_trial(*region.it, offset); })
      .def("proof_has_ended", [](Held<VerbsRail>& rail) { return rail->proof_has_ended(); });
  nb::class_<Held<Yard>>(m, "Yard")
      .def(nb::new_([] { return Held<Yard>{std::make_shared<Yard>()}; }))
      .def_prop_ro("closed", [](Held<Yard>& yard) { return yard->closed.load(); })
      .def_prop_ro("tcp_bytes_sent", [](Held<Yard>& yard) { return yard->tcp_bytes_sent.load(); })
      .def_prop_ro("last_proof",
                   [](Held<Yard>& yard) {
                     return nb::bytes(yard->rings->in() + Rings::kBytes, Rings::kProofBytes);
                   })
      .def(
          "lay",
          [](Held<Yard>& yard, Held<VerbsDevice>& device, uint32_t id, uint8_t port,
             uint8_t gid_index, uint8_t service_level, uint8_t traffic_class, uint8_t timeout) {
            const VerbsRail::Options options{id,     port, gid_index, service_level, traffic_class,
                                             timeout};
            return Held<VerbsRail>{std::make_shared<VerbsRail>(device.it, yard->rings, options)};
          },
          Released())
      .def("hand_over", [](Held<Yard>& yard, Held<VerbsRail>& rail) { yard->hand_over(rail.it); })
      .def("attach", [](Held<Yard>& yard, Engine& engine, uint64_t peer_id, int side_fd,
                        int data_fd, bool may_use_tcp) {
        return engine.attach(std::make_shared<RailLink>(peer_id, side_fd, data_fd, yard.it,
                                                        engine.segment, may_use_tcp));
      });
}

}  // namespace elastic
