// Another library, which runs the same calls on the same arrays.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "pynorm.h"

struct PeerCall {
  std::string kernel;  // the name of the code that it chose
  std::function<void()> run;
  bool agrees = false;  // with pynorm's results
};

// Each takes a call that pynorm has just made. It gives nothing where the peer has no such kernel.
struct Peer {
  const char* name;
  std::optional<PeerCall> (*forward)(const pynorm::Norm&, const pynorm::Forward&);
  std::optional<PeerCall> (*backward)(const pynorm::Norm&, const pynorm::Forward&,
                                      const pynorm::Backward&);
};

// Set at start-up by the peer's file, if it is linked in.
inline const Peer* peer = nullptr;
