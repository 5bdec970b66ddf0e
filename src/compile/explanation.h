// Says why a graph is compiled, and warns once about a run that keeps compiling.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>

#include "tape/graph.h"

namespace lazuli::compile {

// The first thing in which `now` differs, in the user's terms.
std::string first_difference(const tape::Graph& before, const tape::Graph& now);

class Explainer {
 public:
  // `launch` counts the graphs that the device has been given. `padded` is compiled in its place, if not
  // null.
  void note_compile(const tape::Graph& graph, int64_t launch, const tape::Graph* padded = nullptr);

  // Of a graph that is replayed, or that has failed.
  static void note_part(const tape::Graph& graph);

  static void note_replay(const tape::Graph& graph);

  // Why a graph whose sizes vary is not padded as a whole.
  static void note_true_shapes(const tape::Graph& graph, std::span<const size_t> ops);
  static void note_refusal(const Error& error);

 private:
  std::string explain(const tape::Graph& graph) const;

  std::deque<tape::Graph> compiled_;  // Only under PT_XLA_DEBUG.
  std::deque<int64_t> launches_;
};

}  // namespace lazuli::compile
