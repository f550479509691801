// Plays a peer that sends anything, to the engine's real links.
//
// An input is a script: post a receive, send a frame or raw bytes, let some of them through, move
// to the next generation. Beyond what the sanitizers see, each slice that arrives must be the one
// that a plain reading of the peer's bytes puts in that place.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "core/engine.h"
#include "peers.h"

namespace elastic {

// No script reduces, and the kernels would take longer to compile than all the rest.
void reduce(std::byte*, std::span<const std::byte* const>, size_t, DType, Reduction, uint32_t) {
  std::abort();
}

void average(std::byte*, std::span<const std::byte* const>, std::span<const uint32_t>, size_t,
             DType, bool) {
  std::abort();
}

namespace {

using namespace fuzz;

struct Totals {
  size_t tcp = 0, rdma = 0, shm = 0, refused = 0, notices = 0;
  ~Totals() {
    std::printf("tcp_slices %zu\nrdma_slices %zu\nshm_slices %zu\nrefused %zu\nnotices %zu\n", tcp,
                rdma, shm, refused, notices);
  }
} g_totals;

void require(bool condition, const char* complaint) {
  if (!condition) std::fprintf(stderr, "%s\n", complaint), std::abort();
}

// The receiving rank. Each receive has memory of its own, which is freed with its generation.
template <class Peer>
class Receiver {
 public:
  explicit Receiver(size_t& slices) : slices_(slices) {
    link().traffic = &traffic_;
    begin(kFirstGeneration);
  }

  void play(Script& script) {
    while (!script.ended() && !link().health.broken) {
      switch (const uint8_t choice = script.byte(); choice % 8) {
        case 0:
        case 1:
          post(choice / 8 % kLanes, script);
          break;
        case 2:
        case 3:
          send(choice / 8 % kLanes, script);
          break;
        case 4:
          peer_.meddle(script);
          break;
        case 5:
          if (choice < 64) begin(generation_->number + 1);
          break;
        default:
          peer_.let_through(choice % 2 ? kStreamBytesMax : script.byte(), script);
          link().progress();
          check_arrivals();
      }
    }
    g_totals.refused += link().health.broken;
  }

 private:
  struct Receive {
    Incoming incoming;
    std::unique_ptr<std::byte[]> memory;
    size_t place_in_lane;
  };

  Link& link() { return *peer_.link; }

  void begin(uint32_t number) {
    link().reset(nullptr, -1);
    receives_.clear();
    posted_ = sent_ = {};
    generation_ = std::make_shared<Generation>(number, 0, std::vector{kOwnId, kPeerId}, false,
                                               own_segment(), events_, recorder());
    generation_->attach(peer_.link);
    generation_->link(1);
  }

  // The n-th frame of a lane has one size for both sides, or few would ever match.
  Header next_header(uint32_t lane, uint32_t& count, Script& script) {
    if (sizes_[lane].size() == count) sizes_[lane].push_back(script.size());
    Header header{};
    header.generation = generation_->number;
    header.chunk_bytes = header.bytes = sizes_[lane][count];
    header.call.lane = lane;
    header.call.number = ++count;
    return header;
  }

  void post(uint32_t lane, Script& script) {
    Receive& receive = *receives_.emplace_back(std::make_unique<Receive>());
    receive.place_in_lane = posted_[lane];
    const Header header = next_header(lane, posted_[lane], script);
    receive.memory = std::make_unique_for_overwrite<std::byte[]>(header.bytes);
    receive.incoming = {.expected = header, .link = &link(), .destination = receive.memory.get()};
    link().expect(receive.incoming);
  }

  void send(uint32_t lane, Script& script) {
    Header header = next_header(lane, sent_[lane], script);
    if (const uint8_t choice = script.byte(); choice >= 208) {
      header.generation += choice % 2 ? 1 : -1;
      --sent_[lane];
    }
    script.sometimes_corrupt(header);
    peer_.send(header, script);
  }

  void check_arrivals() {
    std::erase_if(receives_, [this](const std::unique_ptr<Receive>& receive) {
      if (!receive->incoming.arrived) return false;
      // After a mismatch, places in a lane no longer count, but the memory must still be there.
      const Bytes got(receive->incoming.data,
                      receive->incoming.data + receive->incoming.expected.bytes);
      if (!generation_->stopped() && peer_.faithful) require_sent(*receive, got);
      link().release(receive->incoming);
      return true;
    });
  }

  void require_sent(const Receive& receive, const Bytes& got) {
    const Header& wanted = receive.incoming.expected;
    auto frames = peer_.frames();
    std::erase_if(frames, [&](const Frame& frame) {
      return frame.header.generation != wanted.generation ||
             frame.header.call.lane != wanted.call.lane;
    });
    require(receive.place_in_lane < frames.size(), "a slice arrived that was never sent");
    const auto& [header, data] = frames[receive.place_in_lane];
    require(header.call.number == wanted.call.number && header.chunk_bytes == wanted.chunk_bytes &&
                header.call.signature.elements == wanted.call.signature.elements,
            "a slice of another call arrived");
    require(data.size() == got.size() &&
                (got.empty() || !std::memcmp(data.data(), got.data(), got.size())),
            "a slice arrived with other bytes than were sent");
    ++slices_;
  }

  static const std::shared_ptr<Segment>& own_segment() {
    static const auto segment = std::make_shared<Segment>();
    return segment;
  }

  static const std::shared_ptr<Recorder>& recorder() {
    static const auto shared = std::make_shared<Recorder>();
    return shared;
  }

  size_t& slices_;
  Traffic traffic_;
  const std::shared_ptr<Events> events_ = std::make_shared<Events>();
  Peer peer_{own_segment()};
  std::shared_ptr<Generation> generation_;
  std::vector<std::unique_ptr<Receive>> receives_;
  std::array<uint32_t, kLanes> posted_{}, sent_{};
  std::array<std::vector<uint32_t>, kLanes> sizes_;
};

// The side channel is read by the engine's own thread, which must get to its end.
void play_notices(Script& script) {
  static const auto engine = Engine::create();
  SocketPair side, data;
  const auto generation = engine->begin(kFirstGeneration, 0, {kOwnId, kPeerId}, false, 1000);
  generation->enter(kCollectives, -1, {});
  engine->attach_tcp(kPeerId, side.own.fd(), data.own.fd());
  const auto link = generation->links().front();
  for (int count = 0; count < 64 && !script.ended(); ++count, ++g_totals.notices) {
    Notice notice{.kind = static_cast<Notice::Kind>(script.byte() % 16)};
    notice.generation = kFirstGeneration - 1 + script.byte() % 3;
    notice.fault.kind = static_cast<Fault::Kind>(script.byte() % 16);
    notice.call.number = notice.fault.call.number = 1;
    script.sometimes_corrupt(notice);
    send(side.peer.fd(), &notice, sizeof notice - (script.byte() == 255), MSG_NOSIGNAL);
  }
  shutdown(side.peer.fd(), SHUT_WR);
  while (!link->health.broken && !link->health.closed) usleep(20);
  generation->share_mismatch();
  generation->check_for_departed_peers();
  engine->forget();
}

}  // namespace
}  // namespace elastic

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace elastic;
  Script script({data, size});
  if (const uint8_t choice = script.byte() % 8; choice < 3) {
    Receiver<TcpPeer>(g_totals.tcp).play(script);
  } else if (choice < 5) {
    Receiver<RdmaPeer>(g_totals.rdma).play(script);
  } else if (choice < 7) {
    Receiver<ShmPeer>(g_totals.shm).play(script);
  } else {
    play_notices(script);
  }
  return 0;
}
