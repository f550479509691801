// Serves the flight record and Python's stacks without the GIL, so that a worker can be diagnosed
// while one of its threads is stuck holding the GIL.
#pragma once

#include <memory>
#include <string>

#include "telemetry/chacha20.h"
#include "telemetry/recorder.h"

namespace elastic {

// A client gets a Greeting, and proves that it has the key with the first block of ChaCha20's
// stream for that nonce. The rest of the stream encrypts a Preamble, the record's entries, and then
// the stacks. So the network sees neither the key nor the stacks, and a proof cannot be replayed.
class DumpServer {
 public:
  struct Greeting {
    char magic[8];
    CipherNonce nonce;
  };
  struct Preamble {
    char magic[8];
    int64_t now;
    uint64_t entry_bytes;
  };

  // Python's faulthandler must write to `stacks_fd` on `signal`. With signal 0 there are no stacks.
  DumpServer(std::shared_ptr<Recorder> recorder, int listener_fd, const CipherKey& key,
             int stacks_fd, int signal);
  ~DumpServer() { close(); }

  void note_python_runs() { python_ran_at_ = nanoseconds_of(Clock::now()); }
  void close();
  bool inherited() const { return forks_ != forks_so_far(); }

 private:
  void run();
  void answer(const Socket& client);
  bool await(const Socket& socket, short events, Clock::time_point until) const;
  bool send_all(const Socket& client, const std::string& bytes) const;
  std::string stacks() const;

  const std::shared_ptr<Recorder> recorder_;
  std::optional<Socket> listener_;
  const CipherKey key_;
  const int stacks_fd_, signal_;
  const unsigned forks_ = forks_so_far();
  uint64_t connections_ = 0;
  std::atomic<int64_t> python_ran_at_{nanoseconds_of(Clock::now())};
  std::atomic<bool> closing_{false};
  std::mutex client_mutex_;
  const Socket* client_ = nullptr;
  std::thread thread_;
};

}  // namespace elastic
