// A rail over InfiniBand or RoCE: one reliable connection that carries RDMA writes.
#pragma once

#include <optional>

#include "transport/rdma/registered_memory.h"
#include "transport/rdma/ring_connection.h"
#include "transport/rdma/verbs.h"

namespace elastic {

// The control thread connects it, and tests it with a write that is called the proof. Once a link
// has adopted it, others use only the atomics.
class Rail final : public RingConnection {
 public:
  static constexpr uint32_t kSendsMax = 256;
  // The cause of a failure that is none: the rail was closed so that no late write arrives.
  static constexpr const char* kFenced = "fenced";

  struct Options {
    uint32_t id;  // The same at both ends, and new to the link.
    uint8_t port, gid_index, service_level, traffic_class, timeout;
    uint16_t partition;  // An index into the port's table of keys.
    bool is_standby;     // It carries nothing while the link has another rail.
  };
  // What the other end needs to know.
  struct Endpoint {
    uint32_t number, sequence;
    uint16_t lid;
    int mtu;
    uint64_t ring_address;
    uint32_t ring_key;
    bool needs_gid;   // As a virtual function's port may.
    uint32_t device;  // Its id, by which a credit gives its key.
  };

  Rail(std::shared_ptr<VerbsDevice> device, std::shared_ptr<Rings> rings, Options options);
  ~Rail() override { close(); }

  const Endpoint& endpoint() const { return own_; }
  uint32_t id() const { return options_.id; }
  bool is_standby() const { return options_.is_standby; }
  // Within one InfiniBand subnet, packets can go by LID alone.
  void connect(const Endpoint& peer, const std::array<uint8_t, 16>& peer_gid, bool same_subnet);
  void begin_proof();
  // Tests GPUDirect, on a connection to this worker itself. It writes the proof into that memory,
  // with a put's flush, and sends it on from there as a proof.
  void begin_trial(const RegisteredMemory& memory, size_t offset);
  bool proof_has_ended();

  bool can_write(const RegisteredMemory& source, const Inbox& inbox) const;
  // Writes part of a put. It is confirmed with `id` once the bytes are in the peer's memory.
  void write(uint64_t id, const Slice& source, const Inbox& inbox, size_t offset);
  void post(Piece& piece) override;
  void post_notice(Tag tag) override;
  bool poll(Listener& listener) override;
  void before_sleep(std::vector<pollfd>& fds) override;

  // Stops the device from sending or reading any more. What has arrived can still be polled.
  void fail(const char* cause);
  bool sending() const { return sends_ > 0; }
  bool drained() const { return failure && Clock::now() >= drained_at_; }
  void close();

  std::atomic<const char*> failure{nullptr};
  std::atomic<uint64_t> bytes_sent{0};
  // Set by the control thread: once the other end receives, and to have the next poll fail it.
  std::atomic<bool> may_send{false}, given_up{false};

 private:
  struct Queues;

  void modify(verbs::Attributes attributes, int mask, const char* what);
  verbs::SendRequest request_for(uint64_t id, verbs::Span* source, size_t offset,
                                 std::optional<Tag> tag) const;
  void write_and_flush(uint64_t id, verbs::Span source, uint64_t address, uint32_t key);
  void submit(verbs::SendRequest first);
  void post_receives(size_t count);
  std::optional<uint32_t> zero_copy_key(const Piece& piece);

  const Options options_;
  std::shared_ptr<Queues> queues_;
  Endpoint own_{}, peer_{};
  uint32_t sends_ = 0;
  Clock::time_point drained_at_;
};

}  // namespace elastic
