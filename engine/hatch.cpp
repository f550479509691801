#include "hatch.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace elastic {
namespace {

using std::chrono::milliseconds;

constexpr double kKeySeconds = 0.5, kAnswerSeconds = 5;
// Frames may be read without the GIL only while they stand still.
constexpr int64_t kStuckNanoseconds = 750'000'000;
constexpr size_t kStackBytesMax = 256 << 10;
constexpr milliseconds kRetryPause{100};

bool same_in_constant_time(const std::string& a, const std::string& b) {
  unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= static_cast<unsigned char>(a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace

Hatch::Hatch(std::shared_ptr<Recorder> recorder, int listener_fd, std::string key, int stacks_fd,
             int signal)
    : recorder_(std::move(recorder)),
      listener_(listener_fd),
      key_(std::move(key)),
      stacks_fd_(stacks_fd),
      signal_(signal),
      thread_(start_thread("ec-hatch", [this] { run(); })) {}

void Hatch::close() {
  if (closing_.exchange(true)) return;
  listener_->shut_down();
  {
    std::lock_guard lock(visitor_mutex_);
    if (visitor_) visitor_->shut_down();
  }
  thread_.join();
  listener_.reset();
}

void Hatch::run() {
  auto receive = [this](const Socket* visitor) {
    std::lock_guard lock(visitor_mutex_);
    visitor_ = visitor;
  };
  while (!closing_) {
    std::optional<Socket> visitor;
    try {
      const Descriptor accepted(
          checked(accept4(listener_->fd(), nullptr, nullptr, SOCK_CLOEXEC), "accepting"));
      receive(&visitor.emplace(accepted.fd()));
      answer(*visitor);
    } catch (const std::exception&) {
      if (!closing_) std::this_thread::sleep_for(kRetryPause);
    }
    receive(nullptr);
  }
}

bool Hatch::await(const Socket& socket, short events, Clock::time_point until) const {
  pollfd entry{socket.fd(), events, 0};
  const auto span = std::chrono::ceil<milliseconds>(until - Clock::now()).count();
  return !closing_ && span > 0 && poll(&entry, 1, static_cast<int>(span)) > 0;
}

void Hatch::answer(const Socket& visitor) {
  std::string key(key_.size(), '\0');
  auto until = after(kKeySeconds);
  for (size_t done = 0; done < key.size();) {
    if (!await(visitor, POLLIN, until)) return;
    const ssize_t got = recv(visitor.fd(), key.data() + done, key.size() - done, MSG_DONTWAIT);
    if (got <= 0) return;
    done += static_cast<size_t>(got);
  }
  if (!same_in_constant_time(key, key_)) return;

  const std::string entries = recorder_->entries();
  const Preamble preamble{
      {'e', 'c', '-', 'd', 'u', 'm', 'p', '1'}, nanoseconds_of(Clock::now()), entries.size()};
  const std::string reply =
      std::string(reinterpret_cast<const char*>(&preamble), sizeof preamble) + entries + stacks();
  until = after(kAnswerSeconds);
  for (size_t done = 0; done < reply.size() && await(visitor, POLLOUT, until);) {
    const ssize_t written =
        send(visitor.fd(), reply.data() + done, reply.size() - done, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (written < 0 && errno != EAGAIN) return;
    done += static_cast<size_t>(std::max<ssize_t>(written, 0));
  }
}

std::string Hatch::stacks() const {
  static std::mutex mutex;  // All hatches of a process share the file.
  struct sigaction action {};
  if (!signal_ || nanoseconds_of(Clock::now()) - python_ran_at_ < kStuckNanoseconds) return {};
  // Without a handler, the signal would end the process.
  if (sigaction(signal_, nullptr, &action) || action.sa_handler == SIG_DFL) return {};
  std::lock_guard lock(mutex);
  if (ftruncate(stacks_fd_, 0) || lseek(stacks_fd_, 0, SEEK_SET)) return {};
  // The handler runs on this thread, so no system call of the user's is interrupted.
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal_);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  pthread_kill(pthread_self(), signal_);
  pthread_sigmask(SIG_BLOCK, &only, nullptr);
  std::string text(kStackBytesMax, '\0');
  text.resize(std::max<ssize_t>(pread(stacks_fd_, text.data(), text.size(), 0), 0));
  return text;
}

}  // namespace elastic
