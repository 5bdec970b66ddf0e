#include "backends/cpu/code_pages.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <span>

namespace lazuli::cpu {
namespace {

// Otherwise the loader has written to its code.
bool has_only_relocated_data(const link_map& library) {
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_TEXTREL || (entry->d_tag == DT_FLAGS && (entry->d_un.d_val & DF_TEXTREL) != 0))
      return false;
  }
  return true;
}

int release_if_same(dl_phdr_info* loaded, size_t /*size*/, void* library) {
  if (loaded->dlpi_addr != static_cast<const link_map*>(library)->l_addr) return 0;
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  for (const ElfW(Phdr) & segment : std::span(loaded->dlpi_phdr, loaded->dlpi_phnum)) {
    const uintptr_t start = loaded->dlpi_addr + segment.p_vaddr;
    const uintptr_t first = (start + page - 1) / page * page, end = (start + segment.p_filesz) / page * page;
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) != 0 || first >= end) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as integers.
    madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
  return 1;
}

}  // namespace

void release_code_pages(const std::string& library_path) {
  void* const library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return;
  link_map* map = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 && has_only_relocated_data(*map))
    dl_iterate_phdr(release_if_same, map);
  dlclose(library);
}

}  // namespace lazuli::cpu
