#include "apps/cli/llama_flags.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <map>

#include "runtime/base/error.h"

namespace hotrow::app {
namespace {

struct LlamaFlag {
  enum Action { rename, note, refuse };

  // Separated by spaces. One that takes a value ends in "=", or in "?" if that is optional.
  std::string_view spellings;
  Action action;
  std::string_view text;           // hotrow's flag, with any fixed value; or the note; or what to use
  std::string_view only_for = "";  // the values that this row is for; empty for all
};

constexpr auto by_planner = "hotrow places rows, experts and the KV cache by itself; --vram-budget limits it";
constexpr auto as_usual = "that is what hotrow does";
constexpr auto without_thinking = R"(--chat-template-kwargs {"enable_thinking":false})";
constexpr auto other_samplers_flags = "use --top-p, --min-p, --typical-p, or the --dry and --xtc flags";

// The first row that fits counts.
constexpr LlamaFlag llama_flags[] = {
    {"-ngl= --gpu-layers= --n-gpu-layers=", LlamaFlag::note, "hotrow puts as much on the GPU as pays", "-1 all auto"},
    {"-t= --threads=", LlamaFlag::note, "hotrow takes a thread for each performance core", "-1 0"},
    {"-np= --parallel=", LlamaFlag::note, "hotrow answers 4 requests at once by default", "-1"},
    {"-dev= --device=", LlamaFlag::rename, "--device cpu", "none"},
    {"-dev= --device=", LlamaFlag::rename, "--device cuda", "CUDA0"},
    {"-rea= --reasoning=", LlamaFlag::rename, without_thinking, "off"},
    {"-rea= --reasoning=", LlamaFlag::rename, R"(--chat-template-kwargs {"enable_thinking":true})", "on"},
    {"--reasoning-budget=", LlamaFlag::rename, without_thinking, "0"},
    {"-rea= --reasoning= --reasoning-budget= --reasoning-format=", LlamaFlag::note, as_usual, "auto -1 deepseek"},
    {"--mirostat= --dynatemp-range= --top-nsigma= --top-n-sigma=", LlamaFlag::note, "that sampler is off", "0 0.0 -1"},
    {"-mg= --main-gpu= -sm= --split-mode=", LlamaFlag::note, "hotrow uses one GPU", "0 none layer"},

    {"-hf= -hfr= --hf-repo=", LlamaFlag::rename, "--model"},
    {"-md= --spec-draft-model= -hfd= -hfrd= --hf-repo-draft= --spec-draft-hf=", LlamaFlag::rename, "--model-draft"},
    {"-ngl= --gpu-layers=", LlamaFlag::rename, "--n-gpu-layers"},
    {"-ctk=", LlamaFlag::rename, "--cache-type-k"},
    {"-ctv=", LlamaFlag::rename, "--cache-type-v"},
    {"-np=", LlamaFlag::rename, "--parallel"},
    {"--predict=", LlamaFlag::rename, "--n-predict"},
    {"-sys= --system-prompt=", LlamaFlag::rename, "--system"},
    {"--chat-template-file=", LlamaFlag::rename, "--chat-template"},
    {"--temperature=", LlamaFlag::rename, "--temp"},
    {"--typical=", LlamaFlag::rename, "--typical-p"},
    {"-j=", LlamaFlag::rename, "--json-schema"},
    {"--cors-origins=", LlamaFlag::rename, "--allow-origin"},
    {"-to=", LlamaFlag::rename, "--timeout"},
    {"--no-ui", LlamaFlag::rename, "--no-webui"},
    {"--spec-type=", LlamaFlag::rename, "--no-speculation", "none"},

    {"-cmoe --cpu-moe -ncmoe= --n-cpu-moe= -ncffn= --n-cpu-ffn= -ot= --override-tensor= -fit= --fit= -fitt= "
     "--fit-target= -fitc= --fit-ctx= -kvo --kv-offload -nkvo --no-kv-offload --op-offload --no-op-offload --no-host "
     "--moe-cache-mib= -ngld= --gpu-layers-draft= --n-gpu-layers-draft= --spec-draft-ngl= -devd= --device-draft=",
     LlamaFlag::note, by_planner},
    {"-fa? --flash-attn?", LlamaFlag::note, "hotrow's attention always runs in tiles"},
    {"--jinja --no-jinja", LlamaFlag::note, "hotrow always runs the model's Jinja template"},
    {"-b= --batch-size= -ub= --ubatch-size=", LlamaFlag::note, "hotrow sizes its batches by itself"},
    {"--mmap --no-mmap --mlock -dio --direct-io -lm= --load-mode= --repack -nr --no-repack --check-tensors",
     LlamaFlag::note, "hotrow maps the weights, and by itself pages experts that do not fit"},
    {"-tb= --threads-batch= --threads-http= -td= --threads-draft= --prio= --poll= --numa= --cpu-strict=",
     LlamaFlag::note, "hotrow manages its threads by itself; -t sets their number"},
    {"--draft= --draft-n= --draft-max= --draft-min= --draft-p-min= --spec-draft-n-max= --spec-draft-n-min= "
     "--spec-draft-p-min= --spec-type= --spec-default -cd= --ctx-size-draft= -ctkd= -ctvd=",
     LlamaFlag::note, "hotrow chooses its drafters, and the length of each draft, by itself"},
    {"-cb --cont-batching --cache-prompt --cache-reuse= -cram= --cache-ram= -kvu --kv-unified --swa-full -ctxcp= "
     "--ctx-checkpoints= --swa-checkpoints= -dt= --defrag-thold= -sps= --slot-prompt-similarity=",
     LlamaFlag::note, "hotrow batches requests and manages the KV cache by itself"},
    {"--no-context-shift --metrics --props --webui --ui --no-slots --no-mmproj --no-mmproj-auto --embedding "
     "--embeddings --prefill-assistant --no-display-prompt --no-escape --simple-io",
     LlamaFlag::note, as_usual},
    {"--warmup --no-warmup --perf --no-perf --keep= --slots -co? --color? -v --verbose --log-verbose -lv= --verbosity= "
     "--log-disable --log-colors? --log-prefix --log-timestamps --mirostat-lr= --mirostat-ent= --dynatemp-exp=",
     LlamaFlag::note, "it changes nothing here"},
    {"-cnv --conversation -no-cnv --no-conversation -st --single-turn", LlamaFlag::note,
     "`hotrow chat` converses, or with -p answers once, and `hotrow run` continues a text"},

    {"-i --interactive -if --interactive-first --in-prefix= --in-suffix= -mli --multiline-input", LlamaFlag::refuse,
     "use `hotrow chat`, which follows the model's template"},
    {"-hff= --hf-file= -mu= --model-url=", LlamaFlag::refuse, "give -m OWNER/NAME:FILE.gguf, or a file's path"},
    {"-hft= --hf-token=", LlamaFlag::refuse, "set HF_TOKEN"},
    {"--offline", LlamaFlag::refuse, "set HF_HUB_OFFLINE=1"},
    {"--lora= --lora-scaled= --control-vector= --control-vector-scaled=", LlamaFlag::refuse, "merge it into the model"},
    {"-mm= --mmproj= --image= --audio=", LlamaFlag::refuse, "leave it out: hotrow reads only text"},
    {"-mg= --main-gpu= -sm= --split-mode= -ts= --tensor-split= -dev= --rpc=", LlamaFlag::refuse,
     "choose one GPU with CUDA_VISIBLE_DEVICES"},
    {"--rope-scaling= --rope-scale= --rope-freq-base= --rope-freq-scale= --yarn-orig-ctx= --yarn-ext-factor= "
     "--yarn-attn-factor= --yarn-beta-slow= --yarn-beta-fast= --override-kv=",
     LlamaFlag::refuse, "set it in the model's config.json or GGUF header"},
    {"--mirostat= --dynatemp-range= --top-nsigma= --top-n-sigma= --samplers= --sampler-seq= --sampling-seq= "
     "--adaptive-target=",
     LlamaFlag::refuse, other_samplers_flags},
    {"-l= --logit-bias= --ignore-eos", LlamaFlag::refuse, "give it in a request to `hotrow serve`"},
    {"--reasoning-budget= --reasoning-format=", LlamaFlag::refuse,
     "leave it out, or use --reasoning off; reasoning always comes apart from the answer"},
    {"--context-shift", LlamaFlag::refuse, "raise -c: an answer ends when the context is full"},
    {"-nocb --no-cont-batching", LlamaFlag::refuse, "use --parallel 1"},
    {"-e --escape", LlamaFlag::refuse, "let the shell do it, as in $'a\\nb', or use -f"},
    {"-jf= --json-schema-file= -sysf= --system-prompt-file=", LlamaFlag::refuse,
     "give --json-schema or --system \"$(cat FILE)\""},
    {"--ssl-key-file= --ssl-cert-file= --api-prefix= --path=", LlamaFlag::refuse, "put a proxy such as nginx in front"},
    {"--rerank --reranking", LlamaFlag::refuse, "leave it out: hotrow gives embeddings, and does not rerank"},
    {"--models-dir= --models-preset=", LlamaFlag::refuse, "start a server for each model"},
    {"--log-file=", LlamaFlag::refuse, "redirect standard error"},
    {"--prompt-cache= --slot-save-path=", LlamaFlag::refuse, "leave it out: the KV cache is kept only in memory"},
};

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  return boost::split(words, text, boost::is_any_of(" "));
}

struct LlamaMatch {
  const LlamaFlag& flag;
  bool takes_value;
};

// `next` is the word that would be its value.
std::optional<LlamaMatch> match_llama_flag(const std::string& spelling, const std::optional<std::string>& next) {
  for (const LlamaFlag& flag : llama_flags) {
    const std::vector<std::string> spellings = words_of(flag.spellings);
    const auto lists = [&](const char* mark) { return std::ranges::count(spellings, spelling + mark) > 0; };
    if (!flag.only_for.empty() && std::ranges::count(words_of(flag.only_for), next.value_or("")) == 0) continue;
    if (lists("=") || lists("")) return LlamaMatch{flag, lists("=")};
    if (lists("?")) return LlamaMatch{flag, next && !next->starts_with('-')};
  }
  return std::nullopt;
}

// -hf REPO -hff FILE is REPO:FILE here.
void join_hub_file(std::vector<std::string>& words) {
  const auto value_of = [&](std::initializer_list<std::string_view> names) {
    const auto flag = std::ranges::find_first_of(words, names);
    return flag == words.end() ? flag : flag + 1;
  };
  const auto repository = value_of({"-hf", "-hfr", "--hf-repo"}), file = value_of({"-hff", "--hf-file"});
  if (repository == words.end() || file == words.end()) return;
  *repository = repository->substr(0, repository->find(':')) + ':' + *file;
  words.erase(file - 1, file + 1);
}

}  // namespace

