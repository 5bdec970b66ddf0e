#include <array>
#include <cstring>

#include "pjrt/client.h"
#include "support.h"

namespace lazuli::pjrt {
namespace {

constexpr const char* kSquare = R"(func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = stablehlo.multiply %x, %x : tensor<2xf32>
  return %0 : tensor<2xf32>
})";

using Pair = std::array<float, 2>;

class Pjrt : public testing::Test {
 protected:
  Buffer upload(const Pair& values) {
    return device.upload(std::as_bytes(std::span(values)), PJRT_Buffer_Type_F32, std::array{int64_t{2}});
  }

  Client client{Plugin::load(LAZULI_CPU_PLUGIN), {{"cpu_device_count", int64_t{2}}}};
  Device& device = client.devices().back();
};

TEST_F(Pjrt, RunsAProgramOnTheDeviceOfItsChoice) {
  EXPECT_EQ(client.devices().size(), 2U);
  const Buffer input = upload({3, -4});
  const auto executable = client.compile(kSquare, {});
  const Execution execution = executable->execute(std::array{&device}, std::array{input.handle()},
                                                  std::array{ResultSize{input.bytes()}}, {});
  execution.completion->wait();
  ASSERT_FALSE(execution.completion->error());
  execution.outputs[0].ready()->wait();
  Pair squares{};
  std::memcpy(squares.data(), execution.outputs[0].contents().get(), sizeof squares);
  EXPECT_EQ(squares, (Pair{9, 16}));
}

TEST_F(Pjrt, CountsTheBytesOfLiveBuffers) {
  {
    Buffer first = upload({1, 2});
    const Buffer moved = std::move(first), second = upload({3, 4});
    EXPECT_EQ(device.memory_use().bytes, 16);
  }
  EXPECT_EQ(device.memory_use().bytes, 0);
  EXPECT_EQ(device.memory_use().peak_bytes, 16);
}

TEST_F(Pjrt, BadInputThrowsAndLeavesTheClientUsable) {
  EXPECT_THROW(Plugin::load("no-such-plugin.so"), Error);
  EXPECT_THROW(client.compile("not a program", {}), Error);
  EXPECT_THROW(client.compile(kSquare, {{"no_such_flag", true}}), Error);
  EXPECT_NE(client.compile(kSquare, {}), nullptr);
}

}  // namespace
}  // namespace lazuli::pjrt
