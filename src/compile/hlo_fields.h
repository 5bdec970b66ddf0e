// Field numbers from XLA's hlo.proto and xla_data.proto.
#pragma once

namespace lazuli::compile::fields {

constexpr int kComputations = 3, kEntryId = 6, kSchedule = 7;      // HloModuleProto
constexpr int kInstructions = 2, kComputationId = 5, kRootId = 6;  // HloComputationProto
constexpr int kName = 1, kOpcode = 2, kShape = 3, kMetadata = 7, kParameterNumber = 9, kDimensions = 14,
              kChannel = 26, kTarget = 28, kId = 35, kOperands = 36, kControlPredecessors = 37, kCalled = 38,
              kSharding = 40, kConfig = 43, kGroups = 49, kPairs = 52, kHasSideEffect = 65,
              kFrontendAttributes = 68, kHasGlobalIds = 71, kApiVersion = 77,
              kDeviceList = 87;                                     // HloInstructionProto
constexpr int kOpName = 2;                                          // OpMetadata
constexpr int kListedGroups = 1, kIotaGroups = 2;                   // CollectiveDeviceListProto
constexpr int kGroupSize = 2, kIotaDimensions = 3, kIotaOrder = 4;  // IotaReplicaGroupListProto
constexpr int kMembers = 1;                                         // ReplicaGroup
constexpr int kSource = 1, kDestination = 2;                        // SourceTarget
constexpr int kElementType = 2, kTupleShapes = 4, kLayout = 5;      // ShapeProto
constexpr int kMinorToMajor = 1;                                    // LayoutProto
constexpr int kTypedFfi = 4;                                        // CustomCallApiVersion
constexpr int kS64 = 5;                                             // PrimitiveType

}  // namespace lazuli::compile::fields
