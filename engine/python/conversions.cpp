#include "python/conversions.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

namespace elastic {
namespace {

namespace nb = nanobind;

std::optional<Chunk> to_chunk(nb::handle chunk) {
  if (chunk.is_none()) return std::nullopt;
  const auto [buffer, part] = nb::cast<std::pair<uint8_t, uint32_t>>(chunk);
  return Chunk{Chunk::Buffer{buffer}, part};
}

Stage to_stage(nb::handle source) {
  Stage stage;
  for (nb::handle send : source.attr("sends")) {
    stage.sends.push_back(
        {to_chunk(send.attr("chunk")), nb::cast<std::vector<int>>(send.attr("ranks"))});
  }
  for (nb::handle item : source.attr("combines")) {
    Combine combine{to_chunk(item.attr("target")), {}, nb::cast<bool>(item.attr("final"))};
    for (nb::handle from : item.attr("sources")) {
      if (PyLong_Check(from.ptr())) {
        combine.sources.emplace_back(nb::cast<int>(from));
      } else {
        combine.sources.emplace_back(*to_chunk(from));
      }
    }
    stage.combines.push_back(std::move(combine));
  }
  return stage;
}

}  // namespace

Signature to_signature(const SignatureFields& fields) {
  const auto [collective, dtype, reduction, purpose, root, elements, digest] = fields;
  if (collective >= kCollectiveCount)
    throw nb::value_error("the engine has no such collective; run `make install` to rebuild it");
  return {
      Collective{collective}, DType{dtype}, Reduction{reduction}, purpose, root, elements, digest};
}

SignatureFields to_fields(const Signature& s) {
  return {static_cast<uint8_t>(s.collective),
          static_cast<uint8_t>(s.dtype),
          static_cast<uint8_t>(s.reduction),
          s.purpose,
          s.root,
          s.elements,
          s.counts_digest};
}

std::shared_ptr<Plan> to_plan(nb::handle source, size_t slice_bytes, int rank, size_t size) {
  std::vector<Stage> stages;
  for (nb::handle stage : source.attr("stages")) stages.push_back(to_stage(stage));
  return std::make_shared<Plan>(nb::cast<uint32_t>(source.attr("parts")),
                                nb::cast<std::vector<uint32_t>>(source.attr("input")),
                                nb::cast<std::vector<uint32_t>>(source.attr("output")),
                                std::move(stages), slice_bytes, rank, static_cast<int>(size));
}

}  // namespace elastic
