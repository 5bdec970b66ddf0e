#include "backends/cpu/ffi.h"

#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>

#include "backends/cpu/collectives/communicator.h"
#include "backends/cpu/kernels/kernel.h"
#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/spread/device_calls.h"
#include "backends/cpu/timers.h"
#include "base/attempt.h"
#include "base/timeline.h"
#include "runtime/profile.h"

namespace lazuli::cpu {
namespace {

namespace ffi = xla::ffi;

// No package has the header of PJRT's FFI extension, which declares these two.
struct RegisterHandlerArgs {
  size_t struct_size = offsetof(RegisterHandlerArgs, traits) + sizeof(traits);
  const char* target_name;
  size_t target_name_size;
  XLA_FFI_Handler* handler;
  const char* platform_name;
  size_t platform_name_size;
  int32_t traits = 0;
};

struct FfiExtension {
  PJRT_Extension_Base base;
  void* type_register;
  void* user_data_add;
  PJRT_Error* (*register_handler)(RegisterHandlerArgs*);
};

hlo::DType to_hlo(ffi::DataType dtype) {
  // In the order of hlo::DType.
  static constexpr std::array kDTypes{
      ffi::PRED, ffi::U8,   ffi::U16,      ffi::U32,    ffi::U64,        ffi::S8,         ffi::S16,
      ffi::S32,  ffi::S64,  ffi::F8E4M3FN, ffi::F8E5M2, ffi::F8E4M3FNUZ, ffi::F8E5M2FNUZ, ffi::F8E8M0FNU,
      ffi::F16,  ffi::BF16, ffi::F32,      ffi::F64,    ffi::C64,        ffi::C128};
  return static_cast<hlo::DType>(std::ranges::find(kDTypes, dtype) - kDTypes.begin());
}

Array array_of(ffi::AnyBuffer buffer) {
  const auto dims = buffer.dimensions();
  return {{to_hlo(buffer.element_type()), {dims.begin(), dims.end()}},
          static_cast<std::byte*>(buffer.untyped_data())};
}

Array array_of(ffi::Result<ffi::AnyBuffer> result) { return array_of(*result); }

// The first `count` of a call's operands or results.
template <typename Buffers>
std::vector<Array> arrays_of(const Buffers& buffers, size_t count) {
  std::vector<Array> arrays;
  arrays.reserve(count);
  for (size_t i = 0; i < count; ++i) arrays.push_back(array_of(*buffers.template get<ffi::AnyBuffer>(i)));
  return arrays;
}

std::span<const int64_t> numbers_of(const ffi::Dictionary& attributes) {
  if (!attributes.contains("numbers")) return {};
  const auto numbers = *attributes.get<ffi::Span<const int64_t>>("numbers");
  return {numbers.begin(), numbers.size()};
}

ffi::Error to_ffi(const Error& error) { return {ffi::ErrorCode::kAborted, error.what()}; }

using Routine = void (*)(const Call&);

std::unique_ptr<ffi::Ffi> bind_kernel(Routine routine) {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().Ctx<ffi::ThreadPool>().To(
      [routine](ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
                ffi::ThreadPool threads) {
        const auto error = error_of([&] {
          routine({arrays_of(operands, operands.size()), arrays_of(results, results.size()),
                   numbers_of(attributes), Pool(threads, attributes.contains("partitioned"))});
        });
        return error ? to_ffi(*error) : ffi::Error::Success();
      });
}

using Done = std::function<void(std::optional<Error>)>;

// A future, so that XLA's threads go on with the rest of the program while the peers are awaited.
ffi::Future future_of(const std::function<void(Done)>& start) {
  const ffi::Promise promise;
  ffi::Future future(promise);
  const auto finish = [promise](const std::optional<Error>& error) {
    error ? ffi::Promise(promise).SetError(to_ffi(*error)) : ffi::Promise(promise).SetAvailable();
  };
  if (const auto error = error_of([&] { start(finish); })) finish(error);
  return future;
}

ffi::Future start_collective(ffi::RemainingArgs operands, ffi::RemainingRets results,
                             ffi::Dictionary attributes) {
  return future_of([&](Done done) {
    // The effect token comes last, and its value means nothing.
    Communicator::get().start(
        {hlo::Collective::decode(numbers_of(attributes)), arrays_of(operands, operands.size() - 1),
         arrays_of(results, results.size() - 1)},
        std::move(done));
  });
}

ffi::Future start_device_collective(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                    ffi::Dictionary attributes, int32_t ordinal) {
  return future_of([&](Done done) {
    start_on_device(ordinal,
                    {hlo::Collective::decode(numbers_of(attributes)), arrays_of(operands, operands.size()),
                     arrays_of(results, results.size())},
                    std::move(done));
  });
}

ffi::Error give_partition_id(ffi::ResultBufferR0<ffi::U32> number, ffi::Dictionary attributes,
                             int32_t ordinal) {
  const auto error =
      error_of([&] { *number->typed_data() = numbers_of(attributes)[device_number(ordinal)]; });
  return error ? to_ffi(*error) : ffi::Error::Success();
}

ffi::Error start_timer(ffi::ResultBufferR0<ffi::S64> start) {
  *start->typed_data() = timeline::now();
  return ffi::Error::Success();
}

ffi::Error stop_timer(ffi::BufferR0<ffi::S64> start, ffi::ResultBufferR0<ffi::S64> length,
                      std::string_view name, int32_t ordinal) {
  *length->typed_data() = timeline::now() - *start.typed_data();
  runtime::profile::add(
      {std::string(name), fmt::format("CPU:{}", ordinal), *start.typed_data(), *length->typed_data()});
  return ffi::Error::Success();
}

// XLA first calls a handler to ask for its version. The plugin refuses any after 0.2, and the headers may be
// of any jaxlib: what these handlers use of them has stayed the same.
XLA_FFI_Error* call(const ffi::Ffi& handler, XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error* const error = handler.Call(frame);
  if (frame->extension_start != nullptr && frame->extension_start->type == XLA_FFI_Extension_Metadata)
    reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)
        ->metadata->api_version.minor_version = 2;
  return error;
}

// The handlers are never destroyed, since a program may run during the exit.
template <Routine kRoutine>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler = bind_kernel(kRoutine).release();
  return call(*handler, frame);
}

