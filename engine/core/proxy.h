// Work that the engine does for a GPU, as NCCL's proxy does, with no help from Python.
#pragma once

#include <span>

#include "core/generation.h"

namespace elastic {

// An Operation runs it on the driving thread, either as a call or for as long as the generation
// lasts. Nothing wakes that thread when a GPU has written a word, so it polls.
class Proxy {
 public:
  virtual ~Proxy() = default;

  // Moves what it can without blocking, and says whether anything moved. It is never called once
  // the generation has stopped.
  virtual bool advance(Generation& generation, const Call& call) = 0;
  virtual bool finished() const = 0;
  // If not, the driver sleeps until a link or its doorbell wakes it.
  virtual bool awaits_gpu() const { return true; }
  // Whether it has so much under way that a short sleep delays nothing, and saves the core.
  virtual bool has_slack() const { return false; }
  // The links that it uses. The driver sleeps on them, and fails a call that waits for a peer that
  // has left.
  virtual std::span<Link* const> links() const = 0;
  // A rank whose link it is waiting for, or -1.
  virtual int unlinked() const { return -1; }
  // The rank to blame for a timeout. It is this worker's own if the GPU is late.
  virtual int awaited(const Generation& generation) const = 0;
  // Returns the nanoseconds for the recorder. After a failure the links have been reset, and one
  // that uses stripes must call StripePool::cancel_stopped. Peers can still write into inboxes
  // until the next generation begins.
  virtual int64_t end(bool failed) = 0;
};

}  // namespace elastic
