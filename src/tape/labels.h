// How a program's instructions say which operator they come from, so that a profile can. XLA keeps a label as
// the `op_name` of an instruction, and gives a fusion that of its last.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace lazuli::tape {

struct Label {
  // Inlining and scopes put other names in front.
  static Label in(std::string_view op_name);

  // Such as `aten.addmm.17`. XLA's GPU profiler would take `::` for the end of the name.
  std::string text() const;

  std::string op;                  // Its qualified name.
  std::optional<size_t> position;  // In the graph of `main`.
};

}  // namespace lazuli::tape
