// What elastic_comm/observe reads of the engine.
#pragma once

#include <nanobind/nanobind.h>

#include <tuple>

#include "core/generation.h"

namespace elastic {

std::vector<std::tuple<int, uint64_t, uint64_t>> receive_stats(const Generation& generation);
void bind_telemetry(nanobind::module_& m);

}  // namespace elastic
