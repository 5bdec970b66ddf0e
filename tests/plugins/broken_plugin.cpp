// The CPU plugin with the fault that the variable FAULT names.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <cstdlib>
#include <string_view>

extern "C" [[gnu::visibility("default")]] const PJRT_Api*
GetPjrtApi() {  // NOLINT(readability-identifier-naming)
  void* const real = dlopen(std::getenv("REAL_PLUGIN"), RTLD_NOW);
  static PJRT_Api api;
  api = *reinterpret_cast<const PJRT_Api* (*)()>(dlsym(real, "GetPjrtApi"))();
  const std::string_view fault = std::getenv("FAULT");
  if (fault == "old") api.pjrt_api_version.minor_version = 20;
  if (fault == "new") api.pjrt_api_version.major_version = 1;
  if (fault == "tiny") api.struct_size = sizeof(size_t);
  if (fault == "short") api.struct_size = offsetof(PJRT_Api, PJRT_Buffer_Destroy);
  if (fault == "no entry") api.PJRT_Client_Compile = nullptr;
  if (fault == "no hardware") {
    api.PJRT_Client_AddressableDevices = [](PJRT_Client_AddressableDevices_Args* args) -> PJRT_Error* {
      args->num_addressable_devices = 0;
      return nullptr;
    };
  }
  return &api;
}
