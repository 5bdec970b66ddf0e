// What the library needs from the operating system: threads, forks, memory and a clean exit.
#pragma once

#include <cstdint>
#include <functional>

namespace lazuli::process {

// Runs `work`, which must not throw, on a detached thread whose stack is deep enough for a compiler.
void run_in_background(std::function<void()> work);

// Counts from 1, and is never used again.
uint32_t thread_number();

// True in the children forked after a call of `watch_for_forks`. They have none of the runtime's threads.
void watch_for_forks();
bool forked();

// Those that this process may run on, or fewer if its cgroup has the time of fewer.
int64_t cores();

// Memory plus swap, within the cgroup's limits. Beyond this, Linux refuses an allocation or ends the process.
int64_t memory_bytes();

// Gives the C library's unused pages back to the kernel.
void release_free_memory();

// Call last before exiting. A compile cannot be cancelled, and would crash in the libraries' static
// destructors; if one is still running after a grace period, the process ends without running them.
void prepare_for_exit();

}  // namespace lazuli::process
