// All that is particular to one kind of device: its programs, and how they are run. Each folder of
// src/backends has one.
#pragma once

#include "compile/codegen.h"
#include "compile/compiler.h"
#include "pjrt/device.h"
#include "runtime/peers.h"
#include "tape/tape.h"

namespace lazuli::runtime {

class Backend : public compile::Codegen {
 public:
  // Once, before the first program.
  virtual void start(const pjrt::Plugin& /*plugin*/, const std::string& /*library*/) {}

  // Runs a record on the host, and may be null. The operands are ready, unpadded and in the host's memory. It
  // gives the results their host arrays, and may overwrite an operand that only the record holds; or else it
  // changes nothing, and returns false.
  bool (*replay)(const tape::Tape& tape, const tape::Record& record, pjrt::Device& device) = nullptr;

  // About how many it does in the time that it moves one byte. Padding costs little while a step is below
  // that.
  virtual double flops_per_byte() const { return 200; }

  // Whether its collectives reach other processes without the plugin's help.
  virtual bool has_transport() const { return false; }

  // Likewise for a mesh of all the peers' devices. It is called once, if there is a transport and a peer.
  virtual compile::MeshCompiler join_devices(pjrt::Client& /*client*/,
                                             const std::shared_ptr<Peers>& /*peers*/) {
    return {};
  }

  // On any thread, as soon as a program that allocates much has ended.
  virtual void note_large_program_ended() const {}
};

// For a plugin of which we know nothing.
class GenericBackend : public Backend {
 public:
  hlo::Target target() const override { return {}; }
};

}  // namespace lazuli::runtime
