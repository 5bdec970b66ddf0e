#pragma once

namespace lazuli::process {

// While one exists, a process that is ending without an error waits.
class FinishedBeforeExit {
 public:
  FinishedBeforeExit();
  FinishedBeforeExit(const FinishedBeforeExit&) = delete;
  FinishedBeforeExit& operator=(const FinishedBeforeExit&) = delete;
  ~FinishedBeforeExit();
};

}  // namespace lazuli::process
