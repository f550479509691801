#include "core/mailboxes.h"

#include <cstring>

namespace elastic {

void Mailboxes::open(std::vector<Link*> links) {
  links_ = std::move(links);
  by_rank_.resize(links_.size() + 1);
  for (const Link* link : links_) {
    by_rank_[link->peer_rank()] = link->mailbox();
    is_refused |= !link->mailbox();
  }
  // A rank that froze in an earlier generation may still be reading, and looks at the stamp last.
  for (uint32_t count : {0, 1}) slot(segment_->mailbox(), count).stamp = 0;
  std::atomic_thread_fence(std::memory_order_release);
  if (!is_refused) return;
  post({.lane = Post::kRefusal, .number = 0, .signature = {}}, {});
  wake_peers();
}

void Mailboxes::post(const Call& call, std::span<const std::byte> input) {
  Post& post = slot(segment_->mailbox(), ++posts_);
  // The stamp's line comes last, since the peers poll it.
  if (!input.empty()) {
    std::memcpy(post.bytes + Post::offset_of(input.size()), input.data(), input.size());
  }
  post.call = call;
  post.stamp.store(stamp_of(posts_), std::memory_order_release);
}

std::optional<Call> Mailboxes::unanswered_call(const Link& link) const {
  const Mailbox* mailbox = link.mailbox();
  const Post* post = mailbox ? stamped(*mailbox, posts_ + 1) : nullptr;
  if (!post) return std::nullopt;
  const Call call = post->call;
  std::atomic_thread_fence(std::memory_order_acquire);
  return stamped(*mailbox, posts_ + 1) ? std::optional(call) : std::nullopt;
}

void Mailboxes::wake_peers() const {
  // A sleeper announces its sleep and then reads the posts once more.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (Link* link : links_) link->wake_if_asleep(ControlBlock::kUntilData);
}

}  // namespace elastic
