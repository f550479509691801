#include "transport/rdma/rail.h"

#include <arpa/inet.h>
#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <system_error>

#include "telemetry/recorder.h"

namespace elastic {
namespace {

constexpr int kCompletionsPerPoll = 32;
// The id of a piece's write is its position.
constexpr uint64_t kReceiveId = ~uint64_t{0}, kUntrackedId = kReceiveId - 1,
                   kUnsignalledId = kReceiveId - 2;
// With 7, Soft-RoCE would retry for ever.
constexpr uint8_t kRetries = 6;
constexpr uint8_t kRetryForEver = 7, kNotReady640Microseconds = 12;
constexpr std::chrono::milliseconds kDrain{100};
// Symmetric memory is pinned one window at a time, so that no call stalls on a large array.
constexpr size_t kPinnedWindowBytes = 8 << 20;

const VerbsLibrary& ibv() { return VerbsLibrary::get(); }

}  // namespace

// Destroyed from the last member to the first, so that the rings outlive the device's access.
struct Rail::Queues {
  Queues(std::shared_ptr<VerbsDevice> opened, std::shared_ptr<Rings> shared)
      : device(std::move(opened)),
        rings(std::move(shared)),
        out(device, rings->out(), rings->half_bytes, Registration::kSource),
        in(device, rings->in(), rings->half_bytes, Registration::kRing),
        channel(owned(ibv().create_comp_channel(device->context()), ibv().destroy_comp_channel,
                      "cannot make a completion channel")),
        completions(
            owned(ibv().create_cq(device->context(), static_cast<int>(kSendsMax + rings->receives),
                                  nullptr, channel.get(), 0),
                  ibv().destroy_cq, "cannot make a completion queue")),
        pair(make_pair()) {
    checked(fcntl(channel->fd, F_SETFL, O_NONBLOCK), "fcntl");
  }

  VerbsOwner<verbs::QueuePair> make_pair() {
    verbs::QueuePairShape shape{};
    shape.send_completions = shape.receive_completions = completions.get();
    shape.capacity = {kSendsMax, static_cast<uint32_t>(rings->receives), 1, 1, 0};
    shape.type = verbs::kReliableConnection;
    return owned(ibv().create_qp(device->domain(), &shape), ibv().destroy_qp,
                 "cannot make a queue pair");
  }

