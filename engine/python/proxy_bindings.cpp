// The bindings of calls between hosts. See proxy/pipeline.h and cuda/pipeline_launch.h.
#include <fcntl.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "cuda/pipeline_launch.h"
#include "proxy/pipeline.h"
#include "python/bindings.h"
#include "python/conversions.h"
#include "transport/tcp_link.h"

namespace elastic {
namespace {

namespace nb = nanobind;

// These follow the named tuples of elastic_comm/cuda/internode/schedule.py.
using ExtentFields = std::tuple<uint64_t, uint64_t, uint64_t>;
using PlaceFields =
    std::tuple<uint32_t, uint64_t, uint64_t, uint32_t, uint64_t, uint32_t, uint32_t, int>;
using MoveFields =
    std::tuple<PlaceFields, std::vector<PlaceFields>, ExtentFields, uint32_t, uint32_t>;
using AfterFields = std::vector<std::tuple<uint32_t, uint32_t>>;
using StepFields = std::tuple<uint32_t, AfterFields, std::vector<MoveFields>, uint32_t, uint32_t,
                              uint32_t, bool, bool>;
using TransferFields =
    std::tuple<uint32_t, AfterFields, uint32_t, int, uint8_t, PlaceFields, ExtentFields>;

Place to_place(const PlaceFields& fields) {
  const auto& [area, offset, stride, depth, pitch, count, shift, buffer] = fields;
  return {area, offset, stride, depth, pitch, count, shift};
}

Node to_node(uint32_t rounds, const AfterFields& after, size_t nodes) {
  Node node{rounds, {}};
  for (const auto& [other, lag] : after) {
    if (other >= nodes) throw std::invalid_argument("a node comes after one that is not there");
    node.after.push_back({other, lag});
  }
  if (!rounds) throw std::invalid_argument("a node has no round");
  return node;
}

Step to_step(const StepFields& fields, size_t nodes) {
  const auto& [rounds, after, moves, level, stream, blocks, is_gated, uses_copy_engine] = fields;
  Step step{to_node(rounds, after, nodes), {}, level, stream, blocks, is_gated, uses_copy_engine};
  for (const auto& [target, sources, extent, rows, divisor] : moves) {
    step.moves.push_back(
        {to_place(target), {}, std::make_from_tuple<Extent>(extent), rows, divisor});
    std::ranges::transform(sources, std::back_inserter(step.moves.back().sources), to_place);
  }
  return step;
}

// Engine threads drop their pointers without the GIL, so Python holds these and does not own them.
struct HeldSchedule {
  std::shared_ptr<const RankGroup> group;
  std::shared_ptr<const Schedule> schedule;
  std::shared_ptr<const Plan> barrier;
  size_t streams;
  size_t network_bytes;
};

HeldSchedule make_schedule(Generation& generation, uint32_t id, int rank, std::vector<int> members,
                           const std::vector<StepFields>& steps,
                           const std::vector<TransferFields>& transfers, bool is_resident,
                           nb::handle barrier, size_t streams) {
  auto schedule = std::make_shared<Schedule>();
  const size_t nodes = steps.size() + transfers.size();
  schedule->is_resident = is_resident;
  for (const StepFields& fields : steps) schedule->steps.push_back(to_step(fields, nodes));
  const auto has_too_many_blocks = [&](const Step& step) {
    return is_resident && step.blocks > Schedule::kBlocksMax;
  };
  if (steps.size() > Schedule::kStepsMax ||
      std::ranges::any_of(schedule->steps, has_too_many_blocks))
    throw std::invalid_argument("the steps do not fit the counters");
  std::set<int> peers;
  size_t network_bytes = 0;
  for (const auto& [rounds, after, kind, peer, tag, place, extent] : transfers) {
    const Transfer& transfer = schedule->transfers.emplace_back(
        to_node(rounds, after, nodes), Transfer::Kind{kind}, members.at(peer), tag, to_place(place),
        std::make_from_tuple<Extent>(extent));
    peers.insert(transfer.peer);
    if (kind != Transfer::kPut && kind != Transfer::kReceive) continue;
    if (transfer.place.area != Place::kNetwork || !transfer.place.depth)
      throw std::invalid_argument("a put needs a buffer that the network can reach");
    network_bytes = std::max<size_t>(
        network_bytes, transfer.place.offset_in(transfer.place.depth - 1) + transfer.extent.piece);
  }
  schedule->peers.assign(peers.begin(), peers.end());
  auto plan = barrier.is_none() ? nullptr : to_plan(barrier, kLineBytes * 64, rank, members.size());
  return {std::make_shared<RankGroup>(generation.shared_from_this(), id, rank, std::move(members)),
          std::move(schedule), std::move(plan), streams, network_bytes};
}

std::vector<int> peers_of(const HeldSchedule& held) {
  std::set<int> ranks(held.schedule->peers.begin(), held.schedule->peers.end());
  for (const int peer : held.barrier ? held.barrier->peers : std::vector<int>())
    ranks.insert(held.group->members[peer]);
  return {ranks.begin(), ranks.end()};
}

std::vector<int> peers_without_rails(const HeldSchedule& held) {
  const Generation& generation = *held.group->generation;
  std::set<int> ranks;
  for (const Transfer& transfer : held.schedule->transfers) {
    if (transfer.kind == Transfer::kPut || transfer.kind == Transfer::kReceive)
      ranks.insert(transfer.peer);
  }
  for (const auto& link : generation.links()) {
    const int rank = generation.rank_of(link->peer_id);
    if (ranks.contains(rank) && link->has_rails()) ranks.erase(rank);
  }
  return {ranks.begin(), ranks.end()};
}

// All that the engine needs to run its half of a call, once or at each replay of a graph.
struct Submission {
  std::shared_ptr<Operation> submit(Engine& engine, bool is_replay) const {
    auto operation = std::make_shared<Operation>();
    auto pipeline = std::make_shared<Pipeline>(Pipeline::Setting{
        held.schedule, counters, network, &engine.stripe_pool, held.streams, token, is_replay});
    operation->prepare(held.group, signature, timeout, std::move(pipeline), held.barrier,
                       overlapped);
    engine.driver.submit(operation);
    engine.driver.start();
    return operation;
  }

