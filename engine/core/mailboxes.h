// The mailboxes of one generation's ranks, if they all share memory. In a small collective each
// rank posts its call and its input once, and reads the others' posts. That takes no work for each
// link, and all cache misses overlap.
//
// Two posts are used in turn. A rank overwrites one only after it has seen everybody's next, which
// each made when it had finished reading.
#pragma once

#include <span>
#include <vector>

#include "transport/link.h"

namespace elastic {

// For the driving thread only.
class Mailboxes {
 public:
  Mailboxes(std::shared_ptr<Segment> segment, uint32_t generation)
      : segment_(std::move(segment)), generation_(generation) {}

  bool is_open() const { return !links_.empty(); }
  // Takes a link to every other rank. If one does not share memory after all, this rank refuses.
  void open(std::vector<Link*> links);
  std::span<Link* const> links() const { return links_; }
  // Once a rank has, all use their links. Those that have not seen it yet cannot finish a call.
  bool is_refused = false;

  void post(const Call& call, std::span<const std::byte> input);
  const Post& next_own() const { return slot(segment_->mailbox(), posts_ + 1); }
  // The counterpart of this rank's latest post. Null until that rank has made it, and again once a
  // later generation has begun to overwrite it.
  const Post* latest_of(int rank) const { return stamped(*by_rank_[rank], posts_); }
  // The call of a post that this rank has not answered yet.
  std::optional<Call> unanswered_call(const Link& link) const;
  void wake_peers() const;

 private:
  uint64_t stamp_of(uint32_t count) const { return uint64_t{generation_} << 32 | count; }
  template <class AnyMailbox>
  auto slot(AnyMailbox& mailbox, uint32_t count) const -> decltype((mailbox.posts[0][0])) {
    return mailbox.posts[generation_ % 2][count % 2];
  }
  const Post* stamped(const Mailbox& mailbox, uint32_t count) const {
    const Post& post = slot(mailbox, count);
    return post.stamp.load(std::memory_order_acquire) == stamp_of(count) ? &post : nullptr;
  }

  const std::shared_ptr<Segment> segment_;
  const uint32_t generation_;
  uint32_t posts_ = 0;  // It wraps.
  std::vector<Link*> links_;
  std::vector<const Mailbox*> by_rank_;
};

}  // namespace elastic
