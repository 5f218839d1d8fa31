#pragma once

#include "runtime/base/function_ref.h"
#include "runtime/chat/adaptation.h"

namespace hotrow {

struct Rendering {
  jinja::Text text;
  TemplateTraits traits;  // as adapted
};

// Renders `transcript` with the mildest adaptations, if any, under which the template accepts it and shows the most of
// it: each message's text, each call and each tool. If none help, the template's own refusal is thrown.
Rendering render_fitted(const Transcript& transcript, const TemplateTraits& traits,
                        FunctionRef<jinja::Text(const Transcript&)> render);

}  // namespace hotrow