  const std::shared_ptr<VerbsDevice> device;
  const std::shared_ptr<Rings> rings;
  const Registration out, in;
  const VerbsOwner<verbs::Channel> channel;
  const VerbsOwner<verbs::CompletionQueue> completions;
  const VerbsOwner<verbs::QueuePair> pair;
};

Rail::Rail(std::shared_ptr<VerbsDevice> device, std::shared_ptr<Rings> rings, Options options)
    : options_(options), queues_(std::make_shared<Queues>(device, rings)) {
  verbs::PortAttributes port{};
  check_verb(ibv().query_port(device->context(), options.port, &port), "cannot query the port");
  // A random start keeps out packets that were meant for an earlier pair of the same number.
  own_ = {queues_->pair->number,
          std::random_device()() & 0xffffff,
          port.lid,
          port.mtu,
          reinterpret_cast<uint64_t>(rings->in()),
          queues_->in.remote_key(),
          (port.flags & verbs::kPortNeedsGid) != 0,
          device->id};
  verbs::Attributes attributes{};
  attributes.state = verbs::kInit;
  attributes.port = options.port;
  attributes.partition = options.partition;
  attributes.access = verbs::kRemoteWrite | verbs::kRemoteRead;
  modify(attributes, verbs::kPartition | verbs::kPort | verbs::kAccess, "cannot use the port");
  for (size_t i = 0; i < rings->receives; i += kCompletionsPerPoll)
    post_receives(kCompletionsPerPoll);
}

void Rail::modify(verbs::Attributes attributes, int mask, const char* what) {
  check_verb(ibv().modify_qp(queues_->pair.get(), &attributes, mask | verbs::kState), what);
}

void Rail::connect(const Endpoint& peer, const std::array<uint8_t, 16>& peer_gid,
                   bool same_subnet) {
  peer_ = peer;
  verbs::Attributes attributes{};
  attributes.state = verbs::kReadyToReceive;
  attributes.mtu = std::min(own_.mtu, peer.mtu);
  attributes.peer_number = peer.number;
  attributes.receive_sequence = peer.sequence;
  attributes.reads_in = attributes.reads_out = 1;
  attributes.not_ready_timer = kNotReady640Microseconds;
  attributes.route.port = options_.port;
  attributes.route.peer_lid = peer.lid;
  attributes.route.service_level = options_.service_level;
  if (!same_subnet || own_.needs_gid || peer.needs_gid) {
    attributes.route.is_global = 1;
    attributes.route.global = {peer_gid, 0, options_.gid_index, 255, options_.traffic_class};
  }
  modify(attributes,
         verbs::kRoute | verbs::kMtu | verbs::kPeerNumber | verbs::kReceiveSequence |
             verbs::kReadsIn | verbs::kNotReadyTimer,
         "cannot find a route to the peer");
  attributes.state = verbs::kReadyToSend;
  attributes.send_sequence = own_.sequence;
  attributes.timeout = options_.timeout;
  attributes.retries = kRetries;
  attributes.not_ready_retries = kRetryForEver;
  modify(attributes,
         verbs::kSendSequence | verbs::kReadsOut | verbs::kRetries | verbs::kNotReadyRetries |
             verbs::kTimeout,
         "cannot connect a queue pair");
}

void Rail::begin_proof() {
  const Rings& rings = *queues_->rings;
  verbs::Span source{reinterpret_cast<uint64_t>(rings.out() + rings.bytes), Rings::kProofBytes,
                     queues_->out.local_key()};
  submit(request_for(kUntrackedId, &source, rings.bytes, {}));
}

void Rail::begin_trial(const RegisteredMemory& memory, size_t offset) {
  const Rings& rings = *queues_->rings;
  const Registration* registration = memory.with(*queues_->device);
  if (!registration) return fail("the memory is not registered");
  const verbs::Span proof{reinterpret_cast<uint64_t>(rings.out() + rings.bytes), Rings::kProofBytes,
                          queues_->out.local_key()};
  verbs::Span there{reinterpret_cast<uint64_t>(memory.data + offset), Rings::kProofBytes,
                    registration->local_key()};
  write_and_flush(kUntrackedId, proof, there.address, registration->remote_key());
  auto back = request_for(kUntrackedId, &there, rings.bytes, {});
  back.flags |= verbs::kAfterReads;
  submit(back);
}

// The peer sends nothing until it hears the outcome, so any completion is that of the proof.
bool Rail::proof_has_ended() {
  verbs::Completion done;
  if (failure || !sends_) return true;
  const int count = queues_->device->context()->poll(queues_->completions.get(), 1, &done);
  if (count < 0) fail("the completion queue broke");
  if (count > 0) {
    if (done.id != kUnsignalledId) --sends_;
    if (done.status) fail(ibv().wc_status_str(done.status));
  }
  return failure || !sends_;
}

bool Rail::can_write(const RegisteredMemory& source, const Inbox& inbox) const {
  return may_send && source.with(*queues_->device) && inbox.key_for(peer_.device);
}

void Rail::write(uint64_t id, const Slice& source, const Inbox& inbox, size_t offset) {
  const verbs::Span span{reinterpret_cast<uint64_t>(source.data()),
                         static_cast<uint32_t>(source.bytes),
                         source.memory->with(*queues_->device)->local_key()};
  write_and_flush(id, span, inbox.address + offset, *inbox.key_for(peer_.device));
  add_to(bytes_sent, source.bytes);
  add_to(source.memory->bytes_sent, source.bytes);
}

// A card acknowledges a write that may still be on its way over PCIe, and a GPU's memory is not
// ordered with the host's, where the announcement goes. But a card runs a read after the writes
// before it, and on PCIe no read passes a write. So the write is followed by a read of its last
// byte.
void Rail::write_and_flush(uint64_t id, verbs::Span source, uint64_t address, uint32_t key) {
  const Rings& rings = *queues_->rings;
  verbs::Span sink{reinterpret_cast<uint64_t>(rings.in() + rings.half_bytes - 1), 1,
                   queues_->in.local_key()};
  auto bulk = request_for(kUnsignalledId, &source, 0, {}), flush = request_for(id, &sink, 0, {});
  bulk.remote_address = address;
  bulk.next = &flush;
  flush.opcode = verbs::kRead;
  flush.remote_address = address + source.bytes - 1;
  bulk.remote_key = flush.remote_key = key;
  submit(bulk);
}

void Rail::post(Piece& piece) {
  const Rings& rings = *queues_->rings;
  const size_t offset = rings.offset_of(piece.position);
  const std::optional<uint32_t> key = piece.zero_copy_source ? zero_copy_key(piece) : std::nullopt;
  if (!key) piece.stage(rings);
  const std::byte* source = key ? piece.zero_copy_source : rings.out() + offset;
  verbs::Span data{reinterpret_cast<uint64_t>(source), piece.bytes,
                   key.value_or(queues_->out.local_key())};
  if (piece.bytes < Rings::kBulkBytesMin) {
    submit(request_for(piece.position, &data, offset, Tag{Tag::kData, piece.position}));
  } else {
    // Switches route only plain writes adaptively. The immediate that follows completes after it.
    const size_t length_offset = rings.length_offset_of(piece.position);
    std::memcpy(rings.out() + length_offset, &piece.bytes, sizeof piece.bytes);
    verbs::Span length{reinterpret_cast<uint64_t>(rings.out() + length_offset), sizeof piece.bytes,
                       queues_->out.local_key()};
    auto bulk = request_for(kUnsignalledId, &data, offset, {});
    auto end = request_for(piece.position, &length, length_offset, Tag{Tag::kBulk, piece.position});
    bulk.next = &end;
    submit(bulk);
  }
  add_to(bytes_sent, piece.bytes);
}

std::optional<uint32_t> Rail::zero_copy_key(const Piece& piece) {
  const Mapping& memory = piece.region->memory;
  const size_t start =
      (piece.zero_copy_source - memory.data()) / kPinnedWindowBytes * kPinnedWindowBytes;
  const auto [entry, is_new] = piece.region->pinned.try_emplace({queues_->device.get(), start});
  if (is_new) {
    try {
      // Windows overlap by one piece, so that any piece lies within the window of its first byte.
      const size_t bytes =
          std::min(kPinnedWindowBytes + Rings::kPieceBytesMax, memory.size() - start);
      entry->second = std::make_shared<Registration>(queues_->device, memory.data() + start, bytes,
                                                     Registration::kSource);
    } catch (const std::system_error&) {
      // The limit on locked memory is reached. The ring serves as well, for the price of a copy.
    }
  }
  return entry->second ? std::optional(entry->second->local_key()) : std::nullopt;
}

void Rail::post_notice(Tag tag) { submit(request_for(kUntrackedId, nullptr, 0, tag)); }

verbs::SendRequest Rail::request_for(uint64_t id, verbs::Span* source, size_t offset,
                                     std::optional<Tag> tag) const {
  verbs::SendRequest request{};
  request.id = id;
  request.spans = source;
  request.span_count = source ? 1 : 0;
  request.opcode = tag ? verbs::kWriteWithImmediate : verbs::kWrite;
  request.flags = id == kUnsignalledId ? 0 : verbs::kSignalled;
  request.immediate = tag ? htonl(tag->immediate()) : 0;
  request.remote_address = peer_.ring_address + offset;
  request.remote_key = peer_.ring_key;
  return request;
}

// Of a chain, only the last request is signalled.
void Rail::submit(verbs::SendRequest first) {
  verbs::SendRequest* refused;
  if (queues_->device->context()->post_send(queues_->pair.get(), &first, &refused)) {
    return fail("the device refused a write");
  }
  ++sends_;
}

void Rail::post_receives(size_t count) {
  verbs::ReceiveRequest requests[kCompletionsPerPoll], *refused;
  for (size_t i = 0; i < count; ++i) {
    requests[i] = {kReceiveId, i + 1 < count ? &requests[i + 1] : nullptr, nullptr, 0};
  }
  if (queues_->device->context()->post_receive(queues_->pair.get(), requests, &refused)) {
    fail("the device refused a receive");
  }
}

bool Rail::poll(Listener& listener) {
  if (given_up.load(std::memory_order_relaxed)) fail("it was given up");
  verbs::Completion completions[kCompletionsPerPoll];
  const int count = queues_->device->context()->poll(queues_->completions.get(),
                                                     kCompletionsPerPoll, completions);
  if (count < 0) fail("the completion queue broke");
  size_t receives = 0;
  for (int i = 0; i < count; ++i) {
    // Of a failed request only the id and the status are valid. It completes even if unsignalled.
    const verbs::Completion& done = completions[i];
    if (done.id != kReceiveId && done.id != kUnsignalledId) --sends_;
    if (done.status) {
      fail(ibv().wc_status_str(done.status));
    } else if (done.id == kReceiveId) {
      ++receives;
      listener.on_arrived(listener.tag_of(ntohl(done.immediate)), done.bytes);
    } else if (done.id != kUntrackedId) {
      listener.on_confirmed(*this, done.id);
    }
  }
  if (receives && !failure) post_receives(receives);
  return count > 0;
}

void Rail::before_sleep(std::vector<pollfd>& fds) {
  verbs::CompletionQueue* queue;
  void* unused;
  while (ibv().get_cq_event(queues_->channel.get(), &queue, &unused) == 0) {
    ibv().ack_cq_events(queue, 1);
  }
  // Only later completions raise an event. The driver polls once more before it sleeps.
  if (queues_->device->context()->request_event(queues_->completions.get(), 0))
    fail("the device refused to raise events");
  fds.push_back({queues_->channel->fd, POLLIN, 0});
}

void Rail::fail(const char* cause) {
  if (failure) return;
  failure = cause;
  drained_at_ = Clock::now() + kDrain;
  verbs::Attributes attributes{};
  attributes.state = verbs::kError;
  ibv().modify_qp(queues_->pair.get(), &attributes, verbs::kState);
  if (may_send) queues_->device->rail_failed.ring();
}

void Rail::close() {
  if (!queues_) return;
  if (queues_->device->inherited()) {
    static_cast<void>(new std::shared_ptr(std::move(queues_)));
  } else {
    dispose(std::move(queues_));
  }
}

}  // namespace elastic
