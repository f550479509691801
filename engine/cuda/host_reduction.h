// A reduction that CUDA's driver runs on a thread of its own, when a stream has come to it.
// elastic_comm/cuda/intranode/host_copies.py uses it.
#pragma once

#include <nanobind/nanobind.h>

namespace elastic {

void bind_host_reduction(nanobind::module_& m);

}  // namespace elastic
