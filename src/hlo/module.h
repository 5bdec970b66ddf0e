// What the functions of one program share. Like a builder, a module is the current one on its thread while it
// exists.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/hash.h"
#include "hlo/builder.h"
#include "hlo/mesh.h"
#include "hlo/target.h"

namespace lazuli::hlo {

// Every partitioned module declares it.
constexpr const char* kEmptyMesh = "no_axes";

// Whether the program that is being built moves this dtype as integers. Data that is only stored as bfloat16,
// such as packed weights, must keep every bit.
bool moves_as_integers(DType dtype);

class Rewrites;

class Module {
 public:
  // One that is for reading has none of what only the compiler needs, and shardings in HLO's own notation.
  explicit Module(Target target = {}, int64_t partitions = 1, bool is_for_reading = false);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  static Module& current();
  static Module* if_any();

  const Target& target() const { return target_; }
  int64_t partitions() const { return partitions_; }
  bool is_for_reading() const { return is_for_reading_; }

  // Declares a mesh if no earlier one will do. The second is for a sharding that names partitions, not
  // devices.
  MeshAxes in_mesh(const Sharding& sharding);
  MeshAxes partitions_in_mesh(const Sharding& sharding);

  // The program names partitions, and partition i runs on device `order[i]`. Shardy propagates only within
  // one mesh, so a mesh whose devices are out of order, as a TPU slice's are, is best put in order that way.
  void place_partitions(const Dims& order) { partition_of_device_ = inverse_permutation(order); }
  Dims partitions_of(const Dims& devices) const;

  // One under which the shardings so far are all in order, if they are of one mesh.
  Dims order_of_shardings() const;

  // Whether a mesh that it has declared has its devices out of their natural order.
  bool has_permuted_mesh() const;

  int64_t new_group() { return groups_++; }

  // Calls the function of this key, which `body` builds the first time. Its faults become the caller's.
  Values call(const Hash& key, const Values& arguments, const Body& body);

  // Adds functions that were written elsewhere, unless it has them already.
  void declare(const std::string& functions);

  // Of the meshes and functions.
  const std::string& declarations() const { return declarations_; }

  // The back end's, if it has any.
  Rewrites* rewrites = nullptr;

  // See `dot_general`.
  bool splits_contractions = true;

  // While the body of a manual computation is built.
  bool is_on_each_device = false;

  // Whether each node says which operator it is a part of. See tape/labels.h.
  bool labels_nodes = false;

  // In MLIR's syntax. The current builder's nodes get this one from now on.
  void locate(std::string location);
  const std::string& location_of(const Node& node) const { return locations_[node.location]; }

 private:
  std::vector<std::string> locations_{""};

  struct Function {
    std::string name;
    std::vector<Type> result_types;
    std::vector<Fault> faults;
    std::vector<bool> is_on_host;  // Of each result.
  };

  Module* outer_;
  Target target_;
  int64_t partitions_;
  bool is_for_reading_;
  std::vector<Mesh> meshes_;
  Dims partition_of_device_;  // Empty if they are the same.
  std::vector<Sharding> shardings_;
  int64_t groups_ = 0;
  std::unordered_map<Hash, Function, HashOfHash> functions_;
  std::string declarations_;
  std::unordered_set<Hash, HashOfHash> declared_;
};

// A function or a loop hands its faults on as one int32: 0, or 1 + the position of the first that happened.
Value fault_code(const std::vector<Fault>& faults);

// Adds the faults to the current builder. Their own `happened` is not read.
void adopt_faults(const std::vector<Fault>& faults, Value code);

}  // namespace lazuli::hlo
