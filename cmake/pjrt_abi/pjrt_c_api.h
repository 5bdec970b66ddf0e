// The part of PJRT's binary interface that Lazuli calls, as of version 0.81. It stands in for OpenXLA's header
// where `xla-cpu-pjrt` is not installed, since no other package has that. tests/plugins/test_abi.py holds every
// offset and value here to OpenXLA's, and compiles src/pjrt against this.
#pragma once

#include <cstddef>
#include <cstdint>

#define PJRT_API_MAJOR 0
#define PJRT_STRUCT_SIZE(type, last) (offsetof(type, last) + sizeof(type::last))

// `struct_size` leaves out the padding after the last field, so an empty array marks the end.
#define LAZULI_STRUCT(name, ...)          \
  struct PJRT_##name {                    \
    size_t struct_size;                   \
    PJRT_Extension_Base* extension_start; \
    __VA_ARGS__;                          \
    char end[0];                          \
  };                                      \
  constexpr size_t PJRT_##name##_STRUCT_SIZE = offsetof(PJRT_##name, end)
#define LAZULI_ENTRY(name) PJRT_Error* (*PJRT_##name)(PJRT_##name##_Args*)

// clang-format off
struct PJRT_Buffer;
struct PJRT_Client;
struct PJRT_Device;
struct PJRT_DeviceDescription;
struct PJRT_Error;
struct PJRT_Event;
struct PJRT_Executable;
struct PJRT_LoadedExecutable;
struct PJRT_Memory;
struct PJRT_SerializedExecutable;
struct PJRT_TopologyDescription;

enum PJRT_Extension_Type : unsigned { PJRT_Extension_Type_Profiler = 1, PJRT_Extension_Type_Custom_Partitioner = 2, PJRT_Extension_Type_FFI = 5 };
struct PJRT_Extension_Base { size_t struct_size; PJRT_Extension_Type type; PJRT_Extension_Base* next; };
LAZULI_STRUCT(Api_Version, int major_version; int minor_version);

enum PJRT_NamedValue_Type : unsigned {
  PJRT_NamedValue_kString, PJRT_NamedValue_kInt64, PJRT_NamedValue_kInt64List, PJRT_NamedValue_kFloat,
  PJRT_NamedValue_kBool
};
LAZULI_STRUCT(NamedValue, const char* name; size_t name_size; PJRT_NamedValue_Type type;
              union { const char* string_value; int64_t int64_value; const int64_t* int64_array_value;
                      float float_value; bool bool_value; };
              size_t value_size);
LAZULI_STRUCT(Plugin_Initialize_Args);
LAZULI_STRUCT(Plugin_Attributes_Args, const PJRT_NamedValue* attributes; size_t num_attributes);

// Errors and events

enum PJRT_Error_Code : unsigned {
  PJRT_Error_Code_DEADLINE_EXCEEDED = 4, PJRT_Error_Code_NOT_FOUND = 5, PJRT_Error_Code_RESOURCE_EXHAUSTED = 8,
  PJRT_Error_Code_UNIMPLEMENTED = 12, PJRT_Error_Code_INTERNAL = 13, PJRT_Error_Code_UNAVAILABLE = 14
};
LAZULI_STRUCT(Error_Destroy_Args, PJRT_Error* error);
LAZULI_STRUCT(Error_Message_Args, const PJRT_Error* error; const char* message; size_t message_size);
LAZULI_STRUCT(Error_GetCode_Args, const PJRT_Error* error; PJRT_Error_Code code);
LAZULI_STRUCT(Event_Destroy_Args, PJRT_Event* event);
LAZULI_STRUCT(Event_OnReady_Args, PJRT_Event* event; void (*callback)(PJRT_Error*, void*); void* user_arg);

// Clients

using PJRT_CallbackError = PJRT_Error* (*)(PJRT_Error_Code, const char*, size_t);
LAZULI_STRUCT(KeyValueGetCallback_Args, const char* key; size_t key_size; int timeout_in_ms;
              PJRT_CallbackError* callback_error; void* user_arg; char* value; size_t value_size;
              void (*value_deleter_callback)(char*));
LAZULI_STRUCT(KeyValueTryGetCallback_Args, const char* key; size_t key_size; PJRT_CallbackError* callback_error;
              void* user_arg; char* value; size_t value_size; void (*value_deleter_callback)(char*));
LAZULI_STRUCT(KeyValuePutCallback_Args, const char* key; size_t key_size; const char* value; size_t value_size;
              PJRT_CallbackError* callback_error; void* user_arg);
