// The RDMA part of elastic_comm.core._engine.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace elastic {

// Engine threads drop these without the GIL, so Python holds them and does not own them.
template <typename T>
struct Held {
  std::shared_ptr<T> it;
  T* operator->() const { return it.get(); }
};

void bind_rdma(nanobind::module_& m);

}  // namespace elastic
