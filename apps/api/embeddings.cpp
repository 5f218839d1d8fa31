#include "apps/api/embeddings.h"

#include <cmath>
#include <numeric>

#include "apps/api/job_reader.h"
#include "runtime/base/base64.h"

namespace hotrow::app {
namespace {

constexpr size_t max_embeddings = 2048;  // in a request, as OpenAI has it

class EmbeddingResponder final : public Responder {
 public:
  EmbeddingResponder(const ServedModel& served, const serving::Job& job, bool stream, size_t dimensions, bool in_base64)
      : Responder(served, job, stream), dimensions_(dimensions), in_base64_(in_base64), data_(job.answers(), Json()) {}

  std::string finish() override {
    const size_t tokens = usage().prompt_tokens;
    return dump_json({{"object", "list"},
                      {"model", served_.name},
                      {"data", std::move(data_)},
                      {"usage", {{"prompt_tokens", tokens}, {"total_tokens", tokens}}}});
  }

 private:
  std::string write(const Piece& piece) override {
    std::vector<float> values = piece.embedding;
    values.resize(dimensions_);
    const double length = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
    if (!std::isfinite(length)) throw Error("the embedding is not finite", "download or pack the model again");
    for (float& value : values) value = static_cast<float>(value / std::max(length, 1e-12));
    data_[piece.answer] = {
        {"object", "embedding"},
        {"index", piece.answer},
        {"embedding", in_base64_ ? Json(to_base64(std::as_bytes(std::span(values)))) : Json(values)}};
    return "";
  }

  size_t dimensions_;
  bool in_base64_;
  Json data_;
};

}  // namespace

Call read_embeddings(const ServedModel& served, Fields& fields) {
  if (!served.pooling) {
    throw http::Refusal(400, "this model has no pooling rule; serve one such as Qwen3-Embedding, or give --pooling");
  }
  JobReader reader(served, fields);
  serving::Job& job = reader.job;
  job.readout = served.pooling == Pooling::last ? serving::Readout::last_state : serving::Readout::mean_state;
  job.reuse = serving::Reuse::none;
  job.options.max_tokens = 0;
  const size_t width = served.rules.width;
  const size_t dimensions = fields.number<size_t>("dimensions", 1, static_cast<double>(width)).value_or(width);
  const std::string format = fields.string("encoding_format");
  if (!format.empty() && format != "float" && format != "base64")
    fields.refuse("encoding_format", "must be float or base64");
  const std::span<const OrderedJson> inputs = reader.read_prompts("input");
  fields.settle_unread();
  if (inputs.size() > max_embeddings)
    fields.refuse("input", fmt::format("has over {} texts; send several requests", max_embeddings));
  for (const OrderedJson& input : inputs) reader.add_prompt("input", {.tokens = reader.read_tokens("input", input)});
  return {std::move(job), false, respond_with<EmbeddingResponder>(served, false, dimensions, format == "base64")};
}

}  // namespace hotrow::app
