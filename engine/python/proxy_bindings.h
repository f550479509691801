// Python's view of the calls that a GPU's stream feeds.
#pragma once

#include <nanobind/nanobind.h>

namespace elastic {

void bind_proxy(nanobind::module_& m);

}  // namespace elastic
