// The standard StableHLO forms, which other plugins get, run here on four replicas inside the CPU plugin.
#include "hlo/collective.h"

#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "hlo/printer.h"
#include "pjrt/device.h"

namespace lazuli::hlo {
namespace {

using enum Collective::Kind;
using Rows = std::vector<Dims>;

constexpr int64_t kReplicas = 4;

class Replicas {
 public:
  Replicas() {
    constexpr std::string_view kName = "cpu_device_count";
    const PJRT_NamedValue count{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                                .name = kName.data(),
                                .name_size = kName.size(),
                                .type = PJRT_NamedValue_kInt64,
                                .int64_value = kReplicas,
                                .value_size = 1};
    client_ = LAZULI_PJRT_CALL(plugin_, Client_Create, .create_options = &count, .num_options = 1).client;
    const auto found = LAZULI_PJRT_CALL(plugin_, Client_AddressableDevices, .client = client_);
    for (PJRT_Device* device : std::span(found.addressable_devices, kReplicas))
      devices_.emplace_back(plugin_, client_, device);
  }
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;
  ~Replicas() { LAZULI_PJRT_RELEASE(plugin_, Client_Destroy, .client = client_); }

  // Replica r starts with {10 r + 1, 10 r + 2}. Gives each one's result, flattened.
  Rows run(const Collective& collective) {
    Builder builder;
    const Value x = builder.parameter({DType::kInt64, {2}}), token = constant(int64_t{0}, DType::kInt32);
    const Value result = standard_collective(collective, {x, token})[0];
    EXPECT_EQ(collective.result_types({x.type()}), std::vector{result.type()});
    PJRT_LoadedExecutable* const executable = compile(print_module(builder, {result}));

    std::vector<pjrt::Buffer> inputs;
    std::array<PJRT_Buffer*, kReplicas> arguments{}, outputs{};
    std::array<PJRT_Buffer**, kReplicas> argument_lists{}, output_lists{};
    for (int64_t r = 0; r < kReplicas; ++r) {
      const Dims values{10 * r + 1, 10 * r + 2};
      arguments[r] = inputs
                         .emplace_back(devices_[r].upload(std::as_bytes(std::span(values)),
                                                          PJRT_Buffer_Type_S64, x.dims()))
                         .handle();
      argument_lists[r] = &arguments[r];
      output_lists[r] = &outputs[r];
    }
    PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
    LAZULI_PJRT_CALL(plugin_, LoadedExecutable_Execute, .executable = executable, .options = &options,
                     .argument_lists = argument_lists.data(), .num_devices = kReplicas, .num_args = 1,
                     .output_lists = output_lists.data());
    Rows rows;
    for (int64_t r = 0; r < kReplicas; ++r) {
      const pjrt::Buffer output(devices_[r], outputs[r], result.type().bytes());
      output.ready()->wait();
      const auto contents = std::static_pointer_cast<const int64_t>(output.contents());
      rows.emplace_back(contents.get(), contents.get() + result.numel());
    }
    LAZULI_PJRT_RELEASE(plugin_, LoadedExecutable_Destroy, .executable = executable);
    return rows;
  }

 private:
  PJRT_LoadedExecutable* compile(std::string text) {
    // A CompileOptionsProto whose build options (field 3) have num_replicas (4) and num_partitions (5).
    const std::string options{3 << 3 | 2, 4, 4 << 3, kReplicas, 5 << 3, 1};
    const PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE,
                               .code = text.data(),
                               .code_size = text.size(),
                               .format = "mlir",
                               .format_size = 4};
    return LAZULI_PJRT_CALL(plugin_, Client_Compile, .client = client_, .program = &program,
                            .compile_options = options.data(), .compile_options_size = options.size())
        .executable;
  }

  const pjrt::Plugin& plugin_ = pjrt::Plugin::load(LAZULI_CPU_PLUGIN);
  PJRT_Client* client_ = nullptr;
  std::deque<pjrt::Device> devices_;
};

const Rows kAll{{0, 1, 2, 3}}, kHalves{{0, 1}, {3, 2}};

TEST(StandardCollective, AllReduceHasEveryReduction) {
  using enum Collective::Reduction;
  Replicas replicas;
  const std::vector<std::pair<Collective::Reduction, Dims>> cases{
      {kSum, {64, 68}}, {kProduct, {7161, 16896}}, {kMin, {1, 2}}, {kMax, {31, 32}},
      {kAnd, {1, 0}},   {kOr, {31, 62}},           {kXor, {0, 56}}};
  for (const auto& [reduction, expected] : cases) {
    EXPECT_EQ(replicas.run({kAllReduce, reduction, kAll}), Rows(kReplicas, expected));
  }
  EXPECT_EQ(replicas.run({kReduceScatter, kOr, kHalves}), (Rows{{11}, {14}, {54}, {31}}));
}

TEST(StandardCollective, GroupsWorkApartAndInTheirOwnOrder) {
  Replicas replicas;
  EXPECT_EQ(replicas.run({.kind = kAllGather, .groups = kHalves}),
            (Rows{{1, 2, 11, 12}, {1, 2, 11, 12}, {31, 32, 21, 22}, {31, 32, 21, 22}}));
  EXPECT_EQ(replicas.run({.kind = kReduceScatter, .groups = kHalves}), (Rows{{12}, {14}, {54}, {52}}));
  EXPECT_EQ(replicas.run({.kind = kAllToAll, .groups = kHalves}),
            (Rows{{1, 11}, {2, 12}, {32, 22}, {31, 21}}));
  EXPECT_EQ(replicas.run({.kind = kBroadcast, .groups = kHalves, .root = 1}),
            (Rows{{11, 12}, {11, 12}, {21, 22}, {21, 22}}));
}

TEST(StandardCollective, PermuteGivesZerosToThoseThatNoPairTargets) {
  EXPECT_EQ(Replicas().run({.kind = kPermute, .groups = kAll, .pairs = {{0, 1}, {1, 3}}}),
            (Rows{{0, 0}, {1, 2}, {0, 0}, {11, 12}}));
}

TEST(StandardCollective, SendAndReceiveAreTheEndsOfOnePermute) {
  EXPECT_EQ(Replicas().run({.kind = kReceive, .groups = kAll, .pairs = {{2, 0}}})[0], (Dims{21, 22}));
  Builder builder;
  const Values sent =
      standard_collective({.kind = kSend, .groups = kAll, .pairs = {{2, 0}}},
                          {builder.parameter({DType::kInt64, {2}}), builder.parameter({DType::kInt32, {}})});
  EXPECT_NE(print_module(builder, sent).find("source_target_pairs = dense<[[2, 0]]>"), std::string::npos);
}

}  // namespace
}  // namespace lazuli::hlo