  HeldSchedule held;
  std::shared_ptr<Counters> counters;
  std::shared_ptr<const RegisteredMemory> network;
  Signature signature;
  double timeout;
  bool overlapped;
  uint64_t token;
};

// A graph may be replayed at any time, even after its communicator has closed. So it holds only a
// token, and this is never destroyed.
struct Replays {
  static Replays& all() {
    static auto* const replays = new Replays;
    return *replays;
  }

  // On a thread of CUDA's.
  static void on_replay(void* token) {
    std::lock_guard lock(all().mutex);
    const auto found = all().by_token.find(reinterpret_cast<uintptr_t>(token));
    if (found == all().by_token.end()) return;
    const auto& [engine, submission] = found->second;
    try {
      submission.submit(*engine, true);
    } catch (const std::bad_alloc&) {
      submission.held.group->generation->revoke_as_culprit(Fault::kOutOfMemory);
      submission.counters->release();
    }
  }

  std::mutex mutex;
  std::map<uint64_t, std::pair<std::shared_ptr<Engine>, Submission>> by_token;
};

struct ProxyCall {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Operation> operation;
  uint64_t token;

  ~ProxyCall() { cancel_if_pending(*engine, *operation); }
};

struct HeldCounters {
  Submission submission(HeldSchedule& held, Held<RegisteredMemory>& network,
                        const SignatureFields& signature, bool overlapped, double timeout) const {
    static std::atomic<uint64_t> tokens{0};
    engine->require_own_process();
    if (held.network_bytes > network->bytes)
      throw std::invalid_argument("the schedule does not fit the network's buffers");
    return {held, counters, network.it, to_signature(signature), timeout, overlapped, ++tokens};
  }

  // No call may be pending. A later replay passes its gates, and leaves its token in `turn`.
  void retire() const {
    std::lock_guard lock(Replays::all().mutex);
    std::erase_if(Replays::all().by_token,
                  [this](const auto& entry) { return entry.second.second.counters == counters; });
    counters->release();
    counters->page().turn = 0;
  }

