// The methods of Operation for a plan whose ranks read each other's inputs in their mailboxes.
#include <algorithm>
#include <stdexcept>

#include "core/operation.h"

namespace elastic {

void Operation::lay_out_posts(const Request& request) {
  input_bytes_ = plan_->input.empty() ? 0 : request.input.size();
  posted_bytes_ = read_offset_ = 0;
  if (plan_->input.empty() && plan_->output.empty()) return;
  using enum CollectiveTraits::Layout;
  const auto layout = traits_of(request.signature.collective).layout;
  const bool has_blocks = layout == kScatters || layout == kExchanges;
  const size_t block = parts_.at(0).bytes;
  posted_bytes_ = has_blocks ? block * group_->members.size() : block;
  if (!request.lengths.empty() || posted_bytes_ > Post::kInputBytesMax ||
      (input_bytes_ && input_bytes_ != posted_bytes_)) {
    throw std::invalid_argument("the arrays do not fit a mailbox");
  }
  read_offset_ = Post::offset_of(posted_bytes_) + (has_blocks ? block * group_->rank : 0);
}

bool Operation::advance_by_mailbox() {
  Mailboxes& mailboxes = generation().mailboxes;
  if (!mailboxes.is_open() && !open_mailboxes()) return false;
  const bool posts = !tick_begun_ && !mailboxes.is_refused;
  if (posts) {
    mailboxes.post(call_, {input_, input_bytes_});
    tick_begun_ = true;
    if (posted_bytes_) add_to(mailboxes.links()[0]->traffic->sent, bytes_for_peers());
    unheard_.assign(mailboxes.links().begin(), mailboxes.links().end());
  }
  // Each look is independent of the others, so their misses overlap.
  const bool heard = !mailboxes.is_refused &&
                     std::erase_if(unheard_, [this](const Link* link) { return hears(*link); });
  if (mailboxes.is_refused) {
    by_mailbox_ = tick_begun_ = false;
    return true;
  }
  if (!unheard_.empty()) return posts || heard;
  // A peer that sleeps needs all posts too, so it gains nothing from being woken sooner.
  mailboxes.wake_peers();
  combine_posts();
  tick_ = ticks_;
  tick_begun_ = false;
  next_frames_.assign(1, &mailboxes.next_own());
  return true;
}

bool Operation::open_mailboxes() {
  std::vector<Link*> links;
  for (int rank : group_->members) {
    if (rank != generation().rank) links.push_back(generation().link(rank));
  }
  if (std::ranges::count(links, nullptr)) return false;
  generation().mailboxes.open(std::move(links));
  return true;
}

// Whether that peer has posted this call.
bool Operation::hears(const Link& link) {
  Mailboxes& mailboxes = generation().mailboxes;
  const Post* post = mailboxes.latest_of(link.peer_rank());
  if (!post) return false;
  if (post->call.lane == call_.lane && post->call.number == call_.number &&
      post->call.signature.pairs_with(call_.signature)) {
    return true;
  }
  const Call theirs = post->call;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (!mailboxes.latest_of(link.peer_rank())) return false;
  if (theirs.lane == Post::kRefusal) {
    mailboxes.is_refused = true;
  } else {
    generation().report_mismatch(call_, link.peer_rank(), theirs);
  }
  return false;
}

uint64_t Operation::bytes_for_peers() const {
  uint64_t bytes = 0;
  for (const Stage& stage : plan_->stages) {
    for (const Send& send : stage.sends) {
      if (send.chunk) bytes += parts_[send.chunk->part].bytes * send.ranks.size();
    }
  }
  return bytes;
}

void Operation::combine_posts() {
  const Mailboxes& mailboxes = generation().mailboxes;
  uint64_t received = 0;
  for (const Stage& stage : plan_->stages) {
    for (const Combine& combine : stage.combines) {
      const size_t bytes = combine.target ? parts_[combine.target->part].bytes : 0;
      if (!bytes) continue;
      operands_.clear();
      for (const auto& source : combine.sources) {
        if (const Chunk* chunk = std::get_if<Chunk>(&source)) {
          operands_.push_back(address(*chunk, 0));
        } else if (const Post* post = mailboxes.latest_of(std::get<int>(source))) {
          operands_.push_back(post->bytes + read_offset_);
          received += bytes;
        } else {
          return invalidate();
        }
      }
      if (has_weights()) weights_.assign(operands_.size(), 1);
      combine_operands(combine, address(*combine.target, 0), bytes, weights_, false);
    }
  }
  if (!posted_bytes_) return;
  add_to(mailboxes.links()[0]->traffic->received, received);
  std::atomic_thread_fence(std::memory_order_acquire);
  for (const Link* link : mailboxes.links()) invalid_ |= !mailboxes.latest_of(link->peer_rank());
}

// Neither of two ranks would see the other's call if only one of them has posted it.
void Operation::check_unanswered_post(const Link& link) {
  const std::optional<Call> theirs = generation().mailboxes.unanswered_call(link);
  if (theirs && id_of(*theirs) == id_of(call_) && !theirs->signature.pairs_with(call_.signature)) {
    generation().report_mismatch(call_, link.peer_rank(), theirs);
  }
}

}  // namespace elastic
