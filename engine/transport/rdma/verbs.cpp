#include "transport/rdma/verbs.h"

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <deque>
#include <mutex>
#include <system_error>

namespace elastic {
namespace {

[[noreturn]] void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

VerbsLibrary load() {
  void* handle = dlopen("libibverbs.so.1", RTLD_NOW);
  if (!handle) fail(ENOENT, "cannot load libibverbs.so.1 (install ibverbs-providers or rdma-core)");
  auto find = [handle]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (!function) fail(ENOSYS, std::string("libibverbs lacks ") + name);
  };
  VerbsLibrary library;
  find(library.fork_init, "ibv_fork_init");
  find(library.get_device_list, "ibv_get_device_list");
  find(library.free_device_list, "ibv_free_device_list");
  find(library.get_device_name, "ibv_get_device_name");
  find(library.open_device, "ibv_open_device");
  find(library.close_device, "ibv_close_device");
  find(library.query_port, "ibv_query_port");
  find(library.alloc_pd, "ibv_alloc_pd");
  find(library.dealloc_pd, "ibv_dealloc_pd");
  find(library.reg_mr, "ibv_reg_mr");
  find(library.dereg_mr, "ibv_dereg_mr");
  find(library.create_comp_channel, "ibv_create_comp_channel");
  find(library.destroy_comp_channel, "ibv_destroy_comp_channel");
  find(library.create_cq, "ibv_create_cq");
  find(library.destroy_cq, "ibv_destroy_cq");
  find(library.get_cq_event, "ibv_get_cq_event");
  find(library.ack_cq_events, "ibv_ack_cq_events");
  find(library.create_qp, "ibv_create_qp");
  find(library.modify_qp, "ibv_modify_qp");
  find(library.destroy_qp, "ibv_destroy_qp");
  find(library.wc_status_str, "ibv_wc_status_str");
  library.reg_mr_iova2 =
      reinterpret_cast<decltype(library.reg_mr_iova2)>(dlsym(handle, "ibv_reg_mr_iova2"));
  library.reg_dmabuf_mr =
      reinterpret_cast<decltype(library.reg_dmabuf_mr)>(dlsym(handle, "ibv_reg_dmabuf_mr"));
  // Older kernels need it for data loaders that fork. It fails if another library was first.
  library.fork_init();
  return library;
}

VerbsOwner<verbs::Context> open_named(const std::string& name) {
  const VerbsLibrary& ibv = VerbsLibrary::get();
  int count = 0;
  const std::unique_ptr<verbs::Device*[], void (*)(verbs::Device**)> devices(
      ibv.get_device_list(&count), ibv.free_device_list);
  if (!devices) check_verb(-1, "cannot list RDMA devices");
  for (int i = 0; i < count; ++i) {
    if (name == ibv.get_device_name(devices[i])) {
      return owned(ibv.open_device(devices[i]), ibv.close_device, "cannot open the device");
    }
  }
  fail(ENODEV, "libibverbs has no driver for it, or /dev/infiniband is missing");
}

verbs::Memory* register_address(const VerbsDevice& device, void* data, size_t bytes, int access) {
  const VerbsLibrary& ibv = VerbsLibrary::get();
  if (!device.relaxed_ordering || !ibv.reg_mr_iova2)
    return ibv.reg_mr(device.domain(), data, bytes, access);
  return ibv.reg_mr_iova2(device.domain(), data, bytes, reinterpret_cast<uint64_t>(data),
                          access | verbs::kRelaxedOrdering);
}

VerbsOwner<verbs::Memory> register_memory(const VerbsDevice& device, void* data, size_t bytes,
                                          int access, int dma_buf) {
  const VerbsLibrary& ibv = VerbsLibrary::get();
  if (dma_buf < 0) {
    return owned(register_address(device, data, bytes, access), ibv.dereg_mr,
                 "cannot pin memory (is `ulimit -l` too low?)");
  }
  if (!ibv.reg_dmabuf_mr) fail(ENOSYS, "libibverbs lacks ibv_reg_dmabuf_mr");
  // Every kernel that registers a dma-buf knows the flag.
  if (device.relaxed_ordering) access |= verbs::kRelaxedOrdering;
  const auto address = reinterpret_cast<uint64_t>(data);
  return owned(ibv.reg_dmabuf_mr(device.domain(), 0, bytes, address, dma_buf, access), ibv.dereg_mr,
               "ibv_reg_dmabuf_mr");
}

std::atomic<uint32_t> g_devices_opened{0};

}  // namespace

const VerbsLibrary& VerbsLibrary::get() {
  static const VerbsLibrary library = load();
  return library;
}

void check_verb(int error, const char* what) {
  if (error) fail(error > 0 ? error : errno, what);
}

VerbsDevice::VerbsDevice(const std::string& name, bool relaxed_ordering)
    : id(++g_devices_opened),
      relaxed_ordering(relaxed_ordering),
      context_(open_named(name)),
      domain_(owned(VerbsLibrary::get().alloc_pd(context()), VerbsLibrary::get().dealloc_pd,
                    "cannot make a protection domain")) {}

VerbsDevice::~VerbsDevice() {
  if (!inherited()) return;
  static_cast<void>(domain_.release());
  static_cast<void>(context_.release());
}

Registration::Registration(std::shared_ptr<VerbsDevice> device, std::byte* data, size_t bytes,
                           int access, int dma_buf)
    : device_(std::move(device)),
      memory_(register_memory(*device_, data, bytes, access, dma_buf)) {}

Registration::~Registration() {
  if (device_->inherited()) static_cast<void>(memory_.release());
}

void dispose(std::shared_ptr<void> resource) {
  struct DisposalQueue {
    std::mutex mutex;
    std::deque<std::shared_ptr<void>> resources;
    bool emptying = false;
    const unsigned forks = forks_so_far();
  };
  // Never destroyed, since its thread may outlive the process's statics.
  static std::atomic<DisposalQueue*> current{new DisposalQueue};
  DisposalQueue* queue = current;
  if (queue->forks != forks_so_far()) current = queue = new DisposalQueue;

  std::lock_guard lock(queue->mutex);
  queue->resources.push_back(std::move(resource));
  if (std::exchange(queue->emptying, true)) return;
  start_thread("ec-dispose", [queue] {
    while (true) {
      std::shared_ptr<void> next;
      std::lock_guard lock(queue->mutex);
      if (!(queue->emptying = !queue->resources.empty())) return;
      next = std::move(queue->resources.front());
      queue->resources.pop_front();
    }
  }).detach();
}

}  // namespace elastic
