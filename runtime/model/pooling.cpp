#include "runtime/model/pooling.h"

#include "runtime/base/json.h"
#include "runtime/formats/gguf_header.h"
#include "runtime/model/documents.h"

namespace hotrow {

std::optional<Pooling> read_pooling(const Model& model) {
  if (const auto document = model.documents.find(gguf_document); document != model.documents.end()) {
    constexpr double gguf_mean = 1, gguf_last = 3;
    const GgufHeader header(bytes_of(document->second), model.path);
    const auto type = header.number(std::string(header.text("general.architecture").value_or("")) + ".pooling_type");
    return type == gguf_last ? Pooling::last : type == gguf_mean ? std::optional(Pooling::mean) : std::nullopt;
  }
  const auto document = model.documents.find(pooling_document);
  if (document == model.documents.end()) return std::nullopt;
  const auto read = [](const Json& config) -> std::optional<Pooling> {
    const Json mode = config.value("pooling_mode", Json());
    if (mode == "lasttoken" || config.value("pooling_mode_lasttoken", false)) return Pooling::last;
    if (mode == "mean" || config.value("pooling_mode_mean_tokens", false)) return Pooling::mean;
    return std::nullopt;
  };
  return read_json(document->second, (model.path / pooling_document).native(), "download the model again", read);
}

}  // namespace hotrow
