// Memory that puts read and write: pinned memory, or with GPUDirect a GPU's.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "transport/rdma/verbs.h"

namespace elastic {

// Before a put uses it, it is registered with those of a worker's RDMA devices that can reach it.
// TCP and shared memory need no registration, but cannot reach a GPU's memory.
struct RegisteredMemory {
  RegisteredMemory(std::byte* data, size_t bytes, bool is_on_device)
      : data(data), bytes(bytes), is_on_device(is_on_device) {}

  // Null if it is not registered with that device.
  const Registration* with(const VerbsDevice& device) const {
    const auto found = registered.find(device.id);
    return found == registered.end() ? nullptr : found->second.get();
  }

  std::byte* const data;
  const size_t bytes;
  const bool is_on_device;  // The processor cannot touch it.
  Descriptor file;  // Optional: the one that it maps from its start. TCP then sends with no copy.
  std::map<uint32_t, std::unique_ptr<Registration>> registered;  // By the device's id.
  // The bytes that RDMA devices have read from it and written into it.
  mutable std::atomic<uint64_t> bytes_sent{0}, bytes_received{0};
};

// The source of a put, or its inbox. The memory must outlive the put or its generation.
struct Slice {
  const RegisteredMemory* memory;
  size_t offset, bytes;

  std::byte* data() const { return memory->data + offset; }
};

// An inbox as its credit describes it to the peer.
struct Inbox {
  struct Key {
    uint32_t device, key;
  };

  static Inbox of(const Slice& slice) {
    Inbox inbox{reinterpret_cast<uint64_t>(slice.data()), slice.memory->is_on_device, {}};
    size_t count = 0;
    for (const auto& [device, registration] : slice.memory->registered) {
      if (count < inbox.keys.size()) inbox.keys[count++] = {device, registration->remote_key()};
    }
    return inbox;
  }

  std::optional<uint32_t> key_for(uint32_t device) const {
    for (const Key& each : keys) {
      if (each.device == device) return each.key;
    }
    return std::nullopt;
  }

  uint64_t address : 63, is_on_device : 1;
  std::array<Key, 5> keys;  // For four rails and the standby.
};

}  // namespace elastic