std::vector<std::string> translate_llama_flags(std::span<const char* const> arguments, OwnFlag own,
                                               Reporter& reporter) {
  std::vector<std::string> words(arguments.begin(), arguments.end()), translated;
  join_hub_file(words);
  std::map<std::string_view, std::vector<std::string>> noted;  // by note
  for (size_t i = 0; i < words.size(); ++i) {
    const size_t equals = words[i].starts_with("--") ? words[i].find('=') : std::string::npos;
    const std::string spelling = words[i].substr(0, equals);
    const bool is_joined = equals != std::string::npos;
    std::optional<std::string> value;
    if (is_joined || i + 1 < words.size()) value = is_joined ? words[i].substr(equals + 1) : words[i + 1];
    const std::optional<LlamaMatch> match = match_llama_flag(spelling, value);
    if (!match || (own(spelling) && match->flag.only_for.empty())) {
      translated.push_back(words[i]);
      if (own(spelling) == true && !is_joined && value) translated.push_back(words[++i]);
      continue;
    }
    const LlamaFlag& flag = match->flag;
    if (flag.action == LlamaFlag::refuse)
      throw UsageError(fmt::format("llama.cpp's {} is not supported", spelling), std::string(flag.text));
    if (match->takes_value && !value) throw UsageError(fmt::format("{} needs a value", spelling), "give one after it");
    if (match->takes_value && !is_joined) ++i;
    if (flag.action == LlamaFlag::note) {
      noted[flag.text].push_back(match->takes_value ? fmt::format("{} {}", spelling, *value) : spelling);
      continue;
    }
    const std::vector<std::string> renamed = words_of(flag.text);
    if (!own(renamed.front())) {
      throw UsageError(
          fmt::format("llama.cpp's {} is {} here, which this command does not take", spelling, renamed.front()),
          "leave it out, or use `hotrow chat` or `hotrow serve`");
    }
    translated.insert(translated.end(), renamed.begin(), renamed.end());
    if (match->takes_value && flag.only_for.empty()) translated.push_back(*value);
  }
  for (const auto& [note, flags] : noted)
    reporter.note(fmt::format("notice: {} is not needed: {}", fmt::join(flags, ", "), note));
  return translated;
}

}  // namespace hotrow::app
