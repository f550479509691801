// Plays a peer that sends anything, to the engine's real links.
//
// An input is a script: post a receive, send a frame or raw bytes, let some of them through, move
// to the next generation. Beyond what the sanitizers see, each slice that arrives must be the one
// that a plain reading of the peer's bytes puts in that place.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "engine.h"
#include "tcp_link.h"

namespace elastic {

// No script reduces, and the kernels would take longer to compile than all the rest.
void reduce(std::byte*, std::span<const std::byte* const>, size_t, DType, Reduction, uint32_t) {
  std::abort();
}

namespace {

using Bytes = std::vector<std::byte>;

constexpr uint64_t kOwnId = 10, kPeerId = 11;
constexpr uint32_t kFirstGeneration = 2, kLanes = 3, kRegion = Segment::kFirstRegion;
constexpr size_t kRegionBytes = 8192, kStreamBytesMax = 4 << 20;

struct Totals {
  size_t tcp = 0, shm = 0, refused = 0, notices = 0;
  ~Totals() {
    std::printf("tcp_slices %zu\nshm_slices %zu\nrefused %zu\nnotices %zu\n", tcp, shm, refused,
                notices);
  }
} g_totals;

void require(bool condition, const char* complaint) {
  if (!condition) std::fprintf(stderr, "%s\n", complaint), std::abort();
}

class Script {
 public:
  explicit Script(std::span<const uint8_t> bytes) : rest_(bytes) {}

  bool ended() const { return rest_.empty(); }
  uint8_t byte() { return ended() ? 0 : std::exchange(rest_, rest_.subspan(1)).front(); }

  // Mostly small, and else at the edge of a cell, of the read buffer or of the limit.
  uint32_t size() {
    constexpr uint32_t kEdges[] = {Cell::kInlineBytes, 8192 - sizeof(Header), 8192, 20000};
    const uint8_t choice = byte();
    if (choice == 255) return kSliceBytesMax - byte() % 2;
    return choice < 192 ? choice % 4 * 24 : kEdges[choice % 4] + choice / 4 % 3 - 1;
  }

  void sometimes_spoil(auto& value) {
    for (uint8_t choice = byte(); choice >= 224; choice = byte()) {
      const size_t at = byte() % sizeof value;
      reinterpret_cast<uint8_t*>(&value)[at] = byte();
    }
  }

 private:
  std::span<const uint8_t> rest_;
};

struct SocketPair {
  SocketPair() {
    int ends[2];
    checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), "socketpair");
    own = Descriptor(ends[0]), peer = Descriptor(ends[1]);
  }
  Descriptor own, peer;
};

// No two nearby offsets give the same bytes.
const Bytes& noise() {
  static const Bytes bytes = [] {
    Bytes made(2 * kSliceBytesMax);
    uint64_t state = 1;
    for (std::byte& each : made) each = std::byte((state = state * 6364136223846793005 + 1) >> 56);
    return made;
  }();
  return bytes;
}

// What the peer has sent. Its data is empty where the frame points at no memory of the peer's.
struct Frame {
  Header header;
  std::span<const std::byte> data;
};

class TcpPeer {
 public:
  explicit TcpPeer(const std::shared_ptr<Segment>&)
      : link(std::make_shared<TcpLink>(kPeerId, side_.own.fd(), data_.own.fd())) {}

  void send(const Header& header, Script& script) {
    append(std::as_bytes(std::span(&header, 1)));
    append(std::span(noise()).subspan(script.byte(), std::min(header.bytes, kSliceBytesMax)));
  }
  void meddle(Script& script) {
    const uint8_t choice = script.byte();
    if (choice == 255) shutdown(data_.peer.fd(), SHUT_WR);
    for (int count = choice % 64; count--;) stream_.push_back(std::byte{script.byte()});
  }
  void let_through(size_t bytes) {
    bytes = std::min(bytes, stream_.size() - written_);
    const ssize_t sent = ::send(data_.peer.fd(), stream_.data() + written_, bytes, MSG_NOSIGNAL);
    written_ += std::max<ssize_t>(sent, 0);
  }
  std::vector<Frame> frames() const {
    std::vector<Frame> found;
    for (auto rest = std::span(stream_).first(written_); rest.size() >= sizeof(Header);) {
      Header header;
      std::memcpy(&header, rest.data(), sizeof header);
      if (rest.size() - sizeof header < header.bytes) break;
      found.push_back({header, rest.subspan(sizeof header, header.bytes)});
      rest = rest.subspan(sizeof header + header.bytes);
    }
    return found;
  }

 private:
  void append(std::span<const std::byte> bytes) {
    if (stream_.size() < kStreamBytesMax) stream_.insert(stream_.end(), bytes.begin(), bytes.end());
  }

  SocketPair side_, data_;
  Bytes stream_;
  size_t written_ = 0;

 public:
  const std::shared_ptr<Link> link;
};