LAZULI_STRUCT(Client_Create_Args, const PJRT_NamedValue* create_options; size_t num_options;
              PJRT_Error* (*kv_get_callback)(PJRT_KeyValueGetCallback_Args*); void* kv_get_user_arg;
              PJRT_Error* (*kv_put_callback)(PJRT_KeyValuePutCallback_Args*); void* kv_put_user_arg;
              PJRT_Client* client;
              PJRT_Error* (*kv_try_get_callback)(PJRT_KeyValueTryGetCallback_Args*); void* kv_try_get_user_arg);
LAZULI_STRUCT(Client_Destroy_Args, PJRT_Client* client);
LAZULI_STRUCT(Client_PlatformName_Args, PJRT_Client* client; const char* platform_name; size_t platform_name_size);
LAZULI_STRUCT(Client_ProcessIndex_Args, PJRT_Client* client; int process_index);
LAZULI_STRUCT(Client_PlatformVersion_Args, PJRT_Client* client; const char* platform_version;
              size_t platform_version_size);
LAZULI_STRUCT(Client_Devices_Args, PJRT_Client* client; PJRT_Device* const* devices; size_t num_devices);
LAZULI_STRUCT(Client_AddressableDevices_Args, PJRT_Client* client; PJRT_Device* const* addressable_devices;
              size_t num_addressable_devices);
LAZULI_STRUCT(Client_LookupDevice_Args, PJRT_Client* client; int id; PJRT_Device* device);

// Devices

LAZULI_STRUCT(Device_GetDescription_Args, PJRT_Device* device; PJRT_DeviceDescription* device_description);
LAZULI_STRUCT(Device_MemoryStats_Args, PJRT_Device* device; int64_t bytes_in_use;
              int64_t peak_bytes_in_use; bool peak_bytes_in_use_is_set; int64_t unused_1[4];
              int64_t bytes_limit; bool bytes_limit_is_set; int64_t unused_2[11]; bool unused_3);
LAZULI_STRUCT(DeviceDescription_Id_Args, PJRT_DeviceDescription* device_description; int id);
LAZULI_STRUCT(DeviceDescription_ProcessIndex_Args, PJRT_DeviceDescription* device_description; int process_index);
LAZULI_STRUCT(DeviceDescription_Attributes_Args, PJRT_DeviceDescription* device_description; size_t num_attributes;
              const PJRT_NamedValue* attributes);
LAZULI_STRUCT(DeviceDescription_Kind_Args, PJRT_DeviceDescription* device_description; const char* device_kind;
              size_t device_kind_size);
LAZULI_STRUCT(TopologyDescription_Create_Args, const char* topology_name; size_t topology_name_size;
              const PJRT_NamedValue* create_options; size_t num_options; PJRT_TopologyDescription* topology);
LAZULI_STRUCT(TopologyDescription_Destroy_Args, PJRT_TopologyDescription* topology);

// Buffers

enum PJRT_Buffer_Type : unsigned {
  PJRT_Buffer_Type_INVALID, PJRT_Buffer_Type_PRED,
  PJRT_Buffer_Type_S8, PJRT_Buffer_Type_S16, PJRT_Buffer_Type_S32, PJRT_Buffer_Type_S64,
  PJRT_Buffer_Type_U8, PJRT_Buffer_Type_U16, PJRT_Buffer_Type_U32, PJRT_Buffer_Type_U64,
  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_F32, PJRT_Buffer_Type_F64, PJRT_Buffer_Type_BF16,
  PJRT_Buffer_Type_C64, PJRT_Buffer_Type_C128, PJRT_Buffer_Type_F8E5M2, PJRT_Buffer_Type_F8E4M3FN,
  PJRT_Buffer_Type_F8E5M2FNUZ = 19, PJRT_Buffer_Type_F8E4M3FNUZ, PJRT_Buffer_Type_F8E8M0FNU = 28
};
enum PJRT_HostBufferSemantics : unsigned {
  PJRT_HostBufferSemantics_kImmutableOnlyDuringCall = 0, PJRT_HostBufferSemantics_kMutableZeroCopy = 3
};
enum PJRT_Buffer_MemoryLayout_Type : unsigned { PJRT_Buffer_MemoryLayout_Type_Tiled };
LAZULI_STRUCT(Buffer_MemoryLayout_Tiled, const int64_t* minor_to_major; size_t minor_to_major_size; void* unused[3]);
LAZULI_STRUCT(Buffer_MemoryLayout, PJRT_Buffer_MemoryLayout_Tiled tiled; PJRT_Buffer_MemoryLayout_Type type);
LAZULI_STRUCT(Client_BufferFromHostBuffer_Args, PJRT_Client* client; const void* data; PJRT_Buffer_Type type;
              const int64_t* dims; size_t num_dims; void* unused_1[2];
              PJRT_HostBufferSemantics host_buffer_semantics; PJRT_Device* device; void* unused_2[2];
              PJRT_Event* done_with_host_buffer; PJRT_Buffer* buffer);
