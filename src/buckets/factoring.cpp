#include "buckets/factoring.h"

namespace lazuli::buckets {

int64_t Factoring::add(int64_t size) {
  axes_.push_back({size, std::ssize(axes_)});
  return axes_.back().same_as;
}

int64_t Factoring::root_of(int64_t axis) {
  while (axes_[axis].same_as != axis) axis = axes_[axis].same_as = axes_[axes_[axis].same_as].same_as;
  return axis;
}

// The stack has its major axis last. Gives -1 at the end.
int64_t Factoring::pop_factor(hlo::Dims& stack) {
  while (!stack.empty()) {
    const int64_t axis = root_of(stack.back());
    stack.pop_back();
    if (axes_[axis].major >= 0) {
      stack.insert(stack.end(), {axes_[axis].minor, axes_[axis].major});
    } else if (axes_[axis].size > 1) {
      return axis;
    }
  }
  return -1;
}

void Factoring::split(int64_t axis, int64_t major_size) {
  const int64_t major = add(major_size), minor = add(size_of(axis) / major_size);
  axes_[axis].major = major;
  axes_[axis].minor = minor;
}

void Factoring::equate(const hlo::Dims& first, const hlo::Dims& second) {
  hlo::Dims left(first.rbegin(), first.rend()), right(second.rbegin(), second.rend());
  while (true) {
    const int64_t x = pop_factor(left), y = pop_factor(right);
    if (x < 0 || y < 0) return;
    int64_t x_size = size_of(x), y_size = size_of(y);
    if (x_size == y_size) {
      axes_[x].same_as = y;
    } else if (x_size % y_size == 0 || y_size % x_size == 0) {
      x_size > y_size ? split(x, y_size) : split(y, x_size);
      left.push_back(x);
      right.push_back(y);
    } else {
      while (x_size != y_size)
        x_size < y_size ? x_size *= size_of(pop_factor(left)) : y_size *= size_of(pop_factor(right));
    }
  }
}

hlo::Dims Factoring::factors_of(int64_t axis) {
  hlo::Dims stack{axis}, factors;
  for (int64_t factor = pop_factor(stack); factor >= 0; factor = pop_factor(stack)) factors.push_back(factor);
  return factors;
}

}  // namespace lazuli::buckets
