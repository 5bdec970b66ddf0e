// Moves arrays that are read again and again into huge pages. In a virtual machine, looking small ones up
// takes a seventh of the time of reading them, and most matrices are too small to have been given huge ones
// of their own.
#pragma once

#include <cstddef>
#include <span>

namespace lazuli::cpu {

void note_streamed(std::span<const std::byte> array);

}  // namespace lazuli::cpu
