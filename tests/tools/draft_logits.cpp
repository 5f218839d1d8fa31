// Feeds TOKENS, a JSON list, to a model, and writes its MTP head's logits after each of the second half, as floats. The
// last two are taken as a draft, so that the head goes on from its own hidden states. ASSISTANT is empty for a head
// inside the model.
#include "runtime/base/json.h"
#include "runtime/loading/mtp_head.h"
#include "scheduler/engine/engine.h"
#include "tests/tools/tool.h"

namespace hotrow::test {
namespace {

constexpr size_t drafted_tokens = 2;

void write_draft_logits(const std::vector<std::string>& arguments) {
  const std::vector<Token> text = Json::parse(arguments[2]);
  const bool exact = arguments[1] == "exact";
  EngineRequest request{.model = {.model = arguments[0], .exact = exact}, .context = text.size()};
  request.devices.kind = arguments[1] == "cuda" ? DeviceRequest::Kind::cuda : DeviceRequest::Kind::cpu;
  Reporter silent;
  Engine engine(request, silent);
  const ModelRequest assistant{.model = arguments[4], .exact = exact, .may_be_head = true};
  const Model head = assistant.model.empty() ? open_mtp_head(engine.model())
                                             : open_model(
                                                   engine.team(), assistant, [](const ModelConfig&) {}, silent);
  Devices devices(request.devices, exact);
  devices.load(head, {text.size()}, engine.machine(), engine.team(), silent);
  const auto backend = join_backends(engine.model(), engine.devices(), head, devices, engine.team());
  Decoder decoder(engine.model().config, *backend);

  std::vector<float> all;
  const size_t answer_end = text.size() - drafted_tokens, prompt = answer_end / 2;
  decoder.prefill(std::span(text).first(prompt));
  for (size_t length = prompt + 1; length <= text.size(); ++length) {
    const size_t drafted = length - std::min(length, answer_end);
    std::ranges::copy(backend->draft_logits(0, std::span(text).first(length), drafted), std::back_inserter(all));
    if (length < answer_end) decoder.decode(text[length - 1]);
  }
  write_file_atomically(arguments[3], std::as_bytes(std::span(all)));
}

}  // namespace
}  // namespace hotrow::test

int main(int argc, char** argv) {
  return hotrow::test::run_tool(argc, argv, 5, "MODEL exact|cpu|cuda TOKENS OUTPUT ASSISTANT",
                                hotrow::test::write_draft_logits);
}
