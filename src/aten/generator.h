// Random generators for the xla device. A generator's state is one 63-bit integer, because training loops
// save it as one int64. Each random operator takes the state as its key, and advances it.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>

namespace lazuli::aten {

// Until it is seeded, it has the seed of PyTorch's default CPU generator. Does not start the runtime.
const at::Generator& default_generator(c10::DeviceIndex index);

// Seeds every device's default generator, those not yet used included.
void seed_default_generators(uint64_t seed);

// From the device's default generator if none is given.
int64_t next_key(const std::optional<at::Generator>& generator, c10::DeviceIndex index);

int64_t key_after(int64_t key);

int64_t state_of(const at::Generator& generator);

}  // namespace lazuli::aten
