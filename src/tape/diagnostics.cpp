#include "tape/diagnostics.h"

#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <utility>

#include "base/settings.h"
#include "base/timeline.h"

namespace lazuli::tape::diagnostics {
namespace {

struct Mailbox {
  std::mutex mutex;
  std::deque<std::pair<Topic, std::function<std::string()>>> notices;
};

// Never destroyed: a compile may still post while the process exits.
Mailbox& mailbox() {
  static auto& instance = *new Mailbox;
  return instance;
}

Listener current_listener{};
std::atomic<bool> is_explaining = false, is_saving = false, is_locating = false, is_annotating = false;
thread_local const std::string* falling_back = nullptr;

}  // namespace

void set_listener(const Listener& listener) { current_listener = listener; }

void read_settings() {
  is_explaining = settings::flag("PT_XLA_DEBUG") || settings::integer("PT_XLA_DEBUG_LEVEL") > 0;
  is_saving = settings::is_set("XLA_SAVE_TENSORS_FILE");
  is_annotating = settings::flag("XLA_HLO_DEBUG");
  is_locating = current_listener.locate != nullptr && (is_annotating || settings::flag("XLA_IR_DEBUG"));
}

bool explains() { return is_explaining; }
bool saves_graphs() { return is_saving; }

OriginRef current_origin() {
  const bool locates = is_locating.load(std::memory_order_relaxed);
  if (!locates && !timeline::enabled.load(std::memory_order_relaxed)) [[likely]] {
    return nullptr;
  }
  Origin origin = locates ? current_listener.locate() : Origin{};
  origin.goes_into_programs = is_annotating;
  origin.time = timeline::start();
  if (origin.time != 0 && current_listener.name_module != nullptr) {
    origin.module = current_listener.name_module();
    origin.thread = gettid();
  }
  return std::make_shared<const Origin>(std::move(origin));
}

void post(Topic topic, std::function<std::string()> text) {
  const std::scoped_lock lock(mailbox().mutex);
  mailbox().notices.emplace_back(topic, std::move(text));
}

void post(Topic topic, std::string text) {
  post(topic, [text = std::move(text)] { return text; });
}

void deliver() {
  for (std::unique_lock lock(mailbox().mutex); !mailbox().notices.empty(); lock.lock()) {
    const auto [topic, text] = std::move(mailbox().notices.front());
    mailbox().notices.pop_front();
    lock.unlock();
    if (current_listener.hear != nullptr) current_listener.hear(topic, text());
  }
}

FallingBack::FallingBack(const std::string& name) : outer_(std::exchange(falling_back, &name)) {}
FallingBack::~FallingBack() { falling_back = outer_; }
const std::string* FallingBack::current() { return falling_back; }

}  // namespace lazuli::tape::diagnostics
