#include "core/engine.h"

#include "transport/tcp_link.h"

namespace elastic {
namespace {

void offer_region(const Region& region, Link& link) {
  link.notify({.kind = Notice::kRegionOffered, .region = region.id}, region.file.fd());
}

}  // namespace

std::shared_ptr<Engine> Engine::create() {
  return {new Engine, [](Engine* engine) {
            if (!engine->inherited()) delete engine;
          }};
}

void Engine::require_own_process() const {
  if (inherited()) throw std::runtime_error("a forked child cannot use its parent's communicator");
}

std::vector<std::shared_ptr<Link>> Engine::end_generation(bool for_good) {
  if (!generation_) return {};
  monitor_.unwatch();
  if (!generation_->stopped()) generation_->pause(Notice::kPause);
  auto links = generation_->links();
  driver.end_generation(*generation_, !for_good);
  return links;
}

std::shared_ptr<Generation> Engine::begin(uint32_t number, int rank, std::vector<uint64_t> peer_ids,
                                          bool oversubscribed, double link_timeout) {
  std::lock_guard lock(mutex_);
  const auto links = end_generation(false);
  generation_ = std::make_shared<Generation>(number, rank, std::move(peer_ids), oversubscribed,
                                             segment, events, recorder);
  for (const auto& link : links) {
    if (link->health.broken || !generation_->attach(link)) link->shut_down();
  }
  monitor_.watch(generation_, link_timeout);
  return generation_;
}

bool Engine::attach(const std::shared_ptr<Link>& link) {
  std::lock_guard lock(mutex_);
  if (!generation_) return false;
  link->traffic = &recorder->traffic(link->transport());
  for (const auto& old : generation_->links()) {
    // The peer has given up a link that still seems to work at this end.
    if (old->peer_id == link->peer_id) generation_->lose(*old, Fault::kClosed);
  }
  if (!generation_->attach(link)) return false;
  if (link->is_shared_memory()) {
    for (const auto& region : segment->regions()) offer_region(*region, *link);
  }
  monitor_.doorbell()->ring();
  events->doorbell.ring();
  return true;
}

bool Engine::attach_shm(uint64_t peer_id, const ShmLink::Files& files) {
  auto on_death = [doorbell = monitor_.doorbell()] { doorbell->ring(); };
  return attach(std::make_shared<ShmLink>(peer_id, files, segment, on_death));
}

bool Engine::attach_tcp(uint64_t peer_id, int side_fd, int data_fd) {
  return attach(std::make_shared<TcpLink>(peer_id, side_fd, data_fd));
}

void Engine::forget() {
  std::lock_guard lock(mutex_);
  for (const auto& link : end_generation(false)) link->shut_down();
  generation_.reset();
}

void Engine::close() {
  std::lock_guard lock(mutex_);
  if (generation_) generation_->pause(Notice::kClose);
  end_generation(true);
  if (generation_) generation_->forget_calls();
  generation_.reset();
  monitor_.stop();
  driver.stop();
  stripe_pool.stop();
}

void Engine::release() {
  close();
  std::lock_guard lock(mutex_);
  released_ = true;
  monitor_.doorbell()->release();
  events->doorbell.release();
  driver.release();
  recorder->release();
}

std::vector<std::shared_ptr<Link>> Engine::local_links() const {
  auto links = generation_ ? generation_->links() : std::vector<std::shared_ptr<Link>>{};
  std::erase_if(links, [](const auto& link) { return !link->is_shared_memory(); });
  return links;
}

std::shared_ptr<Region> Engine::share(size_t bytes) {
  require_own_process();
  std::lock_guard lock(mutex_);
  auto region = segment->add_region(bytes);
  for (const auto& link : local_links()) offer_region(*region, *link);
  if (released_) region->file = Descriptor();
  return region;
}

void Engine::unshare(uint32_t region) {
  if (inherited()) return;
  std::lock_guard lock(mutex_);
  segment->remove_region(region);
  for (const auto& link : local_links())
    link->notify({.kind = Notice::kRegionFreed, .region = region});
}

}  // namespace elastic
