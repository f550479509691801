// The binary interface of libibverbs, as far as it is used here, so that the engine builds without
// its headers. tests/network/verbs_abi_check.cpp compares every field with the real ones.
#pragma once

#include <array>
#include <cstdint>

namespace elastic::verbs {

struct Device;
struct Domain;
struct Context;

constexpr int kLocalWrite = 1, kRemoteWrite = 2, kRemoteRead = 4, kRelaxedOrdering = 1 << 20;
constexpr int kReliableConnection = 2;
constexpr unsigned kAfterReads = 1, kSignalled = 2;
constexpr uint8_t kPortNeedsGid = 1;
enum Opcode : int { kWrite, kWriteWithImmediate, kRead = 4 };
enum State : int { kInit = 1, kReadyToReceive, kReadyToSend, kError = 6 };
enum Attribute : int {
  kState = 1 << 0,
  kAccess = 1 << 3,
  kPartition = 1 << 4,
  kPort = 1 << 5,
  kRoute = 1 << 7,
  kMtu = 1 << 8,
  kTimeout = 1 << 9,
  kRetries = 1 << 10,
  kNotReadyRetries = 1 << 11,
  kReceiveSequence = 1 << 12,
  kReadsOut = 1 << 13,
  kNotReadyTimer = 1 << 15,
  kSendSequence = 1 << 16,
  kReadsIn = 1 << 17,
  kPeerNumber = 1 << 20,
};

// The library allocates these four, and they go on beyond the fields that are named.
struct Channel {
  Context* context;
  int fd;
};
struct CompletionQueue {
  Context* context;
};
struct QueuePair {
  Context* context;
  void* unused[5];
  uint32_t handle, number;
};
struct Memory {
  void* unused[4];
  uint32_t handle, local_key, remote_key;
};

struct Completion {
  uint64_t id;
  int status, opcode;
  uint32_t vendor_error, bytes, immediate;
  uint32_t unused[5];
};

struct Span {
  uint64_t address;
  uint32_t bytes, key;
};

struct SendRequest {
  uint64_t id;
  SendRequest* next;
  Span* spans;
  int span_count;
  Opcode opcode;
  unsigned flags;
  uint32_t immediate;
  uint64_t remote_address;
  uint32_t remote_key;
  uint64_t unused[9];
};

struct ReceiveRequest {
  uint64_t id;
  ReceiveRequest* next;
  Span* spans;
  int span_count;
};

struct Context {
  Device* device;
  void* unused[11];
  int (*poll)(CompletionQueue*, int, Completion*);
  int (*request_event)(CompletionQueue*, int solicited_only);
  void* unused_too[12];
  int (*post_send)(QueuePair*, SendRequest*, SendRequest** refused);
  int (*post_receive)(QueuePair*, ReceiveRequest*, ReceiveRequest** refused);
};

struct Capacity {
  uint32_t sends, receives, send_spans, receive_spans, inline_bytes;
};

struct QueuePairShape {
  void* user;
  CompletionQueue *send_completions, *receive_completions;
  void* shared_receives;
  Capacity capacity;
  int type, signal_all;
};

struct Route {
  struct alignas(8) {
    std::array<uint8_t, 16> peer_gid;
    uint32_t flow_label;
    uint8_t gid_index, hop_limit, traffic_class;
  } global;
  uint16_t peer_lid;
  uint8_t service_level, path_bits, rate, is_global, port;
};

struct Attributes {
  State state;
  int unused_state, mtu, unused_migration;
  uint32_t unused_key, receive_sequence, send_sequence, peer_number, access;
  Capacity capacity;
  Route route, unused_route;
  uint16_t partition, unused_partition;
  uint8_t unused_drain[2], reads_out, reads_in, not_ready_timer, port, timeout, retries,
      not_ready_retries, unused_alternative[2];
  uint32_t unused_rate;
};

struct PortAttributes {
  int state, mtu_max, mtu;
  uint32_t unused[5];
  uint16_t partitions, lid;
  uint8_t unused_too[11], flags;
  uint8_t room[80];  // The library's own structure has grown before.
};

}  // namespace elastic::verbs