XLA_FFI_Error* handle_collective(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler =
      ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(start_collective).release();
  return call(*handler, frame);
}

XLA_FFI_Error* handle_device_collective(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler = ffi::Ffi::Bind()
                                             .RemainingArgs()
                                             .RemainingRets()
                                             .Attrs()
                                             .Ctx<ffi::DeviceOrdinal>()
                                             .To(start_device_collective)
                                             .release();
  return call(*handler, frame);
}

XLA_FFI_Error* handle_partition_id(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler = ffi::Ffi::Bind()
                                             .Ret<ffi::BufferR0<ffi::U32>>()
                                             .Attrs()
                                             .Ctx<ffi::DeviceOrdinal>()
                                             .To(give_partition_id)
                                             .release();
  return call(*handler, frame);
}

XLA_FFI_Error* handle_start_timer(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler =
      ffi::Ffi::Bind().Ret<ffi::BufferR0<ffi::S64>>().To(start_timer).release();
  return call(*handler, frame);
}

XLA_FFI_Error* handle_stop_timer(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler = ffi::Ffi::Bind()
                                             .Arg<ffi::BufferR0<ffi::S64>>()
                                             .Ret<ffi::BufferR0<ffi::S64>>()
                                             .Attr<std::string_view>("name")
                                             .Ctx<ffi::DeviceOrdinal>()
                                             .To(stop_timer)
                                             .release();
  return call(*handler, frame);
}

// In the order of hlo::Kernel.
constexpr std::array<XLA_FFI_Handler*, kKernelTargets.size()> kHandlers{handle<matmul>,
                                                                        handle<grouped_rows>,
                                                                        handle<grouped_sums>,
                                                                        handle<few_rows_matmul>,
                                                                        handle<convolution>,
                                                                        handle<input_gradient>,
                                                                        handle<filter_gradient>,
                                                                        handle<attention>,
                                                                        handle<attention_gradient>,
                                                                        handle<few_queries_attention>,
                                                                        handle<layer_norm>,
                                                                        handle<layer_norm_gradient>,
                                                                        handle<argmax>,
                                                                        handle<sums_of_squares>,
                                                                        handle<column_sums>,
                                                                        handle<column_moments>,
                                                                        handle<adam>,
                                                                        handle<replace_slices>,
                                                                        handle<random_bits>,
                                                                        handle<trsm>,
                                                                        handle<potrf>,
                                                                        handle<getrf>,
                                                                        handle<geqrf>,
                                                                        handle<orgqr>,
                                                                        handle<ormqr>,
                                                                        handle<syevd>,
                                                                        handle<gesdd>};

}  // namespace

void register_handlers(const pjrt::Plugin& plugin) {
  const auto* extension = reinterpret_cast<const FfiExtension*>(plugin.extension(PJRT_Extension_Type_FFI));
  require(extension != nullptr && extension->base.struct_size >= sizeof(FfiExtension),
          "this CPU plugin cannot call foreign functions; give it another PJRT_DEVICE than CPU");
  const auto add = [&](std::string_view target, XLA_FFI_Handler* handler) {
    constexpr std::string_view kPlatform = "Host";
    RegisterHandlerArgs args{.target_name = target.data(),
                             .target_name_size = target.size(),
                             .handler = handler,
                             .platform_name = kPlatform.data(),
                             .platform_name_size = kPlatform.size()};
    plugin.check(extension->register_handler(&args));
  };
  add(kCollectiveCallTarget, handle_collective);
  add(kDeviceCollectiveTarget, handle_device_collective);
  add(kPartitionIdTarget, handle_partition_id);
  add(kStartTimerTarget, handle_start_timer);
  add(kStopTimerTarget, handle_stop_timer);
  for (size_t i = 0; i < kHandlers.size(); ++i) add(kKernelTargets[i], kHandlers[i]);
}

}  // namespace lazuli::cpu
