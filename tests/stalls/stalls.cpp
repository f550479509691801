// Preloaded by `make test-stalls`: half of the workers often stall as they come back from a wait.
// A busy machine does that once in a while, which is too seldom to find the races in tests.
#include <dlfcn.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

namespace {

// A thread stalls for this share of its time at most, and can save up only so much of it.
constexpr double kShareMax = 0.4, kSavedSecondsMax = 0.4;
constexpr double kStallSecondsMax = 0.04;

double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

bool is_slow_worker() {
  const bool is_worker = getenv("TEST_ARRIVALS") || getenv("ELASTIC_COMM_JOB");
  return is_worker && (getpid() * 2654435761u) >> 31;
}

void stall(double chance) {
  thread_local double saved, last;
  thread_local unsigned seed;
  if (!is_slow_worker()) return;
  const double time = now();
  saved = std::min(saved + (time - last) * kShareMax, kSavedSecondsMax);
  last = time;
  seed += gettid();
  const auto random = [] { return rand_r(&seed) / static_cast<double>(RAND_MAX); };
  if (saved < kStallSecondsMax || random() >= chance) return;
  const double seconds = random() * kStallSecondsMax;
  saved -= seconds;
  const int error = errno;
  usleep(static_cast<useconds_t>(seconds * 1e6));
  errno = error;
}

template <auto function, typename... Arguments>
int call_and_stall(const char* name, double chance, Arguments... arguments) {
  static const auto real = reinterpret_cast<decltype(function)>(dlsym(RTLD_NEXT, name));
  const int result = real(arguments...);
  stall(chance);
  return result;
}

}  // namespace

// The engine waits in the first two, and the control thread in the last.
int sched_yield() noexcept { return call_and_stall<sched_yield>("sched_yield", 0.3); }

int ppoll(pollfd* fds, nfds_t count, const timespec* timeout, const sigset_t* mask) {
  return call_and_stall<ppoll>("ppoll", 0.5, fds, count, timeout, mask);
}

int epoll_wait(int fd, epoll_event* events, int count, int timeout) {
  return call_and_stall<epoll_wait>("epoll_wait", 0.05, fd, events, count, timeout);
}
