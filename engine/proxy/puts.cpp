#include "proxy/puts.h"

#include <algorithm>
#include <bit>

namespace elastic {
namespace {

enum Tag : uint8_t { kCredits, kAnnouncements, kData, kReceipts };

// It is not worth waking a thread for fewer bytes.
constexpr size_t kStripedBytesMin = 32 << 10, kShareBytesMin = 128 << 10;
// Below this, a copy costs less than the round trip for a receipt.
constexpr size_t kInPlaceBytesMin = 1 << 20;
constexpr size_t kPageBytes = 4096;

struct Credit {
  Inbox inbox;
  uint64_t bytes;
  uint32_t stripes;  // On which the frames are expected, unless the link has RDMA.
  uint32_t gives_receipt;
};

struct Announcement {
  uint64_t is_written;  // If not, an RDMA link sends the frames next.
  uint64_t stripes;
  uint64_t unused[6]{};
};

size_t stripes_for(const Link& link, const Striping& striping, size_t bytes) {
  if (striping.streams < 2 || bytes < kStripedBytesMin || link.has_rails()) return 0;
  return std::min(link.stripes.count(), striping.streams);
}

// The peer has the stripes that it names, so here their handshakes are about to end.
bool has_stripes(Link& link, const Striping& striping, uint64_t stripes) {
  if (stripes > kStripesMax) striping.generation->lose(link, Fault::kClosed);
  return stripes <= link.stripes.count();
}

}  // namespace

FramedPut::FramedPut(const Flow& flow, const Striping& striping, const Slice& slice,
                     uint64_t number, size_t stripes, bool is_outgoing, bool in_place) {
  const Header header = flow.plus(kData).header(0);
  Link& link = *flow.link;
  if (slice.memory->is_on_device && slice.bytes) {
    // The link had rails when the call began, and has been made anew without them.
    striping.generation->revoke_as_culprit(Fault::kNoRail);
    return;
  }
  if (!stripes) {
    unstriped_.emplace(header, slice.data(), slice.bytes, is_outgoing).start(link);
    return;
  }
  const size_t shares = std::clamp<size_t>(slice.bytes / kShareBytesMin, 1, stripes);
  const size_t share = (slice.bytes / shares / kPageBytes + 1) * kPageBytes;
  for (size_t offset = 0, turn = number * shares; offset < slice.bytes; offset += share, ++turn) {
    Stripes::Stripe& stripe = link.stripes[turn % stripes];
    jobs_.push_back(std::make_shared<StripePool::Job>(
        striping.generation->shared_from_this(), link.peer_rank(), stripe.link,
        Frames(header, slice.data() + offset, std::min(share, slice.bytes - offset), is_outgoing)));
    if (in_place && slice.memory->file.fd() >= 0)
      jobs_.back()->frames.send_from(slice.memory->file.fd(), slice.offset + offset);
    striping.pool->submit(stripe, jobs_.back(), striping.streams);
  }
}

bool FramedPut::is_done() {
  if (unstriped_) return unstriped_->is_done();
  return !jobs_.empty() &&
         std::ranges::all_of(jobs_, [](auto& job) { return job->is_done.load(); });
}

PutSender::PutSender(const Flow& flow, const Striping& striping)
    : flow_(flow),
      striping_(striping),
      rdma_(dynamic_cast<RdmaLink*>(flow.link)),
      credits_(flow.plus(kCredits)),
      receipts_(flow.plus(kReceipts)),
      announcements_(flow.plus(kAnnouncements)) {}

void PutSender::put(const Slice& source) {
  puts_.emplace_back(source);
  credits_.expect();
  add_to(flow_.link->traffic->sent, source.bytes);
}

bool PutSender::progress() {
  const auto marks = [this] { return credited_ + started_ + announced_ + 4 * completed_; };
  const uint64_t before = marks();
  while (credited_ < puts_.size() && (puts_[credited_].credit = credits_.take())) ++credited_;
  while (started_ < credited_ && start(puts_[started_], completed_ + started_)) ++started_;
  while (announced_ < started_ && announce(puts_[announced_], completed_ + announced_))
    ++announced_;
  while (completed_ < announcements_.completed() &&
         (!puts_.front().frames || puts_.front().frames->is_done())) {
    puts_.pop_front();
    --credited_, --started_, --announced_, ++completed_;
  }
  return marks() != before;
}

bool PutSender::start(Put& put, uint64_t number) {
  const auto credit = std::bit_cast<Credit>(*put.credit);
  if (credit.bytes != put.source.bytes) {
    striping_.generation->report_mismatch(flow_.call, flow_.link->peer_rank(), flow_.call);
    return false;
  }
  if (rdma_) {
    rdma_->write(put.write.emplace(put.source, credit.inbox));
    return true;
  }
  if (!has_stripes(*flow_.link, striping_, credit.stripes)) return false;
  put.frames.emplace(flow_, striping_, put.source, number, credit.stripes, true,
                     credit.gives_receipt);
  if (credit.gives_receipt) receipts_.expect();
  return true;
}

// Frames that are copied are announced at once, since their receiver sees for itself when they have
// arrived.
bool PutSender::announce(Put& put, uint64_t number) {
  if (put.write && put.write->state == Write::kUnderWay) return false;
  if (std::bit_cast<Credit>(*put.credit).gives_receipt && !receipts_.take()) return false;
  const bool follows = put.write && put.write->state == Write::kNoRail;
  const size_t stripes = follows ? stripes_for(*flow_.link, striping_, put.source.bytes) : 0;
  announcements_.send(std::bit_cast<Note>(Announcement{put.write && !follows, stripes}));
  if (follows) put.frames.emplace(flow_, striping_, put.source, number, stripes, true);
  if (stripes) rdma_->note_striped(put.source.bytes);
  return true;
}

PutReceiver::PutReceiver(const Flow& flow, const Striping& striping)
    : flow_(flow),
      striping_(striping),
      rdma_(dynamic_cast<RdmaLink*>(flow.link)),
      credits_(flow.plus(kCredits)),
      receipts_(flow.plus(kReceipts)),
      announcements_(flow.plus(kAnnouncements)) {}

void PutReceiver::credit(const Slice& inbox) {
  const uint64_t number = arrived_ + puts_.size();
  Put& put = puts_.emplace_back(inbox);
  Credit credit{{}, inbox.bytes, 0, false};
  if (rdma_) {
    credit.inbox = Inbox::of(inbox);
    rdma_->note_lent(1);
  } else {
    credit.stripes = stripes_for(*flow_.link, striping_, inbox.bytes);
    credit.gives_receipt = put.owes_receipt = credit.stripes && inbox.bytes >= kInPlaceBytesMin;
    put.frames.emplace(flow_, striping_, inbox, number, credit.stripes, false);
  }
  announcements_.expect();
  credits_.send(std::bit_cast<Note>(credit));
  add_to(flow_.link->traffic->received, inbox.bytes);
}

bool PutReceiver::progress() {
  const auto marks = [this] { return landed_ + announced_ + accepted_ + 4 * arrived_; };
  const uint64_t before = marks();
  accept_announced();
  for (; landed_ < (rdma_ ? accepted_ : puts_.size()); ++landed_) {
    Put& put = puts_[landed_];
    if (put.frames && !put.frames->is_done()) break;
    if (put.owes_receipt) receipts_.send(), ++receipts_sent_;
  }
  while (landed_ && accepted_ && arrived_ < credits_.completed() &&
         receipts_.completed() == receipts_sent_) {
    puts_.pop_front();
    --landed_, --announced_, --accepted_, ++arrived_;
  }
  return marks() != before;
}

void PutReceiver::accept_announced() {
  while (announced_ < puts_.size() && (puts_[announced_].announcement = announcements_.take()))
    ++announced_;
  for (; accepted_ < announced_; ++accepted_) {
    if (!rdma_) continue;
    Put& put = puts_[accepted_];
    const auto announcement = std::bit_cast<Announcement>(*put.announcement);
    if (announcement.is_written) {
      add_to(put.inbox.memory->bytes_received, put.inbox.bytes);
    } else if (has_stripes(*flow_.link, striping_, announcement.stripes)) {
      put.frames.emplace(flow_, striping_, put.inbox, arrived_ + accepted_, announcement.stripes,
                         false);
    } else {
      break;
    }
    rdma_->note_lent(-1);
  }
}

}  // namespace elastic
