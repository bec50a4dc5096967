// The names of a program's modules, and what the sampler, detailed steps and traces share.
#pragma once

#include "stacks.h"
#include "thread.h"

namespace obsrt {

struct Module {
  std::string name, chain;   // as JSON: its path and kind, and the paths from its model down to it
  Seconds* rows[2][2] = {};  // by phase and by whether it is in a step
  double backward_ns = 0;    // in the latest detailed steps
};

// Only under its mutex.
struct Modules {
  std::mutex mutex;
  stacks::Reader reader;
  // A module is never freed, since a backward pass may outlast its session.
  std::unordered_map<std::string, Module> by_name;
  ska::flat_hash_map<frames::Address, Module*> by_address;
  ska::flat_hash_map<uint64_t, Module*> by_node;  // of autograd's graph
  double backward_ns = 0;                         // what the modules' are shares of
  uint64_t turns = 0;                             // moves on with each node and pass
  std::vector<std::string> own_directories;       // torch's and obsrt's, as JSON's beginnings
  int64_t steps_to_trace = 0;
  // The code of `Module._wrapped_call_impl`, whose first local is the module that is being called.
  // It is set once, and needs no lock.
  frames::Address call = 0;

  void begin_afresh();  // for a new session; takes the mutex itself

  Module* at(frames::Address address) const {
    const auto found = by_address.find(address);
    return found == by_address.end() ? nullptr : found->second;
  }
};

extern Modules& modules;

inline const char* json(bool value) { return value ? "true" : "false"; }

Seconds* add_time_row(Arena& arena, int phase, int activity, bool in_step);

}  // namespace obsrt