class ShmPeer {
 public:
  explicit ShmPeer(const std::shared_ptr<Segment>& own) {
    const ShmLink::Files files{side_.own.fd(), own_ring_.fd(), ring_file_.fd(), segment().fd(),
                               segment().doorbell().fd()};
    link = std::make_shared<ShmLink>(kPeerId, files, own, [] {});
    link->on_region_notice({.kind = Notice::kRegionOffered, .region = kRegion}, region().file);
  }

  void send(const Header& header, Script& script) {
    if (frames_.size() == Ring::kCells) return;
    Cell& cell = ring().cells[frames_.size()];
    const uint8_t choice = script.byte();
    cell.header = header;
    cell.place = choice % 3;
    script.sometimes_spoil(cell.place);
    std::span<const std::byte> memory;
    if (cell.place == Cell::kInline) {
      std::memcpy(cell.bytes, noise().data() + choice, sizeof cell.bytes);
      memory = cell.bytes;
    } else {
      if (cell.place == Cell::kArena)
        memory = {reinterpret_cast<std::byte*>(&segment().bulletin()), Segment::kBytes};
      if (cell.place == kRegion) memory = {region().memory.data(), kRegionBytes};
      const uint64_t at_the_end = memory.size() - header.bytes + choice / 3 % 3 - 1;
      cell.offset = choice < 128 ? Segment::kArenaOffset + choice : at_the_end;
      script.sometimes_spoil(cell.offset);
      memory = memory.subspan(std::min(cell.offset, memory.size()));
    }
    frames_.push_back({header, memory.first(memory.size() < header.bytes ? 0 : header.bytes)});
  }
  void meddle(Script& script) {
    uint64_t consumed = script.byte();
    script.sometimes_spoil(consumed);
    ring().consumed = consumed;
    link->collect_loans();
    const auto kind = static_cast<Notice::Kind>(Notice::kRegionOffered + script.byte() % 5);
    link->on_region_notice({.kind = kind, .region = kRegion}, Descriptor());
  }
  void let_through(size_t cells) {
    for (; cells-- && stamped_ < frames_.size(); ++stamped_)
      ring().cells[stamped_].stamp = stamped_ + 1;
  }
  std::vector<Frame> frames() const { return {frames_.begin(), frames_.begin() + stamped_}; }

  std::shared_ptr<ShmLink> link;

 private:
  static Segment& segment() {
    static Segment shared;
    static const bool filled =
        std::memcpy(reinterpret_cast<std::byte*>(&shared.bulletin()) + Segment::kArenaOffset,
                    noise().data(), noise().size());
    return (void)filled, shared;
  }
  static const Region& region() {
    static const Region shared(kRegion, kRegionBytes);
    static const bool filled = std::memcpy(shared.memory.data(), noise().data() + 7, kRegionBytes);
    return (void)filled, shared;
  }
  Ring& ring() const { return *reinterpret_cast<Ring*>(ring_.data()); }

  SocketPair side_;
  Descriptor own_ring_ = Descriptor::shared_memory("own", sizeof(Ring));
  Descriptor ring_file_ = Descriptor::shared_memory("peer", sizeof(Ring));
  Mapping ring_{ring_file_.fd(), Mapping::kWritable, sizeof(Ring)};
  std::vector<Frame> frames_;
  size_t stamped_ = 0;
};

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
          peer_.let_through(choice % 2 ? kStreamBytesMax : script.byte());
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
    receive.incoming = {.expected = header, .link = &link(), .landing = receive.memory.get()};
    link().expect(receive.incoming);
  }

  void send(uint32_t lane, Script& script) {
    Header header = next_header(lane, sent_[lane], script);
    if (const uint8_t choice = script.byte(); choice >= 208) {
      header.generation += choice % 2 ? 1 : -1;
      --sent_[lane];
    }
    script.sometimes_spoil(header);
    peer_.send(header, script);
  }

  void check_arrivals() {
    std::erase_if(receives_, [this](const std::unique_ptr<Receive>& receive) {
      if (!receive->incoming.arrived) return false;
      // After a mismatch, places in a lane no longer count, but the memory must still be there.
      const Bytes got(receive->incoming.data,
                      receive->incoming.data + receive->incoming.expected.bytes);
      if (!generation_->stopped()) require_sent(*receive, got);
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
    script.sometimes_spoil(notice);
    send(side.peer.fd(), &notice, sizeof notice - (script.byte() == 255), MSG_NOSIGNAL);
  }
  shutdown(side.peer.fd(), SHUT_WR);
  while (!link->health.broken && !link->health.closed) usleep(20);
  generation->share_mismatch();
  generation->check_for_deserters();
  engine->forget();
}

}  // namespace
}  // namespace elastic

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace elastic;
  Script script({data, size});
  if (const uint8_t choice = script.byte() % 8; choice < 5) {
    Receiver<TcpPeer>(g_totals.tcp).play(script);
  } else if (choice < 7) {
    Receiver<ShmPeer>(g_totals.shm).play(script);
  } else {
    play_notices(script);
  }
  return 0;
}
