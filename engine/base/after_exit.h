// Exit handlers that depend on the exit status. Python's own handlers are not told the status of
// `sys.exit`, but C's are.
#pragma once

#include <string>
#include <vector>

namespace elastic {

// If this process exits with a status other than 0, it first runs `command` to its end, with that
// status as one more argument and with a copy of `input_fd` as its standard input.
void run_after_failure(std::vector<std::string> command, int input_fd);

// Turns an exit with status 0 into one with 1, once Python has ended.
void fail_at_exit();

}  // namespace elastic
