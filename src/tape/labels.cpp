#include "tape/labels.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace lazuli::tape {
namespace {

std::string with_first_replaced(std::string text, std::string_view old, std::string_view by) {
  const size_t at = text.find(old);
  return at == std::string::npos ? text : text.replace(at, old.size(), by);
}

}  // namespace

Label Label::in(std::string_view op_name) {
  Label label;
  for (size_t first = 0, end = 0; first < op_name.size(); first = end + 1) {
    end = std::min(op_name.find('/', first), op_name.size());
    std::string_view part = op_name.substr(first, end - first);
    const size_t dot = part.rfind('.');
    if (dot == std::string_view::npos) continue;
    size_t position = 0;
    if (std::from_chars(&part[dot] + 1, part.end(), position).ec == std::errc()) {
      label.position = position;
      part = part.substr(0, dot);
    }
    label.op = with_first_replaced(std::string(part), ".", "::");
  }
  return label;
}

std::string Label::text() const {
  return with_first_replaced(op, "::", ".") + (position ? fmt::format(".{}", *position) : "");
}

}  // namespace lazuli::tape
