// One communicator's data path on the host.
#pragma once

#include "core/driver.h"
#include "core/monitor.h"
#include "core/stripe_pool.h"
#include "transport/shm_link.h"

namespace elastic {

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  // A forked child has none of the threads, so there the engine is neither used nor destroyed.
  static std::shared_ptr<Engine> create();
  ~Engine() { close(); }
  bool inherited() const { return forks_ != forks_so_far(); }
  void require_own_process() const;

  const std::shared_ptr<Segment> segment = std::make_shared<Segment>();
  const std::shared_ptr<Events> events = std::make_shared<Events>();
  const std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  StripePool stripe_pool{segment};
  Driver driver;

  // Ends the current generation, and keeps its working links to the members that stay.
  std::shared_ptr<Generation> begin(uint32_t number, int rank, std::vector<uint64_t> peer_ids,
                                    bool oversubscribed, double link_timeout);
  // False if that peer is no member, or has a link already.
  bool attach(const std::shared_ptr<Link>& link);
  bool attach_shm(uint64_t peer_id, const ShmLink::Files& files);
  bool attach_tcp(uint64_t peer_id, int side_fd, int data_fd);
  // Ends the current generation and drops every link, without sending kClose.
  void forget();
  // Sends kClose on every link, and stops the threads.
  void close();
  // Closes, and frees descriptors and memory now, whoever still refers to the engine. Nobody may
  // poll `events` any more.
  void release();

  // Peers on this host map the region, in this generation and in all later ones.
  std::shared_ptr<Region> share(size_t bytes);
  void unshare(uint32_t region);

 private:
  Engine() : driver(segment, events), monitor_(segment, driver) {}

  std::vector<std::shared_ptr<Link>> end_generation(bool for_good);
  std::vector<std::shared_ptr<Link>> local_links() const;

  const unsigned forks_ = forks_so_far();
  Monitor monitor_;
  mutable std::mutex mutex_;
  std::shared_ptr<Generation> generation_;
  bool released_ = false;
};

}  // namespace elastic
