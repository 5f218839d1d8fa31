#include "runtime/chat/fitting.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "runtime/chat/jinja/template.h"

namespace hotrow {
namespace {

// A transcript with a numbered label for each part that must be shown. Templates trim, split and escape real text, so
// it cannot be looked for in what they write.
class Outline {
 public:
  explicit Outline(Transcript real) : transcript_(std::move(real)) {
    for (jinja::Dict& message : transcript_.messages) {
      // As with reasoning, a template may choose to forget what the model said beside a call.
      if (const jinja::List* calls = calls_of(message)) {
        message.set("tool_calls", edit_functions(*calls, [&](jinja::Dict& /*call*/, jinja::Dict& function) {
                      jinja::Dict arguments = *function.find("arguments")->as<jinja::Dict>();
                      arguments.set("label", new_label());
                      function.set("arguments", std::move(arguments));
                    }));
      } else if (text_in(message, "content").size() > 0) {
        message.set("content", new_label());
      }
    }
    if (const jinja::List* tools = transcript_.tools.as<jinja::List>()) {
      transcript_.tools = edit_functions(
          *tools, [&](jinja::Dict& /*tool*/, jinja::Dict& function) { function.set("name", new_label()); });
    }
  }

  const Transcript& transcript() const { return transcript_; }

  size_t count_missing(std::string_view text) const {
    std::vector<bool> is_shown(labels_);
    for (size_t found; (found = text.find(label_start)) != text.npos;) {
      text.remove_prefix(found + label_start.size());
      size_t number = SIZE_MAX;
      std::from_chars(text.data(), text.data() + text.size(), number);
      if (number < labels_) is_shown[number] = true;
    }
    return std::count(is_shown.begin(), is_shown.end(), false);
  }

 private:
  static constexpr std::string_view label_start = "hotrowpart";

  jinja::Text new_label() { return jinja::Text(fmt::format("{}{}x", label_start, labels_++)); }

  Transcript transcript_;
  size_t labels_ = 0;
};

// Nothing if the template refuses. One that runs into a limit would only do so again.
template <class Render>
std::optional<jinja::Text> try_to(Render render) {
  try {
    return render();
  } catch (const jinja::LimitError&) {
    throw;
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

// Adds adaptations until nothing is missing, then takes back those that made no difference.
Adaptations choose_adaptations(FunctionRef<size_t(Adaptations)> count_missing) {
  Adaptations best, all;
  size_t fewest = count_missing(best);
  for (size_t i = 0; i < all.size() && fewest > 0; ++i) {
    const size_t missing = count_missing(all.set(i));
    if (missing < fewest) std::tie(best, fewest) = std::pair(all, missing);
  }
  for (size_t i = best.size(); i-- > 0;) {
    if (best[i] && count_missing(Adaptations(best).reset(i)) <= fewest) best.reset(i);
  }
  return best;
}

}  // namespace

Rendering render_fitted(const Transcript& transcript, const TemplateTraits& traits,
                        FunctionRef<jinja::Text(const Transcript&)> render) {
  const Outline outline(transcript);
  const Adaptations chosen = choose_adaptations([&](Adaptations adaptations) {
    const auto text = try_to([&] { return render(adapt(outline.transcript(), traits, adaptations)); });
    return text ? outline.count_missing(text->bytes()) : SIZE_MAX;
  });
  // The outline cannot show what a template makes of the text itself.
  for (const Adaptations adaptations : {chosen, Adaptations(chosen).set(Adaptation::escaped_markers)}) {
    auto text = try_to([&] { return render(adapt(transcript, traits, adaptations)); });
    if (text) return {std::move(*text), adapt(traits, adaptations)};
  }
  return {render(adapt(transcript, traits, {})), traits};
}

}  // namespace hotrow
