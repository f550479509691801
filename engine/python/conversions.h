// Signatures and plans, between their forms in Python and in the engine.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <tuple>

#include "core/plan.h"
#include "protocol/wire.h"

namespace elastic {

using SignatureFields =
    std::tuple<uint8_t, uint8_t, uint8_t, uint8_t, uint32_t, uint64_t, uint32_t>;

Signature to_signature(const SignatureFields& fields);
SignatureFields to_fields(const Signature& signature);
std::shared_ptr<Plan> to_plan(nanobind::handle source, size_t slice_bytes, int rank, size_t size);

}  // namespace elastic
