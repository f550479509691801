// The bindings of messages and windows between hosts. See relay/relay.h.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"
#include "relay/fifo_relay.h"
#include "relay/window_relay.h"

namespace elastic {
namespace {

namespace nb = nanobind;

using Memory = Held<RegisteredMemory>;
using MaybeMapping = std::optional<Held<Mapping>>;

// Dropping it does not end the relay, which owns the host memory that it uses.
struct RunningRelay {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Operation> operation;
  std::shared_ptr<WindowRelay> window{};
};

Relay::Route route_of(Engine& engine, uint32_t number, size_t streams) {
  engine.require_own_process();
  if (number >= UINT32_MAX - kFirstRelayLane) throw std::invalid_argument("no such relay lane");
  return {kFirstRelayLane + number, &engine.stripe_pool, streams};
}

RunningRelay start(Engine& engine, Generation& generation, std::shared_ptr<Relay> relay) {
  auto operation = std::make_shared<Operation>();
  operation->prepare_standing(std::make_shared<RankGroup>(generation.shared_from_this(), 0,
                                                          generation.rank, std::vector<int>()),
                              std::move(relay));
  engine.driver.submit(operation);
  engine.driver.start();
  return {engine.shared_from_this(), operation};
}

RunningRelay relay_fifo(Engine& engine, Generation& generation, uint32_t lane, size_t streams,
                        int peer, bool is_sender, Held<Mapping>& counters, uint32_t first_cell,
                        uint32_t cells, Memory& memory, MaybeMapping owner, bool mirrors_hosts) {
  if (peer < 0 || peer >= std::ssize(generation.peer_ids) || peer == generation.rank)
    throw std::invalid_argument("no such peer");
  const FifoRelay::Setting setting{peer,
                                   counters.it,
                                   {first_cell, cells, memory.it, owner ? owner->it : nullptr},
                                   mirrors_hosts};
  return start(engine, generation,
               FifoRelay::create(is_sender, route_of(engine, lane, streams), setting));
}

RunningRelay relay_window(Engine& engine, Generation& generation, uint32_t lane, size_t streams,
                          Held<Mapping>& queue, Memory& slots, Memory& array,
                          const std::vector<MaybeMapping>& counts) {
  if (counts.size() != generation.peer_ids.size() || !counts[generation.rank])
    throw std::invalid_argument("the counts do not fit the generation");
  WindowRelay::Setting setting{queue.it, slots.it, array.it, {}};
  for (const MaybeMapping& each : counts) setting.counts.push_back(each ? each->it : nullptr);
  const auto relay =
      std::make_shared<WindowRelay>(route_of(engine, lane, streams), std::move(setting));
  RunningRelay running = start(engine, generation, relay);
  running.window = relay;
  return running;
}

void wake(RunningRelay& relay) {
  if (!relay.engine->inherited()) relay.engine->segment->doorbell().ring();
}

}  // namespace

void bind_relays(nb::module_& m) {
  nb::class_<Held<Mapping>>(m, "Mapping")
      .def(nb::new_([](int fd, size_t bytes_min) {
        return Held<Mapping>{std::make_shared<Mapping>(fd, Mapping::kWritable, bytes_min)};
      }))
      .def_prop_ro("address", [](Held<Mapping>& mapping) {
        return reinterpret_cast<uintptr_t>(mapping->data());
      });
  nb::class_<RunningRelay>(m, "Relay")
      .def("done",
           [](RunningRelay& relay) { return relay.operation->state != Operation::kPending; })
      .def("wake", &wake)
      .def("close", [](RunningRelay& relay) {
        if (relay.window) relay.window->close();
        wake(relay);
      });
  m.def("fence", [] { std::atomic_thread_fence(std::memory_order_seq_cst); });
  m.def("has_rails", [](const Generation& generation, size_t rank) {
    const auto link = rank < generation.peer_ids.size() ? generation.shared_link(rank) : nullptr;
    return link && link->has_rails();
  });
  m.attr("FIFO_COUNTERS_BYTES") = sizeof(FifoCounters);
  m.def("relay_fifo", &relay_fifo, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
        nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  m.def("relay_window", &relay_window);
}

}  // namespace elastic
