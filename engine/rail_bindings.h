// The RDMA part of elastic_comm._engine.
#pragma once

#include <nanobind/nanobind.h>

namespace elastic {

void bind_rails(nanobind::module_& m);

}  // namespace elastic
