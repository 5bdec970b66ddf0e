#include "base/settings_table.h"

#include <limits>

namespace lazuli::settings {
namespace {

constexpr int64_t kMaxDevices = std::numeric_limits<int8_t>::max();  // PyTorch's device index.
constexpr int64_t kMaxMeshDevices = 2048;  // The CPU plugin has four threads for each.
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();
constexpr double kSecondsInAYear = 365 * 86400;

constexpr Flag kOn{true}, kOff{false}, kNoDefault{};
constexpr Text kText{}, kPath{.is_path = true};

std::vector<Setting> make_table() {
  using enum Topic;
  const Choice graph_formats{{"text", "hlo", "stablehlo"}};
  return {
      {"PJRT_DEVICE", kDevices, kText,
       "The type of device: by default `TPU` beside one, or else `CPU`. See [plugins](plugins.md)."},
      {"PJRT_LIBRARY_PATH", kDevices, kPath, "A PJRT plugin to load instead of the type's own."},
      {"TPU_LIBRARY_PATH", kDevices, kPath, "A library to load instead of the installed `libtpu`."},
      {"LAZULI_CLIENT_OPTIONS", kDevices, kText,
       "A JSON object of options for the client of any plugin but the CPU's."},
      {"PJRT_DYNAMIC_PLUGINS", kDevices, kOn, "Whether installed packages supply plugins."},
      {"PJRT_ALLOCATOR_PREALLOCATE", kDevices, kOff,
       "Whether the CUDA plugin takes all its memory at the start, which leaves PyTorch's allocator little."},
      {"PJRT_ALLOCATOR_FRACTION", kDevices, Number{{}, 1e-6, 1},
       "The most of a GPU's memory that the CUDA plugin takes. By default, XLA decides."},
      {"PJRT_ALLOCATOR_CUDA_ASYNC", kDevices, kOff, "Whether the CUDA plugin uses CUDA's own memory pool."},
      {"CPU_NUM_DEVICES", kDevices, Integer{1, 1, kMaxMeshDevices},
       "The devices of one process, or the processes of `torch_xla.launch`. More than 127 need SPMD mode."},
      {"LAZULI_EMULATE_TPU", kDevices, Integer{0, 0, kMaxDevices},
       "This many CPU devices [pass for a TPU](libraries.md#emulating-a-tpu)."},
      {"LAZULI_EMULATION_NOTICED", kDevices, kOff,
       "Leaves out the notice of that. Lazuli sets it, so that a job's ranks do not each print one."},
      {"XLA_USE_SPMD", kDevices, kOff, "Starts in [SPMD](spmd.md) mode."},
      {"LAZULI_COLLECTIVE_TIMEOUT", kDevices, Number{1800, 0.001, kSecondsInAYear},
       "Seconds to wait for [other ranks](distributed.md#failures)."},

      {"LAZULI_COMPILE", kCompiling, Choice{{"auto", "always"}},
       "With `always`, no graph is [replayed](steps.md#when-a-graph-compiles)."},
      {"LAZULI_BUCKETS", kCompiling, Choice{{"auto", "never", "always"}},
       "Whether sizes that vary are [padded to buckets](shapes.md). With `always` every size is, to test "
       "that."},
      {"LAZULI_BACKGROUND_COMPILE", kCompiling, kOn,
       "Whether a step goes on [in another way](steps.md#compiling-in-the-background) while it is compiled."},
      {"LAZULI_AUTO_SYNC", kCompiling, kOn,
       "Whether optimizers and backward passes end the steps of a loop that never calls `sync`."},
      {"LAZULI_KERNELS", kCompiling, kOn,
       "Whether programs for the CPU plugin call Lazuli's kernels, and `custom_kernel` calls "
       "[JAX's](kernels.md) on a TPU. Otherwise they are plain StableHLO."},
      {"LAZULI_KERNELS_OFF", kCompiling, kText,
       "[Kernels](performance.md#what-each-kernel-gains) that the CPU goes without, such as `winograd,adam`. "
       "It is read once."},
      {"LAZULI_NATIVE_BF16", kCompiling, kNoDefault,
       "Whether those kernels keep matmuls and convolutions in bfloat16, and do not widen them to float32. "
       "By "
       "default they do on a processor with AVX512-BF16."},
      {"LAZULI_CUDNN_ATTENTION", kCompiling, kOff,
       "Whether programs for a GPU call [cuDNN's attention](attention.md#the-vendors-kernels)."},
      {"LAZULI_PALLAS_ATTENTION", kCompiling, kOff,
       "Whether programs for a TPU call [JAX's flash attention](attention.md#the-vendors-kernels)."},
      {"LAZULI_FALLBACK", kCompiling, Choice{{"warn", "silent", "error"}},
       "What happens when an operator falls back to the CPU. It warns once for each operator."},
      {"LAZULI_MAX_PROGRAM_OPS", kCompiling, Integer{32768, 1, 1 << 30},
       "The most operators in one program."},
      {"LAZULI_CACHE_BLOCKS", kCompiling, kOn,
       "Whether the CPU plugin's freed memory is kept for the next run, which is faster."},
      {"XLA_COMPILATION_CACHE_SIZE", kCompiling, Integer{512, 1, 1 << 20},
       "The compiled programs that are kept in memory."},
      {"XLA_PERSISTENT_CACHE_PATH", kCompiling, kPath,
       "The directory of the [persistent cache](compiling.md#the-persistent-cache)."},
      {"XLA_PERSISTENT_CACHE_READ_ONLY", kCompiling, kOff, "Stores nothing there."},
      {"LAZULI_PERSISTENT_CACHE_MB", kCompiling, Integer{2048, 1, int64_t{1} << 40}, "Its greatest size."},
      {"XLA_USE_BF16", kCompiling, kOff,
       "Stores float32 and float64 [as bfloat16](pytorch-features.md#mixed-precision)."},
      {"XLA_DOWNCAST_BF16", kCompiling, kOff, "Stores float32 as bfloat16, and float64 as float32."},
      {"XLA_USE_F16", kCompiling, kOff, "Stores float32 and float64 as float16."},

      {"PT_XLA_DEBUG", kDebugging, kOff, "[Explains](debugging.md) each compile and each split of a step."},
      {"PT_XLA_DEBUG_LEVEL", kDebugging, Integer{0, 0, kMaxCount}, "Above 0, does the same."},
      {"PT_XLA_DEBUG_FILE", kDebugging, kPath, "Takes those lines instead of standard error."},
      {"XLA_SAVE_TENSORS_FILE", kDebugging, kPath,
       "Every launched graph is appended to this path plus `.RANK`."},
      {"XLA_SAVE_TENSORS_FMT", kDebugging, graph_formats, "The form of those graphs."},
      {"XLA_IR_DEBUG", kDebugging, kOff,
       "Gives each recorded operator its line, and the `Trace`s around it."},
      {"XLA_HLO_DEBUG", kDebugging, kOff, "Also writes those into the program."},
      {"XLA_METRICS_FILE", kDebugging, kPath,
       "The metrics report is appended here after each step. It may be `STDOUT` or `STDERR`."},
      {"LAZULI_PROFILE_DIR", kDebugging, kPath, "Where `debug.profiler.start_server` writes its spans."},
      {"SAVE_GRAPH_FMT", kDebugging, graph_formats, "The form that `debug.graph_saver` writes."},
      {"MODELCMP_SAVEDIR", kDebugging, kPath,
       "Where `debug.model_comparator` saves, unless it is configured."},
      {"RATE_TRACKER_SMOOTHING", kDebugging, Number{0.4, 0, 1},
       "The weight of the past in `xm.RateTracker`."},

      {"XLA_FLAGS", kOfOthers, kText,
       "XLA's own flags. They override Lazuli's own choices, and passes that they disable are joined with "
       "Lazuli's. `torch_xla.set_custom_compile_options` changes them later."},
      {"PJRT_NPROC", kOfOthers, Integer{{}, 1, kMaxCount},
       "The threads of the CPU plugin. By default, this process's share of the cores, and with several "
       "devices at least two for each."},
      {"RANK", kOfOthers, Integer{0, 0, kMaxCount},
       "This process's rank, from `torchrun` or `torch_xla.launch`."},
      {"WORLD_SIZE", kOfOthers, Integer{1, 1, kMaxCount},
       "The number of ranks. It counts only beside `RANK`."},
      {"LOCAL_WORLD_SIZE", kOfOthers, Integer{{}, 1, kMaxCount}, "The ranks on this host. By default, all."},
  };
}

}  // namespace

// Never destroyed: other threads may still read a setting while the process exits.
const std::vector<Setting>& table() {
  static const auto& instance = *new std::vector(make_table());
  return instance;
}

}  // namespace lazuli::settings
