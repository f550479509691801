// A small coverage-guided fuzzer for GCC, which has no libFuzzer.
//
//   fuzzer SECONDS SEED CRASH_FILE    Fuzzes, and saves the input that fails.
//   fuzzer CRASH_FILE                 Runs that input again.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);
extern "C" void __sanitizer_set_death_callback(void (*callback)());

namespace {

using Input = std::vector<uint8_t>;

constexpr size_t kEdges = 1 << 15;
constexpr size_t kInputBytesMax = 1024;
constexpr unsigned kHangSeconds = 30;

alignas(8) uint8_t g_hits[kEdges];
uint8_t g_seen[kEdges];  // A bit for each power of two of an edge's count.
thread_local uintptr_t g_previous;
Input g_input;
const char* g_crash_file;
std::mt19937_64 g_random;

size_t below(size_t limit) { return g_random() % limit; }

void save_input() {
  const int file = open(g_crash_file, O_WRONLY | O_CREAT | O_TRUNC, 0644);
  [[maybe_unused]] const ssize_t written = write(file, g_input.data(), g_input.size());
}

void mutate(Input& input, const Input& other) {
  constexpr uint8_t kEdgeValues[] = {0, 1, 2, 0x7f, 0x80, 0xfe, 0xff};
  const size_t at = below(input.size());
  const size_t from = below(other.size());
  switch (below(6)) {
    case 0:
      input[at] ^= 1 << below(8);
      break;
    case 1:
      input[at] = g_random();
      break;
    case 2:
      input[at] = kEdgeValues[below(sizeof kEdgeValues)];
      break;
    case 3:
      for (size_t count = 1 + below(8); count--;) input.insert(input.begin() + at, g_random());
      break;
    case 4:
      input.erase(input.begin() + at, input.begin() + std::min(at + below(8), input.size() - 1));
      break;
    default:
      input.insert(input.begin() + at, other.begin() + from,
                   other.begin() + std::min(from + below(64), other.size()));
  }
  input.resize(std::min(input.size(), kInputBytesMax));
}

bool found_something_new() {
  bool found = false;
  for (size_t word = 0; word < kEdges; word += 8) {
    uint64_t any;
    std::memcpy(&any, g_hits + word, sizeof any);
    for (size_t edge = word; any && edge < word + 8; ++edge) {
      const uint8_t bit = std::bit_floor(g_hits[edge]);
      found |= (bit & ~g_seen[edge]) != 0;
      g_seen[edge] |= bit;
      g_hits[edge] = 0;
    }
  }
  return found;
}

void fuzz(double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  std::vector<Input> corpus(32, Input(64));
  for (Input& input : corpus) std::ranges::generate(input, std::ref(g_random));
  size_t runs = 0;
  for (; Clock::now() < end; ++runs) {
    g_input = corpus[below(corpus.size())];
    for (size_t count = 1 << below(4); count--;) mutate(g_input, corpus[below(corpus.size())]);
    alarm(kHangSeconds);
    LLVMFuzzerTestOneInput(g_input.data(), g_input.size());
    if (found_something_new()) corpus.push_back(g_input);
  }
  alarm(0);
  std::printf("runs %zu\nedges %zu\n", runs, kEdges - std::ranges::count(g_seen, 0));
}

}  // namespace

// GCC calls it in each basic block of what is compiled with -fsanitize-coverage=trace-pc.
extern "C" void __sanitizer_cov_trace_pc() {
  const auto here = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  const uintptr_t block = here * 0x9e3779b97f4a7c15 >> 40;
  ++g_hits[(block ^ g_previous) % kEdges];
  g_previous = block >> 1;
}

extern "C" const char* __asan_default_options() { return "handle_abort=1"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }

int main(int count, char** words) {
  if (count == 2) {
    std::ifstream file(words[1], std::ios::binary);
    g_input.assign(std::istreambuf_iterator<char>(file), {});
    return file ? LLVMFuzzerTestOneInput(g_input.data(), g_input.size()) : 2;
  }
  if (count != 4) return 2;
  g_random.seed(std::stoull(words[2]));
  g_crash_file = words[3];
  __sanitizer_set_death_callback(save_input);
  std::signal(SIGALRM, [](int) { std::abort(); });
  fuzz(std::stod(words[1]));
}