  std::shared_ptr<Engine> engine;
  std::shared_ptr<Counters> counters;
};

ProxyCall* submit(HeldCounters& own, HeldSchedule& held, Held<RegisteredMemory>& network,
                  const SignatureFields& signature, bool overlapped, double timeout) {
  const Submission submission = own.submission(held, network, signature, overlapped, timeout);
  return new ProxyCall{own.engine, submission.submit(*own.engine, false), submission.token};
}

uint64_t submit_at_replays(HeldCounters& own, HeldSchedule& held, Held<RegisteredMemory>& network,
                           const SignatureFields& signature, cuda::Stream stream, double timeout) {
  const Submission submission = own.submission(held, network, signature, false, timeout);
  {
    std::lock_guard lock(Replays::all().mutex);
    Replays::all().by_token.try_emplace(submission.token, own.engine, submission);
  }
  cuda::call_on_host(stream, &Replays::on_replay, reinterpret_cast<void*>(submission.token));
  return submission.token;
}

void queue(HeldSchedule& held, std::vector<uint64_t> bases, uintptr_t counters, uintptr_t function,
           uintptr_t layouts, std::vector<cuda::Stream> streams, std::vector<cuda::Event> events,
           uint64_t token, uint64_t ticket, double timeout) {
  const PipelineLaunch launch{std::move(bases),  counters, function, layouts, std::move(streams),
                              std::move(events), token,    ticket,   timeout};
  cuda::without_gil([&] { queue_pipeline(*held.schedule, launch); });
}

// A stripe sends no notices, so its one connection is passed as the side channel too.
bool attach_stripe(const Generation& generation, int rank, size_t number, int fd) {
  const auto link = generation.shared_link(rank);
  if (!link || link->is_shared_memory() || number >= kStripesMax) return false;
  checked(fcntl(fd, F_SETFL, O_NONBLOCK), "fcntl");
  auto stripe = std::make_shared<TcpLink>(link->peer_id, fd, fd);
  stripe->traffic = link->traffic;
  link->stripes.add(number, std::move(stripe));
  return true;
}

}  // namespace

void bind_proxy(nb::module_& m) {
  nb::class_<HeldSchedule>(m, "Schedule")
      .def(nb::new_(&make_schedule), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def_prop_ro("peers", &peers_of)
      .def_prop_ro("fits_one_kernel",
                   [](HeldSchedule& held) { return fits_one_kernel(*held.schedule); })
      .def("peers_without_rails", &peers_without_rails)
      .def("queue", &queue);
  bind_handle<ProxyCall>(m, "ProxyCall")
      .def_ro("token", &ProxyCall::token)
      .def("wait", [](ProxyCall& call, double seconds) {
        return wait_for(*call.engine, *call.operation, seconds);
      });
  auto counters = nb::class_<HeldCounters>(m, "Counters");
  counters.attr("BYTES") = Counters::kBytes;
  counters.attr("LEFT_OFFSET") = offsetof(Counters::Page, left);
  counters.attr("VERIFIED_OFFSET") = offsetof(Counters::Page, verified);
  counters
      .def(nb::new_([](Engine& engine, uintptr_t kernel_fault) {
        const auto* word = reinterpret_cast<const std::atomic<uint64_t>*>(kernel_fault);
        return HeldCounters{engine.shared_from_this(), std::make_shared<Counters>(word)};
      }))
      .def_prop_ro(
          "address",
          [](HeldCounters& own) { return reinterpret_cast<uintptr_t>(&own.counters->page()); })
      .def_prop_ro("turn", [](HeldCounters& own) { return own.counters->page().turn.load(); })
      .def_prop_ro("left", [](HeldCounters& own) { return own.counters->page().left.load(); })
      .def_prop_ro("calls_overlapped",
                   [](HeldCounters& own) { return own.counters->calls_overlapped.load(); })
      .def_prop_ro("replays_pending",
                   [](HeldCounters& own) { return own.counters->replays_pending.load(); })
      .def("report_to",
           [](HeldCounters& own, uint64_t rank_state, uint64_t status) {
             own.counters->page().rank_state = rank_state;
             own.counters->page().status = status;
           })
      .def("retire", &HeldCounters::retire)
      .def("submit", &submit)
      .def("submit_at_replays", &submit_at_replays);
  m.def("has_stripe", [](const Generation& generation, int rank, size_t number) {
    const auto link = generation.shared_link(rank);
    return link && link->stripes.has(number);
  });
  m.def("attach_stripe", &attach_stripe);
}

}  // namespace elastic
