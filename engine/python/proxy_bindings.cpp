// The bindings of proxy calls. See core/proxy.h.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "core/stripe_pool.h"
#include "python/bindings.h"
#include "python/conversions.h"
#include "transport/tcp_link.h"

namespace elastic {
namespace {

namespace nb = nanobind;

// Engine threads drop their pointers without the GIL, so Python holds these and does not own them.
struct HeldStaging {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<StagingBuffers> staging;
  std::shared_ptr<StripePool> pool;

  ~HeldStaging() { engine->unshare(staging->region->id); }
};

struct HeldRounds {
  std::shared_ptr<const RankGroup> group;
  std::shared_ptr<const Rounds> rounds;
};

struct ProxyCall {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Operation> operation;
  std::shared_ptr<StripePool> pool;  // It must outlive the operation.

  // The memory of the kernel's fault flag may be freed along with this object.
  ~ProxyCall() { cancel_if_pending(*engine, *operation); }
};

void require_room(const StagingBuffers& staging, const Rounds& rounds) {
  for (const auto* parts : {&rounds.plan->input, &rounds.plan->output}) {
    size_t bytes = 0;
    for (const uint32_t part : *parts) {
      bytes += rounds.bytes_of(part, 0);
      if (bytes > (rounds.on_device[part] ? staging.device_buffer_bytes() : staging.buffer_bytes))
        throw std::invalid_argument("a round does not fit a staging buffer");
    }
  }
}

HeldRounds make_rounds(Generation& generation, uint32_t id, int rank, std::vector<int> members,
                       nb::handle plan, size_t slice_bytes, nb::handle barrier, uint64_t count,
                       size_t stripes, std::vector<uint64_t> part_bytes,
                       std::vector<uint64_t> piece_bytes, const std::vector<uint32_t>& on_device,
                       bool in_place, uint32_t input_weight) {
  auto rounds =
      std::make_shared<Rounds>(to_plan(plan, slice_bytes, rank, members.size()),
                               to_plan(barrier, slice_bytes, rank, members.size()), count, stripes,
                               std::move(part_bytes), std::move(piece_bytes), std::vector<bool>());
  const size_t parts = rounds->plan->parts;
  if (!count || !stripes || stripes > kStripesMax || rounds->part_bytes.size() != parts ||
      rounds->piece_bytes.size() != parts || rounds->barrier->parts) {
    throw std::invalid_argument("the rounds do not fit the plan");
  }
  rounds->in_place = in_place;
  rounds->input_weight = input_weight;
  rounds->on_device.resize(parts);
  for (const uint32_t part : on_device) rounds->on_device.at(part) = true;
  return {std::make_shared<RankGroup>(generation.shared_from_this(), id, rank, std::move(members)),
          std::move(rounds)};
}

std::vector<int> peers_on_rails(const HeldRounds& held) {
  const Generation& generation = *held.group->generation;
  std::set<int> ranks;
  for (const auto& link : generation.links()) {
    if (link->has_rails()) ranks.insert(generation.rank_of(link->peer_id));
  }
  std::vector<int> peers = held.rounds->plan->peers;
  std::erase_if(peers, [&](int peer) { return !ranks.contains(held.group->members[peer]); });
  return peers;
}

HeldStaging* make_staging(Engine& engine, size_t depth, size_t buffer_bytes) {
  auto region = engine.share(StagingBuffers::kFirstOffset + 2 * depth * buffer_bytes);
  // A forked child has none of the threads, and would wait for them for ever.
  const std::shared_ptr<StripePool> pool(new StripePool,
                                         [forks = forks_so_far()](StripePool* pool) {
                                           if (forks == forks_so_far()) delete pool;
                                         });
  return new HeldStaging{engine.shared_from_this(),
                         std::make_shared<StagingBuffers>(std::move(region), depth, buffer_bytes),
                         pool};
}

ProxyCall* submit(HeldStaging& held, HeldRounds& call, const SignatureFields& signature,
                  uint64_t first_ticket, uintptr_t fault, bool overlapped, double timeout) {
  held.engine->require_own_process();
  require_room(*held.staging, *call.rounds);
  auto operation = std::make_shared<Operation>();
  operation->prepare(call.group, to_signature(signature), timeout,
                     std::make_shared<ProxyOp>(held.staging, call.rounds, first_ticket,
                                               reinterpret_cast<uint64_t*>(fault), overlapped));
  std::unique_ptr<ProxyCall> proxy_call(new ProxyCall{held.engine, operation, held.pool});
  held.engine->driver.submit(operation);
  held.engine->driver.start();
  for (size_t stripe = 1; stripe < call.rounds->stripes; ++stripe) {
    auto further = std::make_unique<Operation>();
    further->prepare(*operation, stripe);
    held.pool->submit(stripe, std::move(further));
  }
  return proxy_call.release();
}

std::shared_ptr<TcpLink> tcp_link(const Generation& generation, int rank) {
  return std::dynamic_pointer_cast<TcpLink>(generation.shared_link(rank));
}

}  // namespace

void bind_proxy(nb::module_& m) {
  nb::class_<HeldRounds>(m, "Rounds")
      .def(nb::new_(&make_rounds))
      .def("peers_on_rails", &peers_on_rails)
      .def_prop_ro("peers", [](HeldRounds& held) { return held.rounds->plan->peers; });
  bind_handle<ProxyCall>(m, "ProxyCall").def("wait", [](ProxyCall& call, double seconds) {
    return wait_for(*call.engine, *call.operation, seconds);
  });
  nb::class_<HeldStaging>(m, "StagingBuffers")
      .def(nb::new_(&make_staging))
      .def_prop_ro("address",
                   [](HeldStaging& held) {
                     return reinterpret_cast<uintptr_t>(held.staging->region->memory.data());
                   })
      .def("add_device_send_buffers",
           [](HeldStaging& held, Held<DeviceRegion>& region) { held.staging->device = region.it; })
      .def("submit", &submit);
  m.def("has_stripe", [](const Generation& generation, int rank, size_t number) {
    const auto link = tcp_link(generation, rank);
    return link && link->stripe(number);
  });
  m.def("attach_stripe", [](const Generation& generation, int rank, size_t number, int fd) {
    const auto link = number && number < kStripesMax ? tcp_link(generation, rank) : nullptr;
    if (link) link->add_stripe(number, fd);
    return link != nullptr;
  });
}

}  // namespace elastic