LAZULI_STRUCT(Client_CreateViewOfDeviceBuffer_Args, PJRT_Client* client; void* device_buffer_ptr;
              const int64_t* dims; size_t num_dims; PJRT_Buffer_Type element_type; PJRT_Buffer_MemoryLayout* layout;
              PJRT_Device* device; void (*on_delete_callback)(void*, void*); void* on_delete_callback_arg;
              intptr_t stream; PJRT_Buffer* buffer; PJRT_Memory* memory);
LAZULI_STRUCT(Buffer_Destroy_Args, PJRT_Buffer* buffer);
LAZULI_STRUCT(Buffer_Dimensions_Args, PJRT_Buffer* buffer; const int64_t* dims; size_t num_dims);
LAZULI_STRUCT(Buffer_CopyToDevice_Args, PJRT_Buffer* buffer; PJRT_Device* dst_device; PJRT_Buffer* dst_buffer);
LAZULI_STRUCT(Buffer_ToHostBuffer_Args, PJRT_Buffer* src; PJRT_Buffer_MemoryLayout* host_layout; void* dst;
              size_t dst_size; PJRT_Event* event);
LAZULI_STRUCT(Buffer_IsOnCpu_Args, PJRT_Buffer* buffer; bool is_on_cpu);
LAZULI_STRUCT(Buffer_ReadyEvent_Args, PJRT_Buffer* buffer; PJRT_Event* event);
LAZULI_STRUCT(Buffer_IncreaseExternalReferenceCount_Args, PJRT_Buffer* buffer);
LAZULI_STRUCT(Buffer_DecreaseExternalReferenceCount_Args, PJRT_Buffer* buffer);
LAZULI_STRUCT(Buffer_OpaqueDeviceMemoryDataPointer_Args, PJRT_Buffer* buffer; void* device_memory_ptr);

// Programs

LAZULI_STRUCT(Program, char* code; size_t code_size; const char* format; size_t format_size);
LAZULI_STRUCT(Client_Compile_Args, PJRT_Client* client; const PJRT_Program* program; const char* compile_options;
              size_t compile_options_size; PJRT_LoadedExecutable* executable);
LAZULI_STRUCT(Compile_Args, const PJRT_TopologyDescription* topology; const PJRT_Program* program;
              const char* compile_options; size_t compile_options_size; PJRT_Client* client;
              PJRT_Executable* executable);
LAZULI_STRUCT(Executable_Destroy_Args, PJRT_Executable* executable);
LAZULI_STRUCT(Executable_OptimizedProgram_Args, PJRT_Executable* executable; PJRT_Program* program);
LAZULI_STRUCT(Executable_Serialize_Args, const PJRT_Executable* executable; const char* serialized_bytes;
              size_t serialized_bytes_size; PJRT_SerializedExecutable* serialized_executable;
              void (*serialized_executable_deleter)(PJRT_SerializedExecutable*));
LAZULI_STRUCT(Executable_DeserializeAndLoad_Args, PJRT_Client* client; const char* serialized_executable;
              size_t serialized_executable_size; PJRT_LoadedExecutable* loaded_executable;
              const char* overridden_serialized_compile_options; size_t overridden_serialized_compile_options_size);
LAZULI_STRUCT(LoadedExecutable_AddressableDevices_Args, PJRT_LoadedExecutable* executable;
              PJRT_Device* const* addressable_devices; size_t num_addressable_devices);
LAZULI_STRUCT(Executable_GetCompiledMemoryStats_Args, PJRT_Executable* executable;
              int64_t generated_code_size_in_bytes; int64_t argument_size_in_bytes; int64_t output_size_in_bytes;
              int64_t alias_size_in_bytes; int64_t temp_size_in_bytes; int64_t unused;
              int64_t host_argument_size_in_bytes; int64_t host_output_size_in_bytes;
              int64_t host_alias_size_in_bytes; int64_t host_temp_size_in_bytes; int64_t peak_memory_in_bytes);
