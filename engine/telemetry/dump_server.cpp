#include "telemetry/dump_server.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace elastic {
namespace {

using std::chrono::milliseconds;

constexpr double kProofSeconds = 0.5, kAnswerSeconds = 5;
constexpr size_t kProofBytes = 64;
// Python's frames are safe to read without the GIL only once it has not run for this long.
constexpr int64_t kStuckNanoseconds = 750'000'000;
constexpr size_t kStackBytesMax = 256 << 10;
constexpr milliseconds kRetryPause{100};

bool same_in_constant_time(const std::string& a, const std::string& b) {
  unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= static_cast<unsigned char>(a[i] ^ b[i]);
  return difference == 0;
}

template <typename T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace

DumpServer::DumpServer(std::shared_ptr<Recorder> recorder, int listener_fd, const CipherKey& key,
                       int stacks_fd, int signal)
    : recorder_(std::move(recorder)),
      listener_(listener_fd),
      key_(key),
      stacks_fd_(stacks_fd),
      signal_(signal),
      thread_(start_thread("ec-dump_server", [this] { run(); })) {}

void DumpServer::close() {
  if (closing_.exchange(true)) return;
  listener_->shut_down();
  {
    std::lock_guard lock(client_mutex_);
    if (client_) client_->shut_down();
  }
  thread_.join();
  listener_.reset();
}

void DumpServer::run() {
  auto set_client = [this](const Socket* client) {
    std::lock_guard lock(client_mutex_);
    client_ = client;
  };
  while (!closing_) {
    std::optional<Socket> client;
    try {
      const Descriptor accepted(
          checked(accept4(listener_->fd(), nullptr, nullptr, SOCK_CLOEXEC), "accepting"));
      set_client(&client.emplace(accepted.fd()));
      answer(*client);
    } catch (const std::exception&) {
      if (!closing_) std::this_thread::sleep_for(kRetryPause);
    }
    set_client(nullptr);
  }
}

bool DumpServer::await(const Socket& socket, short events, Clock::time_point until) const {
  pollfd entry{socket.fd(), events, 0};
  const auto span = std::chrono::ceil<milliseconds>(until - Clock::now()).count();
  return !closing_ && span > 0 && poll(&entry, 1, static_cast<int>(span)) > 0;
}

void DumpServer::answer(const Socket& client) {
  ++connections_;  // The key is this dump server's alone, so a count makes each nonce unique.
  const Greeting greeting{
      {'e', 'c', '-', 'd', 'u', 'm', 'p', '2'},
      {static_cast<uint32_t>(connections_), static_cast<uint32_t>(connections_ >> 32), 0}};
  if (!send_all(client, bytes_of(greeting))) return;
  std::string proof(kProofBytes, '\0');
  const std::string expected = chacha20(key_, greeting.nonce, 0, proof);
  const auto until = after(kProofSeconds);
  for (size_t done = 0; done < proof.size();) {
    if (!await(client, POLLIN, until)) return;
    const ssize_t got = recv(client.fd(), proof.data() + done, proof.size() - done, MSG_DONTWAIT);
    if (got <= 0) return;
    done += static_cast<size_t>(got);
  }
  if (!same_in_constant_time(proof, expected)) return;

  const std::string entries = recorder_->entries();
  const Preamble preamble{
      {'e', 'c', '-', 'd', 'u', 'm', 'p', '2'}, nanoseconds_of(Clock::now()), entries.size()};
  send_all(client, chacha20(key_, greeting.nonce, 1, bytes_of(preamble) + entries + stacks()));
}

bool DumpServer::send_all(const Socket& client, const std::string& bytes) const {
  const auto until = after(kAnswerSeconds);
  for (size_t done = 0; done < bytes.size();) {
    if (!await(client, POLLOUT, until)) return false;
    const ssize_t written =
        send(client.fd(), bytes.data() + done, bytes.size() - done, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (written < 0 && errno != EAGAIN) return false;
    done += static_cast<size_t>(std::max<ssize_t>(written, 0));
  }
  return true;
}

std::string DumpServer::stacks() const {
  static std::mutex mutex;  // All dump servers of a process share the file.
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
