// The CPU plugin has its compiler and its runtime in one library. A compile brings about 100 MB of that into
// the process, and running needs a tenth.
#pragma once

#include <string>

namespace lazuli::cpu {

// Unmaps the pages of a loaded library that are plain copies of its file. Those that are used again come back
// by themselves.
void release_code_pages(const std::string& library_path);

}  // namespace lazuli::cpu