LAZULI_STRUCT(LoadedExecutable_Destroy_Args, PJRT_LoadedExecutable* executable);
LAZULI_STRUCT(LoadedExecutable_GetExecutable_Args, PJRT_LoadedExecutable* loaded_executable;
              PJRT_Executable* executable);
LAZULI_STRUCT(ExecuteOptions, void* unused_1[4]; int launch_id; void* unused_2[7]);
LAZULI_STRUCT(LoadedExecutable_Execute_Args, PJRT_LoadedExecutable* executable; PJRT_ExecuteOptions* options;
              PJRT_Buffer* const* const* argument_lists; size_t num_devices; size_t num_args;
              PJRT_Buffer** const* output_lists; PJRT_Event** device_complete_events; PJRT_Device* execute_device);

// A plugin's table goes on after the last of these.
struct PJRT_Api {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
  PJRT_Api_Version pjrt_api_version;
  void (*PJRT_Error_Destroy)(PJRT_Error_Destroy_Args*);
  void (*PJRT_Error_Message)(PJRT_Error_Message_Args*);
  LAZULI_ENTRY(Error_GetCode);
  LAZULI_ENTRY(Plugin_Initialize);
  LAZULI_ENTRY(Plugin_Attributes);
  LAZULI_ENTRY(Event_Destroy);
  void* unused_1[3];
  LAZULI_ENTRY(Event_OnReady);
  LAZULI_ENTRY(Client_Create);
  LAZULI_ENTRY(Client_Destroy);
  LAZULI_ENTRY(Client_PlatformName);
  LAZULI_ENTRY(Client_ProcessIndex);
  LAZULI_ENTRY(Client_PlatformVersion);
  LAZULI_ENTRY(Client_Devices);
  LAZULI_ENTRY(Client_AddressableDevices);
  LAZULI_ENTRY(Client_LookupDevice);
  void* unused_2[2];
  LAZULI_ENTRY(Client_Compile);
  void* unused_3[1];
  LAZULI_ENTRY(Client_BufferFromHostBuffer);
  LAZULI_ENTRY(DeviceDescription_Id);
  LAZULI_ENTRY(DeviceDescription_ProcessIndex);
  LAZULI_ENTRY(DeviceDescription_Attributes);
  LAZULI_ENTRY(DeviceDescription_Kind);
  void* unused_4[2];
  LAZULI_ENTRY(Device_GetDescription);
  void* unused_5[4];
  LAZULI_ENTRY(Device_MemoryStats);
  void* unused_6[5];
  LAZULI_ENTRY(Executable_Destroy);
  void* unused_7[7];
  LAZULI_ENTRY(Executable_OptimizedProgram);
  LAZULI_ENTRY(Executable_Serialize);
  LAZULI_ENTRY(LoadedExecutable_Destroy);
  LAZULI_ENTRY(LoadedExecutable_GetExecutable);
  LAZULI_ENTRY(LoadedExecutable_AddressableDevices);
  void* unused_8[2];
  LAZULI_ENTRY(LoadedExecutable_Execute);
  LAZULI_ENTRY(Executable_DeserializeAndLoad);
  void* unused_9[1];
  LAZULI_ENTRY(Buffer_Destroy);
  void* unused_10[1];
  LAZULI_ENTRY(Buffer_Dimensions);
  void* unused_11[8];
  LAZULI_ENTRY(Buffer_CopyToDevice);
  LAZULI_ENTRY(Buffer_ToHostBuffer);
  LAZULI_ENTRY(Buffer_IsOnCpu);
  LAZULI_ENTRY(Buffer_ReadyEvent);
  void* unused_12[1];
  LAZULI_ENTRY(Buffer_IncreaseExternalReferenceCount);
  LAZULI_ENTRY(Buffer_DecreaseExternalReferenceCount);
  LAZULI_ENTRY(Buffer_OpaqueDeviceMemoryDataPointer);
  void* unused_13[5];
  LAZULI_ENTRY(TopologyDescription_Create);
  LAZULI_ENTRY(TopologyDescription_Destroy);
  void* unused_14[5];
  LAZULI_ENTRY(Compile);
  void* unused_15[3];
  LAZULI_ENTRY(Client_CreateViewOfDeviceBuffer);
  void* unused_16[2];
  LAZULI_ENTRY(Executable_GetCompiledMemoryStats);
};
// clang-format on

#undef LAZULI_STRUCT
#undef LAZULI_ENTRY
