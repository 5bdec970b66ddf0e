// What the user is told beside results and errors. Notices arise under locks and on other threads, so they
// wait until the thread that flushes can hand them to the listener, which runs Python.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace lazuli::tape {

// The line that recorded an op.
struct Origin {
  std::string scope;
  std::string function;
  std::string file;
  int64_t line;
  bool goes_into_programs;
  // Only while a profile is taken: the torch.nn.Module's path, and where on the timeline this was.
  std::string module;
  int64_t time;
  int64_t thread;
};

using OriginRef = std::shared_ptr<const Origin>;

namespace diagnostics {

enum class Topic : uint8_t { kWarning, kExplanation, kGraph };

struct Listener {
  void (*hear)(Topic topic, const std::string& text);
  Origin (*locate)();
  std::string (*name_module)();
};

void set_listener(const Listener& listener);

// Clients set the variables at any time, so each flush reads them.
void read_settings();
bool explains();      // PT_XLA_DEBUG
bool saves_graphs();  // XLA_SAVE_TENSORS_FILE

// Null unless XLA_IR_DEBUG or XLA_HLO_DEBUG is set, or a profile is taken. The caller must hold no lock.
OriginRef current_origin();

// The text is made when it is delivered.
void post(Topic topic, std::function<std::string()> text);
void post(Topic topic, std::string text);

// The caller must hold no lock.
void deliver();

// While it exists, this thread's reads are on behalf of an operator that falls back.
class FallingBack {
 public:
  explicit FallingBack(const std::string& name);
  FallingBack(const FallingBack&) = delete;
  FallingBack& operator=(const FallingBack&) = delete;
  ~FallingBack();

  static const std::string* current();

 private:
  const std::string* outer_;
};

}  // namespace diagnostics
}  // namespace lazuli::tape
