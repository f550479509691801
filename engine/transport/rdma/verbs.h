// libibverbs, loaded at its first use, and the owners of its devices and registrations.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "base/os.h"
#include "transport/rdma/verbs_abi.h"

namespace elastic {

struct VerbsLibrary {
  // Throws std::system_error if the library is not installed.
  static const VerbsLibrary& get();

  int (*fork_init)();
  verbs::Device** (*get_device_list)(int*);
  void (*free_device_list)(verbs::Device**);
  const char* (*get_device_name)(verbs::Device*);
  verbs::Context* (*open_device)(verbs::Device*);
  int (*close_device)(verbs::Context*);
  int (*query_port)(verbs::Context*, uint8_t, verbs::PortAttributes*);
  verbs::Domain* (*alloc_pd)(verbs::Context*);
  int (*dealloc_pd)(verbs::Domain*);
  verbs::Memory* (*reg_mr)(verbs::Domain*, void*, size_t, int);
  // Null before rdma-core 28. It drops the optional flags that the kernel does not know.
  verbs::Memory* (*reg_mr_iova2)(verbs::Domain*, void*, size_t, uint64_t address, unsigned);
  // Null before rdma-core 34.
  verbs::Memory* (*reg_dmabuf_mr)(verbs::Domain*, uint64_t offset, size_t, uint64_t address, int fd,
                                  int);
  int (*dereg_mr)(verbs::Memory*);
  verbs::Channel* (*create_comp_channel)(verbs::Context*);
  int (*destroy_comp_channel)(verbs::Channel*);
  verbs::CompletionQueue* (*create_cq)(verbs::Context*, int, void*, verbs::Channel*, int);
  int (*destroy_cq)(verbs::CompletionQueue*);
  int (*get_cq_event)(verbs::Channel*, verbs::CompletionQueue**, void**);
  void (*ack_cq_events)(verbs::CompletionQueue*, unsigned);
  verbs::QueuePair* (*create_qp)(verbs::Domain*, verbs::QueuePairShape*);
  int (*modify_qp)(verbs::QueuePair*, verbs::Attributes*, int);
  int (*destroy_qp)(verbs::QueuePair*);
  const char* (*wc_status_str)(int);
};

template <typename T>
using VerbsOwner = std::unique_ptr<T, int (*)(T*)>;

// Throws std::system_error, naming `what`, if a verb has returned null or an error number.
void check_verb(int error, const char* what);
template <typename T>
VerbsOwner<T> owned(T* made, int (*destroy)(T*), const char* what) {
  if (!made) check_verb(-1, what);
  return {made, destroy};
}

class VerbsDevice {
 public:
  VerbsDevice(const std::string& name, bool relaxed_ordering);
  ~VerbsDevice();

  const uint32_t id;  // From 1, and unique in this process.
  // Writes may then reach memory in any order. A completion still comes after all earlier ones.
  const bool relaxed_ordering;
  const Doorbell rail_failed;  // For the control thread.

  // A forked child shares its parent's handles, and must not destroy what they stand for.
  bool inherited() const { return forks_ != forks_so_far(); }
  verbs::Context* context() const { return context_.get(); }
  verbs::Domain* domain() const { return domain_.get(); }

 private:
  const unsigned forks_ = forks_so_far();
  VerbsOwner<verbs::Context> context_;
  VerbsOwner<verbs::Domain> domain_;
};

// Pinned memory that a device may read, and that it and its peers may use as `access` says.
class Registration {
 public:
  static constexpr int kSource = 0, kRing = verbs::kLocalWrite | verbs::kRemoteWrite,
                       kInbox = kRing | verbs::kRemoteRead;

  // A GPU's memory goes by its dma-buf, or else the kernel's peer memory module has to know it.
  Registration(std::shared_ptr<VerbsDevice> device, std::byte* data, size_t bytes, int access,
               int dma_buf = -1);
  ~Registration();

  uint32_t local_key() const { return memory_->local_key; }
  uint32_t remote_key() const { return memory_->remote_key; }

 private:
  std::shared_ptr<VerbsDevice> device_;
  VerbsOwner<verbs::Memory> memory_;
};

// Drops `resource` on another thread. Destroying a queue pair can take seconds on a dead link.
void dispose(std::shared_ptr<void> resource);

}  // namespace elastic
