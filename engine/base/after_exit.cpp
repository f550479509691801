#include "base/after_exit.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <new>

#include "base/os.h"

namespace elastic {
namespace {

struct Task {
  std::vector<std::string> command;
  Descriptor input;
  pid_t owner = getpid();
};

void run(int status, void* argument) {
  const std::unique_ptr<Task> task(static_cast<Task*>(argument));
  status &= 0xff;
  if (!status || task->owner != getpid()) return;
  task->command.push_back(std::to_string(status));
  std::vector<char*> words;
  for (std::string& word : task->command) words.push_back(word.data());
  words.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, task->input.fd(), STDIN_FILENO);
  pid_t child;
  if (posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ) == 0) {
    while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
  posix_spawn_file_actions_destroy(&actions);
}

}  // namespace

void run_after_failure(std::vector<std::string> command, int input_fd) {
  if (on_exit(run, new Task{std::move(command), Descriptor::copy_of(input_fd)}))
    throw std::bad_alloc();
}

void fail_at_exit() {
  const auto fail = [](int status, void*) {
    if (status & 0xff) return;
    std::fflush(nullptr);
    _exit(1);
  };
  if (on_exit(fail, nullptr)) throw std::bad_alloc();
}

}  // namespace elastic
